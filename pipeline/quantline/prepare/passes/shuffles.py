"""Removes ShuffleNet's channel shuffles, whose 5-D transposes undo a runtime's fast layout.

Concat, Split and a shuffle only route channels, and a convolution can take its channels in any
order. So each convolution reads the pieces that it needs from where they were made, with its
weights reordered to match.
"""

from collections import defaultdict
from itertools import groupby, pairwise

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import (
    Builder,
    attribute,
    constant,
    is_op,
    name_of,
    operand,
    sole_consumer,
)
from quantline.graph.standardize import opset_of
from quantline.prepare.passes.channels import rearrange_input, takes_any_channels

_Channel = tuple[ir.Value, int]  # a tensor that no routing made, and an index into its channels
_Run = tuple[ir.Value, int, int]  # consecutive ones: the start, and the stop


def remove_shuffles(model: ir.Model) -> bool:
    """Tell whether it changed the model, which it does only if every shuffle can go."""
    if opset_of(model) < 13:  # Split takes its sizes in another way
        return False
    routes, routing = _trace(model.graph)
    read = {v: [n for n in v.consumers() if n not in routing] for v in routes}
    sizes = {node: value for value, nodes in read.items() for node in nodes if _asks_size(node)}
    read = {value: [n for n in nodes if n not in sizes] for value, nodes in read.items()}
    if not routes or any(
        v.is_graph_output() or not all(takes_any_channels(v, n) for n in read[v]) for v in routes
    ):
        return False
    sources = {
        source: position
        for position, source in enumerate(v for n in model.graph for v in (*n.inputs, *n.outputs))
    }
    orders = {
        value: sorted(range(len(route)), key=lambda n: (sources[route[n][0]], route[n][1]))
        for value, route in routes.items()
        if read[value]
    }
    runs = {value: _runs([routes[value][n] for n in order]) for value, order in orders.items()}
    builder = Builder(model)
    pieces = _split_sources([run for found in runs.values() for run in found], builder)
    for value, order in orders.items():
        parts = [
            piece
            for source, start, stop in runs[value]
            for first, piece in pieces[source].items()
            if start <= first < stop
        ]
        joined = parts[0]
        if len(parts) > 1:
            joined = builder.op("Concat", parts, f"{value.name}_unshuffled", axis=1)
            joined.type, joined.shape = value.type, value.shape
        for node in read[value]:
            node.replace_input_with(0, joined)
            rearrange_input(node, np.array(order), builder)
    for node, value in sizes.items():
        node.replace_input_with(0, routes[value][0][0])
    model.graph.sort()
    return True


def _trace(graph: ir.Graph) -> tuple[dict[ir.Value, list[_Channel]], set[ir.Node]]:
    """Return where each tensor behind a shuffle has its channels from, and the routing nodes."""
    routes: dict[ir.Value, list[_Channel]] = {}
    routing: set[ir.Node] = set()

    def channels_of(value: ir.Value | None) -> list[_Channel]:
        if value is None or value in routes:
            return routes[value] if value else []
        if (node := value.producer()) and is_op(node, "Concat") and _is_along_channels(node):
            parts = list(map(channels_of, node.inputs))
            return [channel for part in parts for channel in part] * all(parts)
        return [(value, index) for index in range(_channel_count(value))]

    for node in graph:
        source = operand(node, 0)
        if (shuffle := _shuffle(node)) and (found := channels_of(source)):
            groups, nodes = shuffle
            order = np.arange(len(found)).reshape(groups, -1).T.ravel()
            routes[nodes[-1].outputs[0]] = [found[index] for index in order]
            routing.update(nodes)
        elif any(value in routes for value in node.inputs):
            if is_op(node, "Concat") and _is_along_channels(node):
                made = [channels_of(node.outputs[0])]
            else:
                made = [routes[source][part] for part in _parts(node) if source in routes]
            if made and all(made):
                routes.update(zip(node.outputs, made, strict=True))
                routing.add(node)
    return routes, routing


def _channel_count(value: ir.Value) -> int:
    """Return it for a batch of images, and else 0."""
    count = value.shape[1] if value.shape is not None and value.shape.rank() == 4 else 0
    return count if isinstance(count, int) else 0


def _is_along_channels(node: ir.Node) -> bool:
    return attribute(node, "axis", 0) in (1, -3) and bool(_channel_count(node.outputs[0]))


def _shuffle(node: ir.Node) -> tuple[int, list[ir.Node]] | None:
    """Match Reshape, Transpose, Reshape. Return the number of groups, and these nodes."""
    source = operand(node, 0)
    swap = sole_consumer(node.outputs[0]) if is_op(node, "Reshape") else None
    back = sole_consumer(swap.outputs[0]) if swap and is_op(swap, "Transpose") else None
    if source is None or swap is None or back is None or not is_op(back, "Reshape"):
        return None
    grouped, count = node.outputs[0].shape, _channel_count(source)
    if list(attribute(swap, "perm", ())) != [0, 2, 1, 3, 4] or grouped is None or not count:
        return None
    groups, each = grouped[1], grouped[2]
    if not (isinstance(groups, int) and isinstance(each, int) and groups * each == count):
        return None
    return (groups, [node, swap, back]) if _channel_count(back.outputs[0]) == count else None


def _parts(node: ir.Node) -> list[slice]:
    """Return the channels in each result of a Split or Slice; nothing if it cuts another axis."""
    if is_op(node, "Split") and attribute(node, "axis", 0) in (1, -3):
        ends = np.cumsum([0, *map(_channel_count, node.outputs)]).tolist()
        return [slice(*pair) for pair in pairwise(ends)]
    starts, ends, axes, steps = (constant(operand(node, index)) for index in range(1, 5))
    if not is_op(node, "Slice") or starts is None or ends is None or axes is None:
        return []
    is_plain = operand(node, 4) is None or (steps is not None and (steps == 1).all())
    return [slice(starts.item(), ends.item())] if is_plain and axes.tolist() in ([1], [-3]) else []


def _asks_size(node: ir.Node) -> bool:
    """Tell whether it reads other sizes than the channels', which every piece has too."""
    if not is_op(node, "Shape") or node.attributes or node.outputs[0].is_graph_output():
        return False
    readers = node.outputs[0].consumers()
    indices = [constant(operand(n, 1)) if is_op(n, "Gather") else None for n in readers]
    return all(index is not None and (index % 4 != 1).all() for index in indices)


def _runs(channels: list[_Channel]) -> list[_Run]:
    runs = []
    for _, group in groupby(enumerate(channels), lambda item: (item[1][0], item[1][1] - item[0])):
        members = [channel for _, channel in group]
        runs.append((*members[0], members[-1][1] + 1))
    return runs


def _split_sources(runs: list[_Run], builder: Builder) -> dict[ir.Value, dict[int, ir.Value]]:
    """Cut each source wherever a run starts or stops. Return its pieces by their first channel."""
    cuts: dict[ir.Value, set[int]] = defaultdict(set)
    for source, start, stop in runs:
        cuts[source] |= {0, start, stop, _channel_count(source)}
    pieces = {}
    for source, found in cuts.items():
        ends, name, outputs = sorted(found), name_of(source), [source]
        if len(ends) > 2:
            sizes = builder.constant(f"{name}_piece_sizes", np.diff(ends).astype(np.int64))
            names = (f"{name}_from_{start}" for start in ends[:-1])
            outputs = list(builder.node("Split", [source, sizes], *names, axis=1).outputs)
        pieces[source] = dict(zip(ends, outputs, strict=False))
    return pieces
