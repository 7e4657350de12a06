"""Twin layers share a weight from different branches, as in the two halves of a merged decoder.

They are fitted to the same data and rounded alike, so that the file holds their weight once.
"""

from collections.abc import Mapping, Sequence

from quantline.calibrate.statistics import Statistics, merge
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer
from quantline.quantize.plan import Choices

Twins = Sequence[Sequence[Layer]]


def find_twins(layers: Mapping[str, Layer]) -> Twins:
    groups: dict[object, list[Layer]] = {}
    for layer in layers.values():
        groups.setdefault(layer.twin_key, []).append(layer)
    return [group for group in groups.values() if len(group) > 1]


def with_joint_statistics(statistics: Statistics, twins: Twins) -> Statistics:
    joint = dict(statistics)
    for group in twins:
        names = [name for name in _inputs(group) if name in statistics]
        joint |= dict.fromkeys(names, merge([statistics[n] for n in names])) if names else {}
    return joint


def treated_alike(choices: Choices, twins: Twins) -> Choices:
    """A weight is equalized, or has 4 bits, only if that is chosen for all its layers."""
    equalized, bits = dict(choices.equalized), dict(choices.weight_bits)
    for group in twins:
        for table, keys in ((equalized, _inputs(group)), (bits, [one.name for one in group])):
            if not all(key in table for key in keys):
                for key in keys:
                    table.pop(key, None)
    return choices.but(equalized=equalized, weight_bits=bits) if twins else choices


def _inputs(group: Sequence[Layer]) -> list[str]:
    return [name_of(layer.input) for layer in group]
