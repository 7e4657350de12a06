"""The few lines of Python that run a model in onnxruntime."""

import numpy as np

from quantline.report.schema import Report
from quantline.verify.results import Port

_QUANTIZED_TYPES = ("int8", "uint8", "int16", "uint16", "int32")
_NUMPY_TYPES = (
    *_QUANTIZED_TYPES,
    *("uint32", "int64", "uint64", "float16", "float32", "float64", "bool"),
)
_FREE_AXIS = 64  # a stand-in that survives a network's strides, as 1 would not


def python_snippet(report: Report) -> str | None:
    inputs, outputs = report.model_inputs, report.model_outputs
    if not outputs:
        return None
    lines = ["import numpy as np", "import onnxruntime as ort"]
    opening = [f"session = ort.InferenceSession({report.model!r})"]
    if any(_is_quantized(port) and _is_per_channel(port) for port in (*inputs, *outputs)):
        lines.append("import quantline")
        opening.append("io = quantline.io_quantization(session)  # has the per-channel scales")
    lines += ["", *opening]
    fed, results = _variables("x", len(inputs)), _variables("y", len(outputs))
    states = {state.input: state for state in report.state}
    for position, (variable, port) in enumerate(zip(fed, inputs, strict=True)):
        if state := states.get(port.name):
            empty = _stand_in(variable, port.model_copy(update={"shape": state.empty_shape}))
            lines.append(f"{variable} = {empty}  # {port.name!r} starts empty")
        else:
            lines.append(f"{variable} = {_stand_in(variable, port)}  # your data for {port.name!r}")
        if _is_quantized(port):
            lines.append(f"{variable} = {_quantized(variable, port, position)}")
    feed = ", ".join(f"{p.name!r}: {variable}" for variable, p in zip(fed, inputs, strict=True))
    names = [port.name for port in outputs]
    lines.append(f"[{', '.join(results)}] = session.run({names!r}, {{{feed}}})")
    for position, (variable, port) in enumerate(zip(results, outputs, strict=True)):
        if _is_quantized(port):
            lines.append(f"{variable} = {_dequantized(variable, port, position)}")
    result_of = dict(zip(names, results, strict=True))
    lines += ["# Each further step takes the state of the one before:"] * bool(states)
    for variable, port in zip(fed, inputs, strict=True):
        if port.name in states and (result := result_of.get(states[port.name].output)):
            lines.append(f"{variable} = {result}")
    return "\n".join(lines)


def _variables(letter: str, count: int) -> list[str]:
    return [letter] if count == 1 else [f"{letter}{position}" for position in range(count)]


def _is_quantized(port: Port) -> bool:
    """Tell whether the caller must apply a scale. The model applies a float port's itself."""
    return port.dtype in _QUANTIZED_TYPES and bool(port.scale)


def _is_per_channel(port: Port) -> bool:
    return isinstance(port.scale, list) or isinstance(port.zero_point, list)


def _stand_in(variable: str, port: Port) -> str:
    if port.shape is None or port.dtype not in _NUMPY_TYPES:
        return f"np.load('{variable}.npy')"
    shape = tuple(
        axis if isinstance(axis, int) and axis >= 0 else _FREE_AXIS if position else 1
        for position, axis in enumerate(port.shape)
    )
    return f"np.zeros({shape}, np.{'float32' if _is_quantized(port) else port.dtype})"


def _quantized(variable: str, port: Port, position: int) -> str:
    if _is_per_channel(port):
        return f"io.inputs[{position}].quantize({variable})"
    limits = np.iinfo(port.dtype)
    steps = f"np.rint({variable} / {port.scale!r}) + {port.zero_point or 0}"
    return f"np.clip({steps}, {limits.min}, {limits.max}).astype(np.{port.dtype})"


def _dequantized(variable: str, port: Port, position: int) -> str:
    if _is_per_channel(port):
        return f"io.outputs[{position}].dequantize({variable})"
    return f"({variable}.astype(np.float32) - {port.zero_point or 0}) * {port.scale!r}"
