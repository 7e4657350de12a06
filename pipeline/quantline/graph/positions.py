"""How many tokens a text model has position embeddings for."""

from collections.abc import Iterator

import onnx_ir as ir

from quantline.graph.editing import is_op, made_by

_PASSING = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_FEWEST = 8  # a smaller table is of token types
_MAX_STEPS = 6  # between the ids and the last sum of embeddings


def position_count(ids: ir.Value) -> int | None:
    """Count the rows of the table whose entries are added to the embeddings of `ids`."""
    if ids.dtype is None or not ids.dtype.is_integer():
        return None
    counts = [rows for term in _added_terms(ids, _MAX_STEPS) if (rows := _rows(term)) >= _FEWEST]
    if not counts:
        return None
    # RoBERTa, MPNet and BART count positions from 2, so they have 514 rows for 512 tokens.
    return max(counts) - 2 * (max(counts) % 16 == 2)


def _added_terms(value: ir.Value, steps: int) -> Iterator[ir.Value]:
    for node, position in value.uses() if steps else ():
        is_sum = is_op(node, "Add")
        if is_sum and (term := node.inputs[1 - position]):
            yield term
        is_lookup = is_op(node, "Gather") and position == 1
        if is_sum or is_lookup or (position == 0 and is_op(node, "Mul", *_PASSING)):
            yield from _added_terms(node.outputs[0], steps - 1)


def _rows(term: ir.Value) -> int:
    """Count the rows of the constant table that `term` is taken from, or return 0."""
    node = made_by(term, "Gather", "Slice", *_PASSING)
    if not (node and (source := node.inputs[0])):
        return 0
    if is_op(node, *_PASSING):
        return _rows(source)
    is_by_input = any(index and index.is_graph_input() for index in node.inputs[1:])
    table = source.const_value
    return 0 if table is None or is_by_input or len(table.shape) < 2 else table.shape.numpy()[-2]
