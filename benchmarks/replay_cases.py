"""The cases that the replay records, and the writing of their inputs."""

import logging
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count as count_from
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from benchmarks.cache import Feed
from benchmarks.files import remove
from benchmarks.replay_doors import FLOAT, FOREIGN, Case, Keys

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from generated.graph import Generated, generate

TARGETS = (
    *("cpu", "cpu-avx2", "arm", "cuda", "tensorrt"),
    *("openvino", "tflite", "qnn", "ryzenai", "bpu"),
)
GRAPH_SAMPLES, MODEL_SAMPLES = 48, 16
SMALL_MODELS = ("resnet18", "minilm", "ocr-det", "ocr-rec")
_EFFORTS = ("default", "fast", "default", "max")
_LAYERS = ("Conv", "Gemm", "MatMul")
_LAYER = "layer"  # the name that a variant's graph gives its first layer


def _layers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Those that an output depends on, in the graph's order."""
    needed, layers = {value.name for value in model.graph.output}, []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            layers += [node] * (node.op_type in _LAYERS)
    return layers[::-1]


def _has_layer(graph: Generated) -> bool:
    return bool(_layers(graph.model))


def _has_product(graph: Generated) -> bool:
    return any(node.op_type != "Conv" for node in _layers(graph.model))


def _takes_image(graph: Generated) -> bool:
    first, *others = graph.inputs
    is_even = not any(side % 2 for side in first.shape[2:])  # for NV12
    return not others and first.rank == 4 and first.shape[1] == 3 and is_even


def _suits_peer(graph: Generated) -> bool:
    """onnxruntime's quantizer needs weights, opset 13, and names that it will not use itself."""
    model = graph.model
    has_weights = model.graph.initializer and len(model.graph.input) == len(graph.inputs)
    is_plain = model.graph.input[0].name == graph.inputs[0].name
    is_recent = model.opset_import[0].version >= 13
    return bool(has_weights) and is_plain and is_recent and _has_layer(graph)


@dataclass(frozen=True)
class Variant:
    """Config keys or a door to try, on one graph for each of `targets`."""

    name: str
    targets: str
    keys: Keys = field(default_factory=dict)
    suits: Callable[[Generated], bool] = _has_layer
    door: str = "convert"


_RGB = {"input_type_train": "rgb", "input_layout_train": "NCHW", "mean_value": "120 128 136"}
_VARIANTS = (
    Variant("minmax", "cpu tflite", {"calibration_type": "minmax"}),
    Variant("kl", "arm bpu", {"calibration_type": "kl"}),
    Variant("mse", "qnn", {"calibration_type": "mse"}),
    Variant("average", "tensorrt cpu", {"calibration_type": "average"}),
    Variant("percentile", "ryzenai arm", {"calibration_type": "max", "max_percentile": 0.999}),
    Variant("mix", "bpu cpu-avx2 arm", {"calibration_type": "mix"}),
    Variant("random", "cpu tflite", {"calibration_type": "skip", "cal_data_dir": None}),
    Variant("per-tensor", "cpu tflite arm", {"weight_granularity": "tensor"}),
    Variant("equalized", "arm bpu tflite", {"per_channel": True}),
    Variant("run-on-cpu", "bpu cpu qnn", {"run_on_cpu": _LAYER}),
    Variant("run-on-bpu", "bpu arm", {"run_on_bpu": _LAYER}),
    Variant("exclude", "arm tflite", {"exclude": "Gemm;MatMul"}, _has_product),
    Variant("node-info", "bpu bpu", {"node_info": {_LAYER: {"OutputType": "int16"}}}),
    Variant(
        "node-config", "bpu qnn", {"quant_config": {"node_config": {_LAYER: {"qtype": "int16"}}}}
    ),
    Variant("all-int16", "bpu bpu", {"optimization": "set_all_nodes_int16"}),
    Variant("asymmetric", "bpu", {"optimization": "asymmetric;bias_correction"}),
    Variant("int16", "cpu arm", {"activation_dtype": "int16"}),
    Variant("uint16", "qnn", {"activation_dtype": "uint16"}),
    Variant("int8", "cpu ryzenai", {"activation_dtype": "int8"}),
    Variant("uint8-weights", "cpu-avx2 qnn", {"weight_dtype": "uint8"}),
    Variant("int16-weights", "arm", {"weight_dtype": "int16"}),
    Variant("int4-weights", "cpu arm openvino", {"weight_dtype": "int4"}, _has_product),
    Variant("fp16", "cpu cpu", {"precision": "fp16"}),
    Variant("bf16", "cpu ryzenai", {"precision": "bf16"}),
    Variant("bfp16", "ryzenai", {"precision": "bfp16"}),
    Variant("dynamic", "cpu arm cpu-avx2", {"quant_type": "dynamic"}, _has_product),
    Variant("static", "arm", {"quant_type": "static"}, _has_product),
    Variant("int8-io", "tflite bpu", {"input_dtype": "int8", "output_dtype": "int8"}),
    Variant("uint8-io", "cpu tflite", {"input_dtype": "uint8", "output_dtype": "uint8"}),
    Variant("peeled", "bpu", {"remove_node_type": "Quantize;Dequantize"}),
    Variant("dumped", "bpu", {"layer_out_dump": True}),
    Variant("cut", "arm", {"output_nodes": _LAYER}),
    Variant("high-aim", "arm bpu qnn tflite tensorrt cpu", {"min_sqnr_db": 45}),
    Variant("bgr", "cpu tflite", _RGB | {"input_type_rt": "bgr"}, _takes_image),
    Variant("nhwc", "arm", _RGB | {"input_layout_rt": "NHWC"}, _takes_image),
    Variant("nv12", "bpu bpu", _RGB | {"input_type_rt": "nv12"}, _takes_image),
    Variant("trained", "cpu bpu tflite tensorrt", {"calibration_type": "load"}, _suits_peer),
    Variant("command", "cpu tflite bpu", door="quantize"),
    Variant("verify", "cpu tflite qnn", suits=_suits_peer, door="verify"),
    # The API saves no plan to replay, so these need a search that no timing steers.
    Variant("api", "tflite qnn bpu", door="api"),
)


def graphs(folder: Path, count: int) -> Iterator[Case]:
    """The variants, then plain conversions over all targets and efforts, up to `count` in all."""
    settings: list[tuple[Variant | None, str]] = [
        (variant, target) for variant in _VARIANTS for target in variant.targets.split()
    ]
    settings += [(None, TARGETS[index % len(TARGETS)]) for index in range(count)]
    used: dict[str, int] = dict.fromkeys(TARGETS, 0)
    for number, (variant, target) in enumerate(settings[:count]):
        effort = _EFFORTS[used[target] % len(_EFFORTS)]
        used[target] += 1
        yield _graph_case(folder, number, variant, {"target": target, "effort": effort})


def _graph_case(folder: Path, number: int, variant: Variant | None, keys: Keys) -> Case:
    candidates = map(generate, count_from(1000 * number))
    graph = next(filter(variant.suits, candidates) if variant else candidates)
    if variant:
        _name_nodes(graph.model)
    variant = variant or Variant("plain", "")
    keys = keys | variant.keys
    if variant.door == "verify":
        keys["effort"] = "fast"  # it has no search
    is_image = "input_type_train" in keys
    vary_sizes = keys["target"] != "qnn" and not is_image  # qnn takes static graphs only
    feeds = [graph.feed(seed, vary_sizes) for seed in range(GRAPH_SAMPLES)]
    first = graph.inputs[0]
    if is_image:
        keys |= {"input_shape": "x".join(map(str, first.shape)), "scale_value": first.rms / 40}
        feeds = [
            {name: np.rint(128 + 40 * x / first.rms).clip(0, 255) for name, x in feed.items()}
            for feed in feeds
        ]
    inputs = folder / "inputs" / f"{number:03d}"
    _write_samples(inputs, list(feeds[0]), feeds)
    onnx.save(graph.model, inputs / FLOAT)
    if variant.door == "verify":
        _quantize_with_peer(inputs / FLOAT, inputs / FOREIGN, feeds)
    elif keys.get("calibration_type") == "load":  # a peer's pairs stand for trained ones
        _quantize_with_peer(inputs / FLOAT, inputs / FLOAT, feeds)
    name = f"{number:03d}-{variant.name}-{keys['target']}-{keys['effort']}"
    return Case(name, inputs.name, list(feeds[0]), keys, variant.door)


def _name_nodes(model: onnx.ModelProto) -> None:
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    for node in _layers(model)[:1]:
        node.name = _LAYER


def _quantize_with_peer(source: Path, destination: Path, feeds: list[Feed]) -> None:
    from onnxruntime.quantization import quantize_static

    remaining = iter(feeds)
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    logging.disable(logging.WARNING)  # its advice to pre-process the model
    try:
        quantize_static(source, destination, reader, op_types_to_quantize=list(_LAYERS))
    finally:
        logging.disable(logging.NOTSET)


def _write_samples(inputs: Path, names: list[str], feeds: Iterable[Feed]) -> None:
    remove(inputs)
    for number, feed in enumerate(feeds):
        for index, name in enumerate(names):
            (inputs / f"input{index}").mkdir(parents=True, exist_ok=True)
            np.save(inputs / f"input{index}" / f"{number:03d}.npy", feed[name])


def models(folder: Path, names: str, cache: Path, photos: Path | None) -> Iterator[Case]:
    """Each model for `cpu`. The small ones also for the other targets, in turns with a search."""
    from benchmarks.models.catalog import BENCHMARKS, prepare
    from benchmarks.models.photos import find_photos

    chosen = list(BENCHMARKS) if names == "all" else names.split(",")
    if unknown := set(chosen) - set(BENCHMARKS):
        sys.exit(f"{', '.join(unknown)}: not among {', '.join(BENCHMARKS)}.")
    if not photos and (needy := [name for name in chosen if BENCHMARKS[name].needs_photos]):
        sys.exit(f"Pass --photos DIR for {', '.join(needy)}.")
    found = find_photos(photos) if photos else None
    for name in chosen:
        prepared = prepare(BENCHMARKS[name], cache.resolve(), found)
        graph = onnx.load(prepared.float_model, load_external_data=False).graph
        input_names = [value.name for value in graph.input]
        inputs = folder / "inputs" / name
        _write_samples(inputs, input_names, islice(prepared.calibration, MODEL_SAMPLES))
        for path in prepared.root.glob(f"{prepared.float_model.name}*"):  # with external data
            shutil.copyfile(path, inputs / path.name)
        efforts = {"cpu": "default"}
        if name in SMALL_MODELS:
            for index, target in enumerate(TARGETS[1:], start=SMALL_MODELS.index(name)):
                efforts[target] = "fast" if index % 3 else "default"
        for target, effort in efforts.items():
            keys = {"target": target, "effort": effort}
            yield Case(f"{name}-{target}-{effort}", name, input_names, keys)
