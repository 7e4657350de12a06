"""Labels nodes integer or float at the least total cost, exactly, by a minimum cut."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

_RESOLUTION = 2**27  # scipy takes int32 capacities
_SOURCE, _SINK = 0, 1  # integer nodes stay on the source's side


@dataclass(frozen=True)
class Term:
    nodes: tuple[str, ...]
    if_any_integer: float = 0
    if_any_float: float = 0
    offset: float = 0

    @classmethod
    def unless_alike(cls, users: Sequence[str | None], cost: float) -> "Term":
        """Make a term that costs if the labels differ. None is a node that is always float."""
        nodes = tuple(dict.fromkeys(filter(None, users)))
        return cls(nodes, cost) if None in users else cls(nodes, cost, cost, -cost)

    def times(self, price: float) -> "Term":
        return replace(self, if_any_integer=self.if_any_integer * price)

    def cost(self, floats: Collection[str]) -> float:
        labels = {node in floats for node in self.nodes}
        any_integer, any_float = False in labels, True in labels
        return self.offset + self.if_any_integer * any_integer + self.if_any_float * any_float


def cheapest_labels(
    nodes: Sequence[str], terms: Sequence[Term], pinned: Collection[str] = ()
) -> frozenset[str]:
    """Return the nodes to leave in float. Ties go to integers, and so do the pinned nodes."""
    from scipy.sparse import csgraph, csr_array

    # A term with a pinned node is paid in any case. Then floating all others is a cut that holds
    # only float costs, so no minimum cut holds a dearer edge.
    terms = [
        term if all(node not in pinned for node in term.nodes) else replace(term, if_any_integer=0)
        for term in terms
    ]
    ceiling = 2 * sum(term.if_any_float for term in terms) or 1
    index = {name: position for position, name in enumerate(nodes, 2)}
    size = len(nodes) + 2
    edges = [(_SOURCE, index[name], ceiling) for name in pinned]
    for term in terms:
        any_integer, any_float, size = size, size + 1, size + 2
        edges.append((any_integer, _SINK, term.if_any_integer))
        edges.append((_SOURCE, any_float, term.if_any_float))
        for name in term.nodes:
            edges += [(index[name], any_integer, ceiling), (any_float, index[name], ceiling)]
    if not edges:
        return frozenset()
    tails, heads, costs = zip(*edges, strict=True)
    capacities = np.rint(np.minimum(np.array(costs) / ceiling, 1) * _RESOLUTION).astype(np.int32)
    network = csr_array((capacities, np.array([tails, heads], np.int32)), shape=(size, size))
    residual = network - csgraph.maximum_flow(network, _SOURCE, _SINK).flow
    residual.eliminate_zeros()
    reach_sink = set(csgraph.breadth_first_order(residual.T, _SINK, return_predecessors=False))
    return frozenset(name for name, position in index.items() if position in reach_sink)
