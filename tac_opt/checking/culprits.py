"""The ops to blame for a file that fails on a target."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tac_opt.checking.bisection import Bisection
from tac_opt.checking.checker import Checker, Finding, Subject
from tac_opt.checking.pieces import Piece, Pieces
from tac_opt.graph.op_signature import form_key
from tac_opt.model import SUBGRAPH_OPTIONS, Op


@dataclass(frozen=True)
class Culprit:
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
        self._checker, self._subject, self._pieces, self._runs = checker, subject, pieces, runs
        self.findings: dict[tuple[Op, ...], Finding] = {}

    def __call__(self, ops: Sequence[Op]) -> bool:
        found = self._checker.check_piece(self._subject, self._pieces, ops, not self._runs)
        self.findings[tuple(ops)] = found
        return found.fault is not None and found.runs == self._runs

    def passes(self, ops: Sequence[Op]) -> bool:
        """In every way."""
        return self._checker.check_piece(self._subject, self._pieces, ops).fault is None

    def piece(self, ops: Sequence[Op]) -> Piece | None:
        return self._checker.cut(self._subject, self._pieces, ops)


def find_culprits(
    checker: Checker, subject: Subject, finding: Finding, suspects: Collection[Op], most: int
) -> list[Culprit]:
    """Up to `most` kinds in each subgraph. Empty if the `suspects` do not fail on their own."""
    found = []
    for pieces in checker.pieces(subject, suspects, for_any_piece=True):
        for one_call in pieces.by_call():
            test = PieceTest(checker, subject, one_call, finding.runs)
            search = Bisection(test)
            kinds = search.culprits(pieces.ops, form_of, most)
            kinds = search.needed(pieces.ops, kinds) if finding.runs and checker.float16 else kinds
            found += [Culprit(own, test.findings[tuple(own)], test) for k in kinds for own in k]
            if kinds or not finding.runs:
                break
    return found


def form_of(op: Op) -> str:
    """Its `form_key`, but by a composite's name, and without the numbers of subgraphs."""
    options = {name: value for name, value in op.options.items() if name not in SUBGRAPH_OPTIONS}
    return op.kind + form_key(replace(op, options=options)).removeprefix(op.profile_name)
