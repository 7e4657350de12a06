"""Replace infinite weights and constants with finite ones."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
import onnx_ir as ir
import typer

from quantline.errors import QuantlineError
from quantline.graph.editing import name_of
from quantline.metrics.signal import LIMIT_DB
from quantline.signature import Array, Shapes
from quantline.tools._command import command_for, run_command
from quantline.tools._converter import Change, Converted, PathLike, convert_file

DEFAULT_VALUE = 10000.0
_LISTED = 8  # constants that are named, of those that changed
_WITH_INFINITY = (
    *(ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16),
    *(ir.DataType.BFLOAT16, ir.DataType.FLOAT8E5M2),
)


def replace_inf_weights(
    input: PathLike,
    output: PathLike,
    replace_inf_value: float = DEFAULT_VALUE,
    *,
    replace_nan_value: float | None = None,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Replace ±inf with ±`replace_inf_value`. Report NaN, or make it `replace_nan_value`."""
    if not 0 < replace_inf_value < math.inf:
        raise QuantlineError(
            f"--replace_inf_value is {replace_inf_value:g}. Give a finite number above 0; "
            "each infinity keeps its sign."
        )
    if replace_nan_value is not None and not math.isfinite(replace_nan_value):
        raise QuantlineError(f"--replace_nan_value is {replace_nan_value}. Give a finite number.")
    repair = _Repair(replace_inf_value, replace_nan_value)
    done = convert_file(input, output, repair.apply, save_as_external_data, shapes)
    # The SQNR is at its floor when the input model's output is no yardstick for the repaired one.
    mended = [drift for drift in done.drift if drift.finite and drift.sqnr_db <= -LIMIT_DB]
    lines = [f"{d.output} is finite. It was infinite, NaN or zero: not compared." for d in mended]
    return replace(
        done,
        changes=(*done.changes, *lines),
        drift=tuple(drift for drift in done.drift if drift not in mended),
    )


@dataclass
class _Repair:
    for_inf: float
    for_nan: float | None
    changes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def apply(self, model: ir.Model) -> Change:
        for graph in model.graphs():
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = self._tensor(value.const_value, name_of(value))
            for node in graph:
                for item in list(node.attributes.values()) if node.domain == "" else ():
                    node.attributes[item.name] = self._attribute(item, node)
        changes = _shortened(self.changes) or ["Nothing: the model has no infinite constant."]
        return Change(model, changes, _shortened(self.notes))

    def _attribute(self, item: ir.Attr, node: ir.Node) -> ir.Attr:
        name = name_of(node.outputs[0])
        name = name if node.op_type == "Constant" else f"{item.name} of {node.name or name}"
        if item.type == ir.AttributeType.TENSOR:
            return ir.AttrTensor(item.name, self._tensor(item.value, name))
        if item.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
            finite = self._finite(np.array(item.value, np.float32), ir.DataType.FLOAT, name)
            if finite is not None:
                return ir.Attr(item.name, item.type, finite.tolist())
        return item

    def _tensor(self, tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
        if tensor.dtype not in _WITH_INFINITY:
            return tensor
        finite = self._finite(tensor.numpy(), tensor.dtype, name)
        return tensor if finite is None else ir.Tensor(finite, tensor.dtype, name=tensor.name)

    def _finite(self, array: Array, dtype: ir.DataType, name: str) -> Array | None:
        """Return a repaired copy, or None if nothing changes."""
        if np.isfinite(array).all():
            return None
        values, largest = array.astype(np.float64), float(dtype.max)
        infinite, undefined = np.isinf(values), np.isnan(values)
        bound, done = min(self.for_inf, largest), []
        if infinite.any():
            done.append(f"{infinite.sum()} infinite value(s) are now ±{bound:g}")
            if bound < self.for_inf:
                self.notes.append(f"{name} is {array.dtype}, which ends at {largest:g}.")
            if (peak := np.abs(values[np.isfinite(values)]).max(initial=0)) > bound:
                self.notes.append(
                    f"{name} holds finite values of up to {peak:g}, which now exceed the former "
                    "infinities. Raise --replace_inf_value to keep their order."
                )
            values[infinite] = np.copysign(bound, values[infinite])
        if undefined.any() and self.for_nan is None:
            self.notes.append(
                f"{name} holds {undefined.sum()} NaN, left as they are. "
                "Export the model again, or give --replace_nan_value."
            )
        elif undefined.any() and self.for_nan is not None:
            values[undefined] = filler = max(-largest, min(self.for_nan, largest))
            done.append(f"{undefined.sum()} NaN are now {filler:g}")
        if not done:
            return None
        self.changes.append(f"{name}: {' and '.join(done)}.")
        return values.astype(array.dtype)


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _LISTED
    return lines[:_LISTED] + [f"And {rest} more of the kind."] * (rest > 0)


command = command_for(
    replace_inf_weights,
    __doc__,
    replace_inf_value=Annotated[
        float, typer.Option("--replace_inf_value", help="±inf becomes ± this.")
    ],
    replace_nan_value=Annotated[
        float | None,
        typer.Option("--replace_nan_value", help="NaN becomes this. Unset: NaN is only reported."),
    ],
)

if __name__ == "__main__":
    run_command(command)
