"""From many ops that fail together, to the fewest that fail alone. It knows only a test."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
_FIRST_REACH = 4
_MOST_REMOVALS = 80  # tests for one culprit; errors that merely add up have no small one
_MOST_SWEEPS = 3


class Bisection(Generic[Item]):
    """`fails` gets items in their order, and is asked about each list once."""

    def __init__(self, fails: Callable[[Sequence[Item]], bool]) -> None:
        self._test = fails
        self._known: dict[tuple[Item, ...], bool] = {(): False}

    def fails(self, items: Sequence[Item]) -> bool:
        if (key := tuple(items)) not in self._known:
            self._known[key] = self._test(items)
        return self._known[key]

    def culprits(self, items: Sequence[Item]) -> list[list[Item]]:
        """Disjoint lists that each fail, and of which no item can be left out."""
        found: list[list[Item]] = []
        for _ in range(_MOST_SWEEPS):
            if not self.fails(rest := _without(items, found)):
                break
            found += self._within(rest)
        return sorted(found, key=lambda own: items.index(own[0]))

    def needed(
        self, items: Sequence[Item], kinds: Sequence[Sequence[list[Item]]]
    ) -> list[list[Item]]:
        """Leaves out each kind of culprit that does no harm among the others, the last first.

        On its own, an op may round badly in a result that the whole hardly depends on.
        """
        kept = list(kinds)
        for kind in reversed(kinds):
            others = [own for own in kept if own is not kind]
            if others and not self.fails(_without(items, [c for own in others for c in own])):
                kept = others
        return [culprit for kind in kept for culprit in kind]

    def _within(self, items: Sequence[Item]) -> list[list[Item]]:
        if len(items) == 1:
            return [list(items)]
        middle = len(items) // 2
        halves = (half for half in (items[:middle], items[middle:]) if self.fails(half))
        if found := [culprit for half in halves for culprit in self._within(half)]:
            return found
        # It spans the middle, and most faults are among neighbours.
        reach = _FIRST_REACH
        while not self.fails(window := items[max(0, middle - reach) : middle + reach]):
            reach *= 4
        return [self._shrunk(list(window))]

    def _shrunk(self, items: list[Item]) -> list[Item]:
        budget, size = iter(range(_MOST_REMOVALS)), len(items) // 2
        with suppress(StopIteration):
            while size:
                start, before = 0, len(items)
                while start < len(items):
                    next(budget)
                    if self.fails(rest := items[:start] + items[start + size :]):
                        items = rest
                    else:
                        start += size
                size = size // 2 or int(len(items) < before)
        return items


def _without(items: Sequence[Item], culprits: Sequence[Sequence[Item]]) -> list[Item]:
    blamed = {item for culprit in culprits for item in culprit}
    return [item for item in items if item not in blamed]
