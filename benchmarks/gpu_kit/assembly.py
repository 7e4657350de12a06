"""Writes the kit's files."""

import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.cache import Feed
from benchmarks.errors import BenchmarkError
from benchmarks.folder_kernels import OURS, Call, Traced
from quantline.api.compiling import compile_model
from quantline.graph.editing import Builder, constant
from quantline.graph.io import load_model, serialize
from quantline.graph.standardize import standardize, with_opset
from quantline.prepare.simplify import simplified
from quantline.runtime.compilers.manifest import read_manifest
from quantline.runtime.compilers.shapes import set_shapes
from quantline.signature import sizes_of

CONTENTS = Path(__file__).with_name("contents")
RUNTIME_FILES = {
    "tvm_ffi": ("lib/libtvm_ffi.so",),
    "tvm": ("lib/libtvm_runtime.so", "lib/libtvm_runtime_cuda.so", "LICENSE", "NOTICE"),
}
LARGEST_STORED = 64  # a peer's larger weights are made up, as they do not change its time


def start_kit(kit: Path) -> None:
    if kit.exists() and any(kit.iterdir()):
        if not (kit / "tvm" / "libtvm_ffi.so").exists():
            raise BenchmarkError(f"{kit} holds other files than a kit. Choose another --output.")
        shutil.rmtree(kit)
    shutil.copytree(CONTENTS, kit, ignore=shutil.ignore_patterns("__*"), dirs_exist_ok=True)
    (kit / "tvm").mkdir()
    for package, names in RUNTIME_FILES.items():
        for name in names:
            shutil.copy(Path(find_spec(package).origin).parent / name, kit / "tvm")


def add_case(folder: Path, model: Path, arch: str, feed: Feed) -> Path:
    """Add a compiled folder, its machine code and each kernel's result. Return the CUDA source."""
    compile_model(model, "cuda", folder, arch=arch, shapes=sizes_of(feed))
    source, oldest = folder / "kernels.cu", arch.removeprefix("sm_")
    codes = [f"-gencode=arch=compute_{sm},code=[sm_{sm},compute_{sm}]" for sm in (oldest, 90)]
    command = ["nvcc", "--fatbin", "--threads=0", *codes, "-o", folder / "kernels.fatbin", source]
    subprocess.run([*command, "--disable-warnings"], check=True)
    (folder / "kernels.cubin").unlink()
    results = []

    def keep(call: Call) -> None:
        if OURS.fullmatch(call.name):
            results.append(call.arguments[-1].numpy())

    Traced(model, feed, as_for_gpu=True).run(keep)
    # 16 bits are enough to tell a wrong kernel, and a kit is small.
    narrow = [x.astype("e") if x.dtype == "f" and np.abs(x).max() < 6e4 else x for x in results]
    np.savez_compressed(folder / "expected.npz", *narrow)
    inputs = [feed[port.name] for port in read_manifest(folder).inputs]
    np.savez_compressed(folder.with_name("inputs.npz"), *inputs)
    return source


def add_peers(folder: Path, float_model: Path, half_model: Path, feed: Feed) -> None:
    """Add the graphs that onnxruntime and PyTorch are timed on."""
    for name, path in (("float32", float_model), ("float16", half_model)):
        model = load_model(path)
        standardize(model)
        set_shapes(model, sizes_of(feed))
        model = simplified(with_opset(model, 13), 17)
        if name == "float32":
            (folder / "graph.json").write_text(json.dumps(_described(model.graph)), "utf-8")
        _make_up_weights(model)
        (folder / f"{name}.onnx").write_bytes(serialize(model))


def _described(graph: ir.Graph) -> dict[str, object]:
    constants = {
        name: {"shape": array.shape, "is_float": array.dtype.kind == "f"}
        | ({"values": array.tolist()} if array.size <= LARGEST_STORED else {})
        for name, value in graph.initializers.items()
        if (array := constant(value)) is not None
    }
    nodes = [
        {
            "type": node.op_type,
            "inputs": [value and value.name for value in node.inputs],
            "outputs": [value.name for value in node.outputs],
            "shapes": [value.shape and value.shape.numpy() for value in node.outputs],
            "attributes": {
                name: found.value
                for name, found in node.attributes.items()
                if isinstance(found.value, int | float | str | list | tuple)
            },
        }
        for node in graph
    ]
    return {"inputs": [x.name for x in graph.inputs], "constants": constants, "nodes": nodes}


def _make_up_weights(model: ir.Model) -> None:
    """onnxruntime folds ConstantOfShape when it loads the model."""
    builder = Builder(model)
    for value in list(model.graph.initializers.values()):
        array = constant(value)
        if array.dtype.kind == "f" and array.size > LARGEST_STORED:
            shape = builder.constant(f"{value.name}_shape", np.array(array.shape))
            filled = builder.node("ConstantOfShape", [shape], f"{value.name}_filled")
            average = np.full(1, len(array) / array.size, array.dtype)
            filled.attributes.add(ir.AttrTensor("value", ir.tensor(average)))
            value.replace_all_uses_with(filled.outputs[0])
            del model.graph.initializers[value.name]
    model.graph.sort()
