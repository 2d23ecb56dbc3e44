"""The search for culprits, against faults that are known."""

from hypothesis import given
from hypothesis import strategies as st

from tac_opt.checking.culprits import Bisection


@st.composite
def faults(draw):
    """Some items, and disjoint groups of them that each fail when they are together."""
    count = draw(st.integers(1, 200))
    members = draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=6, unique=True))
    size = draw(st.integers(1, 3))
    return list(range(count)), [sorted(members[n : n + size]) for n in range(0, len(members), size)]


@given(faults())
def test_each_fault_is_found_with_no_item_to_spare(case):
    items, groups = case
    search = Bisection(lambda some: any(set(group) <= set(some) for group in groups))
    kinds = search.culprits(items, lambda item: item, most=6)
    assert sorted(culprit for kind in kinds for culprit in kind) == sorted(groups)


def test_a_fault_in_every_layer_takes_one_search():
    sizes = []

    def fails(some):
        sizes.append(len(some))
        return any(item % 50 == 7 and item + 2 in some and item != 107 for item in some)

    (kind,) = Bisection(fails).culprits(list(range(1000)), lambda item: item % 50, most=8)
    assert kind == [[item, item + 2] for item in range(7, 1000, 50) if item != 107]
    assert sum(sizes) < 4 * 1000


def test_a_culprit_that_does_no_harm_among_the_others_is_let_off():
    search = Bisection(lambda some: 9 in some or (2 in some and 12 not in some))
    kinds = search.culprits(items := list(range(16)), lambda item: item, most=8)
    assert (kinds, search.needed(items, kinds)) == ([[[2]], [[9]]], [[[9]]])
