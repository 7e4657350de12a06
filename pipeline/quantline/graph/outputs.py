"""Changes which tensors are a model's outputs."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import is_op, made_by, name_of

_MOVING = ("Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def cut_at(model: ir.Model, names: Sequence[str]) -> None:
    """Make the named tensors, or the results of the named nodes, the only outputs."""
    results = {name_of(value): [value] for node in model.graph for value in node.outputs}
    results |= {name_of(node): [v for v in node.outputs if v.name] for node in model.graph}
    model.graph.outputs[:] = list(dict.fromkeys(v for name in names for v in results[name]))
    passes.RemoveUnusedNodesPass()(model)


def declare_outputs(model: ir.Model, examples: Mapping[str, object]) -> None:
    """Where inference left an output's type or rank open, take it from a result."""
    for value in model.graph.outputs:
        if isinstance(example := examples.get(name_of(value)), np.ndarray):
            value.type = value.type or ir.TensorType(ir.DataType.from_numpy(example.dtype))
            if value.shape is None:
                value.shape = ir.Shape([None] * example.ndim)


def expose(model: ir.Model, names: Iterable[str]) -> None:
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for value in (values[name] for name in dict.fromkeys(names) if name in values):
        if value.producer() is not None and not value.is_graph_output():
            model.graph.outputs.append(value)


def with_logits(model: ir.Model) -> ir.Model | None:
    """Return a copy without the Sigmoids that give its outputs, if there are any."""
    model, is_changed = model.clone(), False
    waiting: list[ir.Value | None] = [*model.graph.outputs]
    while waiting:
        node = made_by(waiting.pop(), "Sigmoid", *_MOVING)
        if node and is_op(node, "Sigmoid"):
            node.op_type, is_changed = "Identity", True
        elif node:
            waiting += node.inputs
    return model if is_changed else None
