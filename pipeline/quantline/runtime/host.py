"""Facts about this machine."""

import platform
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from quantline.errors import RuntimeRefusal
from quantline.runtime.onnxruntime import OnnxRuntime
from quantline.targets.schema import Target

_DEPTH = 64
_PROBE = f"""
<ir_version: 8, opset_import: ["" : 13]>
probe (uint8[4, {_DEPTH}] a, int8[{_DEPTH}, 16] b) => (int32[4, 16] y) {{ y = MatMulInteger(a, b) }}
"""


@cache
def saturates() -> bool:
    """Tell whether uint8 × int8 kernels here clip sums to 16 bits, as on x86 without VNNI."""
    session = OnnxRuntime().open(_probe(), "the probe")
    feed = {"a": np.full((4, _DEPTH), 255, np.uint8), "b": np.full((_DEPTH, 16), 127, np.int8)}
    return bool((session.run(feed)["y"] != 255 * 127 * _DEPTH).any())


@cache
def has_cuda() -> bool:
    """Tell whether onnxruntime's CUDA provider is installed and starts."""
    try:
        return OnnxRuntime(cuda=True).open(_probe(), "the probe").on_cuda
    except RuntimeRefusal:
        return False


def on_this_host(target: Target) -> Target:
    """Set `runs_here` for a target that names the kind of machine it is for."""
    if target.host is None:
        return target
    is_arm = platform.machine().lower().startswith(("arm", "aarch"))
    return target.but(runs_here=is_arm if target.host == "arm" else saturates())


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _probe() -> bytes:
    return bytes(onnx.parser.parse_model(_PROBE).SerializeToString())
