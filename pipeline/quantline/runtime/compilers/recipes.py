"""From a target and options to a back end, a device and an architecture."""

import math
import re
from typing import get_args

from quantline.errors import QuantlineError, did_you_mean
from quantline.runtime.compilers.base import Recipe, backend_named
from quantline.runtime.compilers.cpus import FAMILIES, host_arch
from quantline.runtime.compilers.manifest import Device
from quantline.targets.schema import (
    TFLITE_BACKENDS,
    BackendName,
    Target,
    built_in_targets,
    load_target,
)

BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
_NPU_SIZES = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_NPUS = [f"ethos-{kind}-{macs}" for kind, sizes in _NPU_SIZES.items() for macs in sizes]
DEFAULT_NPU = "ethos-u55-128"
_GPU_ARCH = re.compile(r"sm_?(\d{2,3}[af]?)")


def target_and_backend(name: str, backend: str | None) -> tuple[Target, str | None]:
    if name.strip().lower() != "llvm":
        return load_target(name), backend
    if backend and backend.lower() != "tvm":
        raise QuantlineError(f"llvm means the target cpu with tvm. For {backend}, name cpu.")
    return load_target("cpu"), "tvm"


def make_recipe(
    target: Target,
    backend: str | None = None,
    arch: str | None = None,
    opt_level: int | None = None,
    ort_format: bool = False,
    c_array: bool = False,
    tune: float | None = None,
) -> Recipe:
    """Resolve the options. Raise if they conflict, or if the back end is not installed."""
    name = _backend(target, backend)
    arch = _npu_arch(arch) if name == "vela" else _arch(arch, names_cpus=name == "tvm")
    if c_array and name not in TFLITE_BACKENDS:
        raise QuantlineError("A C array is of a .tflite file. Use the target tflite or ethos-u.")
    wants_gpu = name == "tensorrt" or bool(arch and arch.startswith("sm_"))
    is_gpu = target.name == "cuda" or target.backend == "tensorrt"
    is_gpu |= wants_gpu and target.name not in built_in_targets()  # a user's own table
    if wants_gpu and not is_gpu:
        raise QuantlineError(
            f"{name if name == 'tensorrt' else arch} is for NVIDIA GPUs, and the target "
            f"{target.name} is not. Use the target cuda or tensorrt."
        )
    if is_gpu and name == "openvino":
        raise QuantlineError(
            f"openvino compiles for CPUs, and {target.name} is a GPU target. "
            "Use the target openvino, or the back end tensorrt, tvm or onnxruntime."
        )
    if is_gpu and arch and not arch.startswith("sm_"):
        kind = "a CPU" if arch in FAMILIES else "no GPU's architecture"
        raise QuantlineError(f"{arch} is {kind}. Give the GPU's architecture, such as sm_86.")
    if target.host == "arm" and not (name == "tvm" and host_arch() == "aarch64"):
        arch = arch or "aarch64"
    highest = 5 if name == "tensorrt" else 3
    if opt_level is not None and opt_level not in range(highest + 1):
        raise QuantlineError(f"{name} has no opt_level {opt_level!r}. Use 0 to {highest}.")
    if ort_format and (name != "onnxruntime" or is_gpu):
        raise QuantlineError("The .ort format is for onnxruntime on a CPU. Leave it out.")
    if tune is not None and (name != "tvm" or is_gpu):
        raise QuantlineError(
            "Tuning searches the tile sizes of TVM's CPU kernels. Leave it out, or use the "
            "target llvm."
        )
    if tune is not None and not 0 <= tune < math.inf:
        raise QuantlineError(f"Tuning cannot take {tune} seconds. Give a time, such as 60.")
    device: Device = "cuda" if is_gpu else "cpu"
    recipe = Recipe(target, name, device, arch, opt_level, ort_format, c_array, tune=tune)
    backend_named(name).require(recipe)
    return recipe


def _backend(target: Target, wanted: str | None) -> BackendName:
    name = wanted.strip().lower() if wanted else target.backend
    if name is None:
        raise QuantlineError(
            f"{target.name} has no back end here. `quantline convert` writes the folder that the "
            "vendor's tool takes, from the float model and its samples."
        )
    if name not in BACKENDS:
        raise QuantlineError(
            f"There is no back end {name!r}.{did_you_mean(name, BACKENDS)} "
            f"Use {', '.join(BACKENDS)}."
        )
    return name


def _npu_arch(text: str | None) -> str:
    name = (text or DEFAULT_NPU).strip().lower().replace("_", "-")
    if name not in _NPUS:
        raise QuantlineError(
            f"There is no NPU {text!r}.{did_you_mean(name, _NPUS)} Use {', '.join(_NPUS)}."
        )
    return name


def _arch(text: str | None, names_cpus: bool) -> str | None:
    if not text:
        return None
    name = text.strip().lower()
    if match := _GPU_ARCH.fullmatch(name):
        return f"sm_{match[1]}"
    if name in _NPUS:
        raise QuantlineError(f"{name} is an NPU that vela compiles for. Use the target ethos-u.")
    if name not in FAMILIES and not names_cpus:
        raise QuantlineError(
            f"There is no architecture {text!r}. Use x86_64, aarch64, or a GPU's, such as sm_86. "
            "Only the back end tvm takes the name of a CPU."
        )
    return FAMILIES.get(name, name)
