"""The minimum cut, against trying every labelling."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from quantline.search.min_cut import Term, cheapest_labels

NODES = list("abcdef")
GROUPS = st.lists(st.sampled_from([*NODES, None]), min_size=1, max_size=3)
COST = st.integers(0, 40)
TERMS = st.one_of(
    st.builds(Term.unless_alike, GROUPS, COST),
    st.builds(Term, GROUPS.map(lambda group: tuple({*group} - {None})), COST, COST),
)


@given(st.lists(TERMS, max_size=12), st.sets(st.sampled_from(NODES), max_size=2))
def test_the_cut_is_the_cheapest_of_all_labellings(terms, pinned):
    def total(floats):
        return sum(term.cost(floats) for term in terms)

    free = [node for node in NODES if node not in pinned]
    subsets = (s for size in range(7) for s in itertools.combinations(free, size))
    floats = cheapest_labels(NODES, terms, pinned)
    assert not floats & pinned
    assert total(floats) == min(map(total, subsets))
