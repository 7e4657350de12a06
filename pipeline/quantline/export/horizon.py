"""The config and the samples that Horizon's compiler takes, as its public manual describes them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantline.config.schema import Config
from quantline.graph.editing import name_of
from quantline.graph.layers import find_layers
from quantline.prepare.passes.formula import whole_of
from quantline.quantize.plan import Choices, Plan
from quantline.signature import Array, InputSpec, Shapes, shape_text
from quantline.targets.schema import bits_of

MODEL_FILE, CONFIG_FILE = "model.onnx", "config.yaml"
USUAL_MARCH = "bayes-e"
MOST_SAMPLES = 100  # as many as the manual asks for
_METHODS = {"minmax": "max", "percentile": "max", "kl": "kl"}  # it has none like the others
_Keys = dict[str, object]


@dataclass(frozen=True)
class Toolchain:
    """One of the vendor's two compilers: hb_compile for nash chips, and hb_mapper for the rest."""

    march: str

    @property
    def is_nash(self) -> bool:
        return self.march.startswith("nash")

    @property
    def max_opset(self) -> int:
        return 19 if self.is_nash else 11

    @property
    def command(self) -> str:
        if self.is_nash:
            return f"hb_compile --config {CONFIG_FILE}"
        return f"hb_mapper makertbin --config {CONFIG_FILE} --model-type onnx"


def write_samples(
    samples: Iterable[Sequence[tuple[InputSpec, Array]]],
    sizes: Shapes,
    toolchain: Toolchain,
    folder: Path,
) -> int:
    """Write those that have the model's sizes, and return their number.

    hb_mapper reads raw float32 in the training form. hb_compile reads .npy files, normalized.
    """
    count = 0
    for arrays in samples:
        if count == MOST_SAMPLES or any(a.shape != tuple(sizes[s.name]) for s, a in arrays):
            continue
        for number, (spec, array) in enumerate(arrays):
            path = folder / _sample_folder(number) / f"{count:04}"
            path.parent.mkdir(exist_ok=True)
            if toolchain.is_nash:
                np.save(path.with_suffix(".npy"), spec.normalized(spec.stored(array)))
            else:
                spec.stored(array).astype(np.float32).tofile(path.with_suffix(".bin"))
        count += 1
    return count


def _sample_folder(number: int) -> str:
    return f"calibration_{number}"


def vendor_config(
    config: Config,
    toolchain: Toolchain,
    inputs: Sequence[InputSpec],
    sizes: Shapes,
    model: ir.Model,
    plan: Plan,
    has_samples: bool,
) -> dict[str, _Keys]:
    """Return the config's four sections. `model` is the float model that goes with it."""
    settings, calibration = config.model_parameters, config.calibration_parameters
    sections: dict[str, _Keys] = {
        "model_parameters": {
            "onnx_model": MODEL_FILE,
            "march": toolchain.march,
            "working_dir": "model_output",
            "output_model_file_prefix": settings.output_model_file_prefix,
            "remove_node_type": ";".join(_removed_types(config)),
            "remove_node_name": ";".join(settings.remove_node_name),
        },
        "input_parameters": _inputs(inputs, sizes, config.input_parameters.input_batch),
        "calibration_parameters": {"calibration_type": "skip"},
        "compiler_parameters": {
            "compile_mode": "latency",
            "optimize_level": "O2" if toolchain.is_nash else "O3",
            **config.vendor_keys,
        },
    }
    if has_samples:
        sections["calibration_parameters"] = {
            "cal_data_dir": ";".join(map(_sample_folder, range(len(inputs)))),
            "cal_data_type": ";".join("float32" for _ in inputs if not toolchain.is_nash),
            **_range_method(plan.choices),
        }
    switches = ("asymmetric", "bias_correction", "set_model_output_int8", "set_model_output_int16")
    words = [word for word in calibration.optimization if word in switches]
    sections["calibration_parameters"]["optimization"] = ";".join(words)
    nodes = dict(_node_info(model, plan))
    if toolchain.is_nash:
        by_node = {name: types for name, info in nodes.items() if (types := _as_qtypes(info))}
        sections["calibration_parameters"]["quant_config"] = by_node and {"node_config": by_node}
    elif toolchain.march == "bernoulli2":  # it has no node_info
        for place in ("CPU", "BPU"):
            names = (name for name, info in nodes.items() if info["ON"] == place)
            sections["calibration_parameters"][f"run_on_{place.lower()}"] = ";".join(names)
    else:
        sections["model_parameters"]["node_info"] = nodes
    return {
        name: {key: value for key, value in keys.items() if value not in ("", {})}
        for name, keys in sections.items()
    }


def _removed_types(config: Config) -> list[str]:
    """The vendor's way to integer inputs and outputs is to remove the nodes that convert them."""
    ports = {"Quantize": "input_dtype", "Dequantize": "output_dtype"}
    integer = [kind for kind, key in ports.items() if config.value(key) != "float32"]
    return list(dict.fromkeys([*config.model_parameters.remove_node_type, *integer]))


def _inputs(inputs: Sequence[InputSpec], sizes: Shapes, batch: int) -> _Keys:
    def numbers(values: Sequence[float]) -> str:
        return " ".join(f"{value:.9g}" for value in values) or "None"

    def norm_type(spec: InputSpec) -> str:
        parts = ["mean"] * bool(spec.mean) + ["scale"] * bool(spec.scale)
        return f"data_{'_and_'.join(parts)}" if parts else "no_preprocess"

    columns: dict[str, Sequence[str]] = {
        "input_name": [spec.name for spec in inputs],
        "input_shape": [shape_text(sizes[spec.name]) for spec in inputs],
        "input_type_train": [spec.train_type for spec in inputs],
        "input_layout_train": [spec.train_layout for spec in inputs],
        "input_type_rt": [spec.runtime_type for spec in inputs],
        "norm_type": list(map(norm_type, inputs)),
    }
    if any(spec.runtime_type != "nv12" for spec in inputs):
        columns["input_layout_rt"] = [spec.runtime_layout for spec in inputs]
    if any(spec.video_range for spec in inputs):
        ranges = ("bt601_video" if spec.video_range else "regular" for spec in inputs)
        columns["input_space_and_range"] = list(ranges)
    if any(spec.mean for spec in inputs):
        columns["mean_value"] = [numbers(spec.mean) for spec in inputs]
    if any(spec.scale for spec in inputs):
        columns["scale_value"] = [numbers(spec.scale) for spec in inputs]
    keys: _Keys = {key: ";".join(values) for key, values in columns.items()}
    return keys | ({"input_batch": batch} if batch > 1 else {})


def _range_method(choices: Choices) -> _Keys:
    if choices.tensor_methods:
        return {"calibration_type": "mix"}
    keys: _Keys = {"calibration_type": _METHODS.get(choices.range_method, "default")}
    is_cut = choices.range_method == "percentile"
    return keys | ({"max_percentile": choices.percentile} if is_cut else {})


def _node_info(model: ir.Model, plan: Plan) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the nodes that were moved to float, given 16 bits, or asked for on the BPU."""
    layers, choices = find_layers(model), plan.choices

    def is_wide(value: ir.Value | None) -> bool:
        tensor = plan.tensors.get(name_of(value))
        return tensor is not None and bits_of(tensor.dtype) > 8

    for node in model.graph:
        name, planned = name_of(node), plan.nodes.get(whole_of(node))
        if planned is None or planned.fused_into:
            continue
        if not planned.is_integer:
            yield from [(name, {"ON": "CPU"})] * (whole_of(node) in choices.nodes)
            continue
        wide = [position for position, value in enumerate(node.inputs) if is_wide(value)]
        layer = layers.get(name)
        wide += [layer.weight_index] if layer and choices.weight_bits.get(name) == 16 else []
        info = {f"InputType{position}": "int16" for position in wide}
        if planned.integer_output and is_wide(layer.output if layer else node.outputs[0]):
            info["OutputType"] = "int16"
        if info or (whole_of(node) in choices.forced) or choices.integer_only:
            yield name, {"ON": "BPU"} | info


def _as_qtypes(info: Mapping[str, str]) -> dict[str, str]:
    """In quant_config, a result gets its type from the nodes that read it."""
    if info["ON"] == "CPU":
        return {"qtype": "float32"}
    inputs = {key.replace("InputType", "input"): info[key] for key in info if "Input" in key}
    return inputs or ({} if "OutputType" in info else {"qtype": "int8"})
