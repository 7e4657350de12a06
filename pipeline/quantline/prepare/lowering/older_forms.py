"""The older forms of operators whose inputs, attributes or meaning changed between opsets."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, operand
from quantline.graph.qdq import known
from quantline.prepare.passes.formula import Formula

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


class NoOlderForm(Exception):
    """Its argument says why a node cannot be written at the older opset."""


def _set(node: ir.Node, name: str, value: object) -> None:
    node.attributes.add(ir.convenience.convert_attribute(name, value))  # type: ignore[arg-type]


def _pop(node: ir.Node, name: str, default: object = None) -> object:
    found = node.attributes.pop(name, None)
    return default if found is None else found.value


def _constant_at(node: ir.Node, position: int, name: str) -> list[int]:
    """Return an optional input of integers, which has to be a constant."""
    if (value := operand(node, position)) is None:
        return []
    if (array := known(value)) is None:
        raise NoOlderForm(f"its {name} are computed at run time")
    return [int(number) for number in array.ravel()]


def _rank(f: Formula) -> int:
    if f.shape is None:
        raise NoOlderForm("the rank of its input is unknown")
    return len(f.shape)


def _as_identity(node: ir.Node) -> None:
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)


def _axes_as_attribute(f: Formula) -> None:
    axes, is_noop = _constant_at(f.node, 1, "axes"), _pop(f.node, "noop_with_empty_axes")
    f.node.resize_inputs(1)
    if axes:
        _set(f.node, "axes", axes)
    elif is_noop:
        _as_identity(f.node)


def _split_evenly(f: Formula) -> None:
    """Opset 18 makes the last part smaller where the parts cannot be equal."""
    if not isinstance(count := _pop(f.node, "num_outputs"), int) or f.shape is None:
        return
    size = f.shape[attribute(f.node, "axis", 0)]
    if isinstance(size, int) and size % count:
        part = math.ceil(size / count)
        f.node.resize_inputs(2)
        f.node.replace_input_with(1, f.ints([part] * (count - 1) + [size - part * (count - 1)]))


def _split_by_attribute(f: Formula) -> None:
    if sizes := _constant_at(f.node, 1, "sizes"):
        _set(f.node, "split", sizes)
    f.node.resize_inputs(1)


def _pad_all_axes(f: Formula) -> None:
    if axes := _constant_at(f.node, 3, "axes"):
        pads = np.zeros((2, _rank(f)), np.int64)
        pads[:, axes] = np.reshape(_constant_at(f.node, 1, "pads"), (2, -1))
        f.node.replace_input_with(1, f.ints(pads.ravel().tolist()))
    f.node.resize_inputs(min(len(f.node.inputs), 3))


def _refusing(name: str, value: str) -> Callable[[Formula], None]:
    def check(f: Formula) -> None:
        if attribute(f.node, name) == value:
            raise NoOlderForm(f"that opset does not have the {name} {value}")

    return check


def _resize_all_axes(f: Formula) -> None:
    if not isinstance(axes := _pop(f.node, "axes"), list | tuple):
        return
    scales, sizes = (known(operand(f.node, position)) for position in (2, 3))
    whole = np.ones(_rank(f), np.float32)
    kept = [size for axis, size in enumerate(f.shape or ()) if axis not in np.mod(axes, whole.size)]
    if attribute(f.node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoOlderForm("it crops only some axes")
    if scales is not None and scales.size:
        whole[list(axes)] = scales
        f.node.replace_input_with(2, f.builder.float32(f"{f.node.name}_scales", whole))
    elif sizes is not None and all(isinstance(size, int) for size in kept):
        every = np.array([size if isinstance(size, int) else 0 for size in f.shape or ()])
        every[list(axes)] = sizes
        f.node.replace_input_with(3, f.ints(every.tolist()))
    else:
        raise NoOlderForm("it names some axes, and their sizes or the others' are not fixed")


def _resize_with_all_inputs(f: Formula) -> None:
    for position in (1, 2):
        if operand(f.node, position) is None:
            f.node.replace_input_with(position, f.builder.float32(f"{f.node.name}_unused", []))


def _reshape_copying_zeros(f: Formula) -> None:
    """A computed 0 would make an empty tensor, which no exporter means."""
    shape = known(f.node.inputs[1])
    if _pop(f.node, "allowzero") and shape is not None and not shape.all():
        raise NoOlderForm("it makes an empty tensor")


def _whole_shape(f: Formula) -> None:
    start, end = _pop(f.node, "start", 0), _pop(f.node, "end", np.iinfo(np.int64).max)
    assert isinstance(start, int)
    assert isinstance(end, int)
    if (start, end) != (0, np.iinfo(np.int64).max):
        f.replace_node(f("Slice", f("Shape", f.x), f.ints([start]), f.ints([end])))


def _along_last_axis(f: Formula) -> None:
    """Before opset 13, these treat all axes from `axis` on as one."""
    axis = attribute(f.node, "axis", -1)
    if axis == -1 or axis == _rank(f) - 1:
        _set(f.node, "axis", len(f.shape) - 1 if f.shape else -1)
        return
    swap = list(range(_rank(f)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    result = f(f.node.op_type, f("Transpose", f.x, perm=swap), axis=len(swap) - 1)
    f.replace_node(f("Transpose", result, perm=swap))


def _one_scale(f: Formula) -> None:
    scale = known(f.node.inputs[1])
    if scale is not None and scale.size > 1:
        raise NoOlderForm("it has a scale for each channel")
    _pop(f.node, "axis")


def _undilated(f: Formula) -> None:
    if set(attribute(f.node, "dilations", ())) <= {1}:
        _pop(f.node, "dilations")


def _older_modes(f: Formula) -> None:
    if len(f.shape or "NCHW") != 4:
        raise NoOlderForm("that opset samples only images")
    mode = attribute(f.node, "mode", "linear")
    _set(f.node, "mode", mode if mode == "nearest" else f"bi{mode}")


def _unshifted_regions(f: Formula) -> None:
    if _pop(f.node, "coordinate_transformation_mode") != "output_half_pixel":
        raise NoOlderForm("that opset cannot shift its regions by half a pixel")


def _like_exponent(f: Formula) -> None:
    exponent = f.node.inputs[1]
    if f.x and f.x.dtype and exponent and exponent.dtype != f.x.dtype:
        f.node.replace_input_with(1, f("Cast", exponent, to=f.x.dtype))


def _without_dropout(f: Formula) -> None:
    has_mask = any(value.uses() or value.is_graph_output() for value in f.node.outputs[1:])
    if has_mask or any(_constant_at(f.node, 2, "modes")):
        raise NoOlderForm("it is used as in training")
    _as_identity(f.node)
    f.node.resize_outputs(1)


def _axis_as_attribute(f: Formula) -> None:
    _set(f.node, "axis", (_constant_at(f.node, 2, "axes") or [-2])[0])
    f.node.resize_inputs(min(len(f.node.inputs), 2))


# For each operator: the opsets that changed it, the latest first, and how to undo each change.
OLDER_FORMS: dict[str, dict[int, Callable[[Formula], None]]] = {
    **{f"Reduce{kind}": {18: _axes_as_attribute} for kind in _REDUCTIONS},
    **{name: {13: _axes_as_attribute} for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{name: {13: _along_last_axis} for name in ("Hardmax", "LogSoftmax", "Softmax")},
    **{name: {13: _one_scale} for name in ("DequantizeLinear", "QuantizeLinear")},
    "AveragePool": {19: _undilated},
    "DFT": {20: _axis_as_attribute},
    "Dropout": {12: _without_dropout},
    "GridSample": {20: _older_modes},
    "LpPool": {18: _undilated},
    "Pad": {19: _refusing("mode", "wrap"), 18: _pad_all_axes},
    "Pow": {12: _like_exponent},
    "Reshape": {14: _reshape_copying_zeros},
    "Resize": {
        19: _refusing("coordinate_transformation_mode", "half_pixel_symmetric"),
        18: _resize_all_axes,
        13: _resize_with_all_inputs,
    },
    "RoiAlign": {16: _unshifted_regions},
    "ScatterElements": {18: _refusing("reduction", "max")},
    "Shape": {15: _whole_shape},
    "Split": {18: _split_evenly, 13: _split_by_attribute},
}
