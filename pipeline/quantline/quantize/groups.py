"""The tensors that must share one scale, and how many bits each such group gets."""

from collections.abc import Sequence

import onnx_ir as ir

from quantline.graph.editing import constant, name_of
from quantline.quantize.placement import Placement
from quantline.quantize.plan import Choices, Widths

Group = list[ir.Value]


def scale_groups(placement: Placement) -> list[Group]:
    by_root: dict[ir.Value, Group] = {}
    for value in placement.tensors:
        by_root.setdefault(placement.root(value), []).append(value)
    for tie in placement.ties:
        first, *others = (by_root[placement.root(value)] for value in tie)
        for group in {id(group): group for group in others if group is not first}.values():
            first += group
            by_root.update(dict.fromkeys(map(placement.root, group), first))
    return list({id(group): group for group in by_root.values()}.values())


def group_bits(
    groups: Sequence[Group], placement: Placement, choices: Choices, default: int
) -> list[int]:
    """Return each group's bits: the widest that is asked for.

    A reader that asks for nothing takes the default, unless the producer asks. A result that only
    float nodes read is as wide as what it is made from.
    """
    bits = [
        8 if placement.narrow.intersection(group) else _asked(group, placement, choices, default)
        for group in groups
    ]
    position = {value: index for index, group in enumerate(groups) for value in group}

    def widest_input(node: ir.Node | None) -> int:
        planned = placement.nodes.get(name_of(node))
        if node is None or planned is None:
            return default
        read = (node.inputs[index] for index in planned.inputs)
        return max((bits[position[v]] or default for v in read if v in position), default=default)

    def follows(value: ir.Value) -> int:
        if constant(value) is not None:  # an operand matches the other operands
            return max(map(widest_input, value.consumers()))
        return widest_input(_origin(value, placement))

    return [asked or max(map(follows, group)) for asked, group in zip(bits, groups, strict=True)]


def _asked(group: Group, placement: Placement, choices: Choices, default: int) -> int | None:
    made: list[int | None] = []
    inside: list[int | None] = []  # of fused activations and data movement, which only pass it on
    outside: list[int | None] = []
    for value in group:
        made += [16 if value.name in choices.widened else None, choices.rounded.get(name_of(value))]
        made += [_widths(n, choices).output for n in (value.producer(), _origin(value, placement))]
        for reader, index in value.uses():
            planned = placement.nodes.get(name_of(reader))
            if planned and index in planned.inputs:
                asked_of = inside if reader.outputs[0] in group else outside
                asked_of.append(_widths(reader, choices).inputs.get(index))
    asked = list(filter(None, made + outside))
    if not any(outside):
        asked += filter(None, inside)
    if None in outside and not any(made) and constant(group[0]) is None:
        asked.append(default)
    return max(asked, default=None)


def _widths(node: ir.Node | None, choices: Choices) -> Widths:
    return choices.widths.get(name_of(node)) or Widths()


def _origin(value: ir.Value, placement: Placement) -> ir.Node | None:
    """Return the node that computes the value, looking past a fused bias and activation."""
    node = value.producer()
    while node is not None and (host := placement.nodes[name_of(node)].fused_into):
        node = next(v.producer() for v in node.inputs if v and name_of(v.producer()) == host)
    return node
