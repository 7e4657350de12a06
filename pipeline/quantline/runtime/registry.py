"""Gives the rest of Quantline a `Runtime`, so that no other package names one."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from quantline.runtime.onnxruntime import OnnxRuntime
from quantline.runtime.openvino import OpenVinoRuntime
from quantline.runtime.protocol import Runtime
from quantline.targets.schema import Target


def get_runtime(operator_libraries: Sequence[Path] = (), cuda: bool = False) -> Runtime:
    """Return the runtime that models are measured in. It knows the libraries' custom operators."""
    return OnnxRuntime(operator_libraries, cuda)


def own_runtime(target: Target, backend: str | None) -> Runtime | None:
    """Return the runtime that the target's models are deployed in, if it is another and is here."""
    is_openvino = target.backend == "openvino" and backend in (None, "openvino")
    return OpenVinoRuntime() if is_openvino and find_spec("openvino") else None
