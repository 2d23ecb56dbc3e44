"""The fewest ops of a failed file that fail on their own."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from tac_opt.checking.pieces import Pieces
from tac_opt.checking.target_check import Checker, Finding, Subject
from tac_opt.graph.op_signature import form_key
from tac_opt.model import SUBGRAPH_OPTIONS, Op

Item = TypeVar("Item", bound=Hashable)
Kinds = list[list[list[Item]]]  # by kind, its culprits, each of which is some items
_FIRST_REACH = 4
_MOST_REMOVALS = 80  # tests for one culprit; errors that merely add up have no small one


class Bisection(Generic[Item]):
    """Knows only a test. `fails` gets items in their order, and is asked about each list once."""

    def __init__(self, fails: Callable[[Sequence[Item]], bool]) -> None:
        self._test = fails
        self._known: dict[tuple[Item, ...], bool] = {(): False}

    def fails(self, items: Sequence[Item]) -> bool:
        if (key := tuple(items)) not in self._known:
            self._known[key] = self._test(items)
        return self._known[key]

    def culprits(
        self, items: Sequence[Item], form: Callable[[Item], Hashable], most: int
    ) -> Kinds[Item]:
        """Up to `most` kinds of culprit, each with all its places, until the rest does not fail.

        A culprit fails, and does not if any item is left out. A network repeats its layers, so
        wherever the same forms lie at the same distances, a small test saves a search.
        """
        kinds: Kinds[Item] = []
        forms, places = list(map(form, items)), {item: n for n, item in enumerate(items)}
        while len(kinds) < most and self.fails(rest := _without(items, kinds)):
            kinds.append([first := self._within(rest)])
            spots, free = [places[item] for item in first], set(rest).difference(first)
            for shift in range(-spots[0], len(items) - spots[-1]):
                alike = [items[spot + shift] for spot in spots]
                is_alike = all(forms[spot + shift] == forms[spot] for spot in spots)
                if is_alike and free.issuperset(alike) and self.fails(alike):
                    kinds[-1].append(alike)
                    free.difference_update(alike)
        return kinds

    def needed(self, items: Sequence[Item], kinds: Kinds[Item]) -> Kinds[Item]:
        """Leaves out each kind of culprit that does no harm among the other items.

        On its own, an op may round badly in a result that the whole hardly depends on.
        """
        for kind in reversed(kinds):
            others = [other for other in kinds if other is not kind]
            kinds = kinds if self.fails(_without(items, others)) else others
        return kinds

    def _within(self, items: Sequence[Item]) -> list[Item]:
        while (middle := len(items) // 2) and (
            half := next(filter(self.fails, (items[:middle], items[middle:])), None)
        ):
            items = half
        # What is left spans the middle, and most faults are among neighbours.
        reach = _FIRST_REACH
        while not self.fails(window := items[max(0, middle - reach) : middle + reach]):
            reach *= 4
        return self._shrunk(list(window))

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


def _without(items: Sequence[Item], kinds: Kinds[Item]) -> list[Item]:
    blamed = {item for kind in kinds for culprit in kind for item in culprit}
    return [item for item in items if item not in blamed]


class Culprit(NamedTuple):
    """Ops that fail on their own, and do not if one is left out."""

    ops: list[Op]
    finding: Finding
    test: "PieceTest"

    @property
    def forms(self) -> tuple[str, ...]:
        """Equal for the same fault in each layer of a network."""
        return tuple(map(form_of, self.ops))


class PieceTest:
    """Whether some ops fail in the way that the whole did: by stopping, or in their numbers."""

    def __init__(self, checker: Checker, subject: Subject, pieces: Pieces, runs: bool) -> None:
        self._checker, self._subject, self.pieces, self._runs = checker, subject, pieces, runs
        self.findings: dict[tuple[Op, ...], Finding] = {}

    def __call__(self, ops: Sequence[Op]) -> bool:
        found = self._checker.check_piece(self._subject, self.pieces, ops, not self._runs)
        self.findings[tuple(ops)] = found
        return found.fault is not None and found.runs == self._runs

    def passes(self, ops: Sequence[Op]) -> bool:
        """In every way."""
        return self._checker.check_piece(self._subject, self.pieces, ops).fault is None


def find_culprits(
    checker: Checker, subject: Subject, finding: Finding, suspects: Collection[Op], most: int
) -> list[Culprit]:
    """Up to `most` kinds in each subgraph. Empty if the `suspects` do not fail on their own."""
    found, subject = [], replace(subject, keeps_infinities=finding.loses_infinity)
    for pieces in checker.pieces(subject, suspects, for_any_piece=True):
        for one_call in pieces.by_call():
            test = PieceTest(checker, subject, one_call, finding.runs)
            search = Bisection(test)
            kinds = search.culprits(pieces.ops, form_of, most)
            kinds = search.needed(pieces.ops, kinds) if finding.runs and checker.float16 else kinds
            found += [Culprit(ops, test.findings[tuple(ops)], test) for k in kinds for ops in k]
            if kinds or not finding.runs:
                break
    return found


def form_of(op: Op) -> str:
    """Its `form_key`, but by a composite's name, and without the numbers of subgraphs."""
    options = {name: value for name, value in op.options.items() if name not in SUBGRAPH_OPTIONS}
    return op.kind + form_key(replace(op, options=options)).removeprefix(op.profile_name)
