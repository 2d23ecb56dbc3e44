"""The model of LiteRT's partitioner, against the runtime's own way of doing it: pass by pass."""

from random import Random

import pytest

from tac_opt.backends.partitioner import Delegate, delegate_in_turn


def by_passes(needs, delegates):
    """A node is a set of ops here, and each delegate leaves a new execution plan."""
    plan, shares = [frozenset([op]) for op in needs], []
    taken = set()
    for claimed, most in delegates:
        done, subsets = set(), []
        while len(done) < len(needs):
            kind, subset, size = None, [], -1
            while len(subset) > size:
                size = len(subset)
                for node in plan:
                    is_claimed = node <= claimed - taken
                    is_ready = {other for op in node for other in needs[op]} <= done | node
                    if not node <= done and is_ready and kind in (None, is_claimed):
                        kind = is_claimed
                        done |= node
                        subset.append(node)
            subsets.append((kind, subset))
        kept = sorted((s for kind, s in subsets if kind), key=len, reverse=True)[:most]
        plan = [n for _, s in subsets for n in ([frozenset().union(*s)] if s in kept else s)]
        shares.append({op for subset in kept for node in subset for op in node})
        taken |= shares[-1]
    return shares


@pytest.mark.parametrize("seed", range(5))
def test_delegates_get_what_the_runtimes_passes_give_them(seed):
    random = Random(seed)
    for _ in range(150):
        ops = range(random.randint(1, 18))
        needs = {op: random.sample(range(op), min(op, random.randint(0, 2))) for op in ops}
        delegates = [
            Delegate({op for op in ops if random.random() < 0.55}, random.choice([0, 1, 1, 2, 9]))
            for _ in range(3)
        ]
        assert [*map(set, delegate_in_turn(needs, delegates))] == by_passes(needs, delegates)
