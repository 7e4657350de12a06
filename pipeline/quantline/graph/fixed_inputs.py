"""Inputs that have the same value in every run."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantline.errors import QuantlineError, did_you_mean
from quantline.graph.editing import is_op, name_of
from quantline.signature import Array, InputSpec, fits, shape_text


def fold_inputs(model: ir.Model, values: Mapping[str, object]) -> list[InputSpec]:
    """Turn the named inputs into constants, and return what they were."""
    inputs, folded = {name_of(value): value for value in model.graph.inputs}, []
    for name, given in values.items():
        if name not in inputs:
            raise QuantlineError(
                f"the model has no input {name!r}.{did_you_mean(name, inputs)} "
                f"Its inputs are: {'; '.join(inputs)}."
            )
        array = _as_input(inputs[name], given)
        model.graph.inputs.remove(value := inputs[name])
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
        model.graph.register_initializer(value)
        folded.append(InputSpec(name, array.dtype, array.shape))
    if folded and not model.graph.inputs:
        raise QuantlineError("no input is left for the samples. Name only those that never change.")
    return folded


def _as_input(value: ir.Value, given: object) -> Array:
    """One number fills the whole input."""
    array, dtype = np.array(given), (value.dtype or ir.DataType.FLOAT).numpy()
    with np.errstate(all="ignore"):
        typed = array.astype(dtype) if dtype.kind in "biuf" else None
    if typed is None or not (np.isfinite(typed) if dtype.kind == "f" else typed == array).all():
        raise QuantlineError(
            f"{value.name!r} takes {dtype}, which cannot hold {given}. Correct it."
        )
    if value.shape is None:
        return typed
    shape = tuple(n if isinstance(n, int) and n > 0 else None for n in value.shape)
    if typed.size == 1:
        return np.full([size or 1 for size in shape], typed.item(), dtype)
    typed = typed.reshape((1,) * (len(shape) - typed.ndim) + typed.shape)
    if not fits(typed.shape, shape):
        raise QuantlineError(
            f"{value.name!r} is {shape_text(shape)}, and its value is {shape_text(array.shape)}. "
            "Give one number for all its places, or lists of that shape."
        )
    return typed


def deciding_inputs(model: ir.Model) -> list[str]:
    """Return the inputs whose value alone decides the branch of an If."""
    sources: dict[ir.Value | None, set[ir.Value | None]] = {v: {v} for v in model.graph.inputs}
    found: list[str] = []
    for node in model.graph.all_nodes():
        read = {source for value in node.inputs for source in sources.get(value, ())}
        if is_op(node, "If") and len(read) == 1:
            found += filter(None, map(name_of, read))
        if is_op(node, "Shape", "Size", "If", "Loop", "Scan"):  # None stands for anything else
            read.add(None)
        sources |= dict.fromkeys(node.outputs, read)
    return list(dict.fromkeys(found))
