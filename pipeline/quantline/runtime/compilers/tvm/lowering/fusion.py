"""Groups operators into kernels, so that few tensors are written to memory."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from quantline.runtime.compilers.tvm.lowering.operators import (
    Concat,
    Elementwise,
    Product,
    Rows,
    Sliding,
    View,
    inputs_of,
    is_formula,
    maker,
    operator_of,
    shape_of,
    size_of,
)

_MOST_NODES = 48  # in the chain behind a layer, which bounds the depth of recursion


@dataclass(eq=False)
class Kernel:
    """Nodes that are computed together. Only `output` is written to memory."""

    output: ir.Value
    layer: ir.Node | None  # its one Product, Sliding or Rows
    nodes: set[ir.Node] = field(default_factory=set)

    def computes(self, value: ir.Value) -> bool:
        return value.producer() in self.nodes

    def reads(self) -> set[ir.Value]:
        return {x for node in self.nodes for x in inputs_of(node) if not self.computes(x)}

    def pieces(self, value: ir.Value) -> list[list[tuple[int, int]]]:
        """Return each axis as ranges, cut where a fused Concat goes on to its next input."""
        cuts = zip(_cuts(self, value, {}), shape_of(value), strict=True)
        return [[*itertools.pairwise(sorted({0, *places, size}))] for places, size in cuts]


def fuse(graph: ir.Graph, fuses_layer_inputs: bool) -> list[Kernel]:
    """With `fuses_layer_inputs`, a Product's kernel also computes what it multiplies."""
    position = {node: index for index, node in enumerate(graph)}
    kernels: dict[ir.Value, Kernel] = {}
    taken: set[ir.Node] = set()
    layers = [node for node in graph if isinstance(operator_of(node), Product | Sliding | Rows)]
    others = [n for n in graph if isinstance(operator_of(n), Elementwise | View | Concat)]
    for node in (*layers, *others):
        if node not in taken:
            chain = [node] if _is_cheap(node) else _chain(node, taken, position)
            taken.update(chain)
            layer = None if isinstance(operator_of(node), Elementwise | View | Concat) else node
            kernels[chain[-1].outputs[0]] = Kernel(chain[-1].outputs[0], layer, set(chain))
    owners = {node: {kernel} for kernel in kernels.values() for node in kernel.nodes}
    kept = []
    # From the end, so that a kernel's readers are final when it is offered to them.
    for kernel in sorted(kernels.values(), key=lambda k: -position[_last_node(k)]):
        readers = [owners.get(node, set()) for node in kernel.output.consumers()]
        hosts = set().union(*readers)
        is_cheap, is_needed = all(map(_is_cheap, kernel.nodes)), not all(readers)
        may_move = not kernel.layer and (is_cheap or (len(hosts) == 1 and not is_needed))
        takers = {h for h in hosts if may_move and _may_take(h, kernel, fuses_layer_inputs)}
        for host in takers:
            host.nodes |= kernel.nodes
        is_needed |= takers != hosts
        owners |= dict.fromkeys(kernel.nodes, takers | ({kernel} if is_needed else set()))
        kept += [kernel] * is_needed
    return kept[::-1]


def _last_node(kernel: Kernel) -> ir.Node:
    node = kernel.output.producer()
    assert node is not None
    return node


def _is_cheap(node: ir.Node) -> bool:
    """Tell whether every reader had better compute it again than read a copy, or a wider one."""
    return isinstance(operator_of(node), View) or is_formula(node, "Dequantize")


def _chain(first: ir.Node, taken: set[ir.Node], position: dict[ir.Node, int]) -> list[ir.Node]:
    """Follow formulas from a node, up to the last one whose result alone is read elsewhere."""
    chain, length, shape = [first], 1, shape_of(first.outputs[0])
    pending = set(first.outputs[0].consumers())
    while pending and pending <= position.keys() and len(chain) < _MOST_NODES:
        node = min(pending, key=position.__getitem__)
        if node in taken or not isinstance(operator_of(node), Elementwise):
            break
        if shape_of(node.outputs[0]) != shape:
            break
        chain.append(node)
        pending.remove(node)
        if not pending and not _is_cheap(node):
            length = len(chain)
        pending.update(node.outputs[0].consumers())
    return chain[:length]


def _may_take(host: Kernel, guest: Kernel, fuses_layer_inputs: bool) -> bool:
    is_cheap, value = all(map(_is_cheap, guest.nodes)), guest.output
    operator = operator_of(host.layer)
    operands = inputs_of(host.layer)
    is_operand = any(value in _behind(host, operand) for operand in operands)
    if is_operand and not fuses_layer_inputs and (isinstance(operator, Product) or not is_cheap):
        return False
    if is_cheap:
        return True
    if len(host.nodes | guest.nodes) > 2 * _MOST_NODES or not _is_read_in_order(host, value):
        return False
    if not any(isinstance(operator_of(node), Concat) for node in guest.nodes):
        return True
    # Only a copy can be cut into pieces: a whole kernel, or the one that a Product makes first.
    only_operand = value in operands[:1] and value.consumers() == (host.layer,)
    return host.layer is None or (
        isinstance(operator, Product) and only_operand and len(operands) == 1
    )


def _behind(kernel: Kernel, value: ir.Value) -> Iterator[ir.Value]:
    """Yield the value, and those that the kernel computes it from."""
    pending, seen = [value], {value}
    while pending:
        yield (value := pending.pop())
        fresh = {*inputs_of(value.producer())} - seen if kernel.computes(value) else set()
        pending += fresh
        seen |= fresh


def _is_read_in_order(host: Kernel, value: ir.Value) -> bool:
    """Tell whether the host reads each element once, through no view and no broadcast."""
    for node in host.nodes:
        operator = operator_of(node)
        if any(value in _behind(host, x) for x in inputs_of(node)):
            if isinstance(operator, View):
                return False
            if isinstance(operator, Elementwise) and any(
                size_of(x) < size_of(node.outputs[0]) and value in _behind(host, x)
                for x in inputs_of(node)
            ):
                return False
    return True


def _cuts(kernel: Kernel, value: ir.Value, known: dict[ir.Value, list[set[int]]]) -> list[set[int]]:
    """No Concat is fused behind a view or a broadcast, so their axes need no mapping."""
    if value not in known:
        cuts: list[set[int]] = [set() for _ in shape_of(value)]
        concat, start = maker(value, Concat), 0
        for source in inputs_of(value.producer()) if kernel.computes(value) else ():
            inner = _cuts(kernel, source, known)
            for axis in range(-min(len(inner), len(cuts)), 0):
                cuts[axis] |= {
                    place + start * (concat is not None and concat.axis == axis + len(cuts))
                    for place in inner[axis]
                }
            if concat:
                cuts[concat.axis] |= {start} - {0}
                start += shape_of(source)[concat.axis]
        known[value] = cuts
    return known[value]
