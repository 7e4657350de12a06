"""Writes an Einsum that is a matrix product as a MatMul, with its axes moved to suit.

The product is [*outer, row, summed] · [*outer, summed, columns]. MatMul broadcasts the outer axes,
so an operand may lack some, and dynamic axes need no arithmetic on shapes.
"""

from dataclasses import dataclass
from itertools import dropwhile, takewhile
from math import prod

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import (
    Builder,
    attribute,
    constant,
    is_op,
    name_of,
    remove_if_unused,
    sole_consumer,
    take_over,
)
from quantline.graph.operands import FLOAT
from quantline.graph.standardize import infer_shapes, opset_of
from quantline.prepare.passes.equation import product_terms
from quantline.prepare.passes.formula import Formula

# For each axis of a new tensor, the labels that it merges. One without labels has size 1.
Groups = list[str]
# Rearranged constants by source, order and shape, so that layers that shared one still do.
Weights = dict[tuple[ir.Value, tuple[int, ...], tuple[int, ...]], ir.Value]


@dataclass(frozen=True)
class Factor:
    value: ir.Value
    labels: str
    sizes: dict[str, int | str | None]

    def size(self, group: str) -> int:
        """Return the size of these axes when merged, or -1 if it is dynamic."""
        fixed = [size for label in group if isinstance(size := self.sizes[label], int)]
        return prod(fixed) if len(fixed) == len(group) else -1


def einsums_as_products(model: ir.Model) -> None:
    builder = Builder(model)
    weights: Weights = {}
    while True:  # the shapes behind one product may prove the next
        einsums = [(g, node) for g in model.graphs() for node in g if is_op(node, "Einsum")]
        for graph, node in einsums:
            if product := _as_product(node):
                _rewrite(Formula(builder.within(graph), node, opset_of(model)), *product, weights)
        if all(node.graph is not None for _, node in einsums):
            return
        model.graph.sort()
        infer_shapes(model)


def _as_product(node: ir.Node) -> tuple[Factor, Factor, str] | None:
    """Return the left and the right factor, and the labels of the result."""
    values = [v for v in node.inputs if v is not None and v.dtype == FLOAT]
    shapes = [v.shape for v in values if v.shape is not None and 0 not in v.shape.dims]
    if not len(node.inputs) == len(shapes) == 2:
        return None
    terms = product_terms(attribute(node, "equation"), [len(shape) for shape in shapes])
    if terms is None:
        return None
    sizes = [[n if isinstance(n, int) else n.value for n in shape] for shape in shapes]
    factors = [
        Factor(values[i], terms[i], dict(zip(terms[i], sizes[i], strict=True))) for i in range(2)
    ]
    result = terms[2]
    left, right = sorted(
        factors, key=lambda x: (x.value.const_value is not None, result[-1:] in x.labels)
    )
    # Einsum would broadcast a summed axis of size 1, and MatMul would not.
    summed = set(left.labels) - set(result)
    if any(left.sizes[a] is None or left.sizes[a] != right.sizes[a] for a in summed):
        return None
    return (left, right, result) if left.value.const_value is None else None


def _rewrite(f: Formula, left: Factor, right: Factor, result: str, weights: Weights) -> None:
    summed = "".join(a for a in left.labels if a not in result)
    # A constant's batch axis of size 1 is as good as none.
    spare = {a for a in right.labels if a in left.labels and right.size(a) == 1} - set(summed)
    is_constant = right.value.const_value is not None
    own = set(right.labels) - (spare if is_constant else set())
    row = "".join(a for a in result if a not in own)[-1:]
    columns = "".join(a for a in result if a not in left.labels)
    if right.size(columns) < 0:
        columns = columns[-1]
    outer = [a for a in result if a not in row + columns]
    first = _grouped(f, left, [*_among(outer, set(left.labels)), row, summed])
    groups = [*_among(outer, own), summed, columns]
    second = _weight(f, right, groups, weights) if is_constant else _grouped(f, right, groups)
    product = f("MatMul", first, second)
    matmul, replaced = product.producer(), [f.node]
    assert matmul is not None
    if is_constant and not own & set(outer) and (bias := _bias(f, right, columns, result)):
        replaced += f.node.outputs[0].consumers()
        add = f.builder.node("Add", [product, bias], f"{name_of(f.node)}_biased")
        add.name, product = replaced[1].name, add.outputs[0]
    if absent := [len(outer) + i for i, group in enumerate((row, columns)) if not group]:
        product = f.over("Squeeze", product, absent)
    labels = "".join(outer) + row
    if len(columns) > 1:
        product = f("Reshape", product, f.ints([0] * len(labels) + [*map(right.size, columns)]))
    take_over(replaced[-1].outputs[0], _transposed(f, product, labels + columns, result))
    operands = {value for node in replaced for value in node.inputs if value is not None}
    f.builder.graph.remove(replaced, safe=True)
    matmul.name = f.node.name
    for value in operands:
        if value.is_initializer():
            remove_if_unused(value)


def _among(outer: Groups, labels: set[str]) -> Groups:
    """Return the outer axes of an operand with these labels, less leading ones of size 1."""
    groups = [a if a in labels else "" for a in outer]
    return list(dropwhile(lambda group: not group, groups))


def _transposed(f: Formula, x: ir.Value, labels: str, wanted: str) -> ir.Value:
    return x if labels == wanted else f("Transpose", x, perm=[labels.index(a) for a in wanted])


def _grouped(f: Formula, x: Factor, groups: Groups) -> ir.Value:
    filled = [group for group in groups if group]
    kept = len(list(takewhile(lambda group: len(group) == 1, filled)))
    sizes = [x.size(group) for group in filled[kept:]]
    if sizes.count(-1) > 1:  # Reshape can work out only one size, so merge at the end
        *outer, summed, column = groups
        turned = _grouped(f, x, [*outer, column, summed])
        return f("Transpose", turned, perm=[*range(len(outer)), len(outer) + 1, len(outer)])
    value = _transposed(f, x.value, x.labels, "".join(groups))
    if sizes:
        value = f("Reshape", value, f.ints([0] * kept + sizes))
    absent = [axis for axis, group in enumerate(groups) if not group]
    return f.over("Unsqueeze", value, absent) if absent else value


def _weight(f: Formula, x: Factor, groups: Groups, weights: Weights) -> ir.Value:
    array, wanted = constant(x.value), "".join(groups)
    assert array is not None
    order = tuple(sorted(range(array.ndim), key=lambda axis: wanted.find(x.labels[axis])))
    shape = tuple(map(x.size, groups))
    if wanted == x.labels and shape == array.shape:
        return x.value
    key = x.value, order, shape
    if key not in weights:
        builder = f.builder if x.value.graph is None else f.builder.within(x.value.graph)
        moved = array.transpose(order).reshape(shape)
        weights[key] = builder.constant(f"{name_of(f.node)}_weight", moved)
    return weights[key]


def _bias(f: Formula, weight: Factor, columns: str, result: str) -> ir.Value | None:
    """Return the constant of the Add behind the node as one value a column, if it is that."""
    add = sole_consumer(f.node.outputs[0])
    if add is None or not is_op(add, "Add"):
        return None
    array = next((a for a in map(constant, add.inputs) if a is not None), None)
    if array is None:
        return None
    shape = tuple(weight.size(a) if a in columns else 1 for a in result)
    try:
        values = np.broadcast_to(array, shape)
    except ValueError:
        return None
    return f.builder.constant(f"{name_of(f.node)}_bias", values.reshape(-1))
