"""Ties a delegate's kernels, one after another, to the ops that have not run yet."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

from tac_opt.measure.importer.kernels import LOOKUP, WEIGHTED, Engine, is_tabulated, recipe_of
from tac_opt.measure.importer.nodes import Node
from tac_opt.measure.importer.profile_rows import Row

_MAX_SKIPPED = 2  # ops that a delegate may drop unexpectedly before a kernel without weights
_EFFORT = 300  # looks at an op, for each op; a profile that fits needs a few
_position = attrgetter("position")


class _Role(IntEnum):
    BEFORE = 0
    STEP = 1
    SPARE = 2


class _Match(NamedTuple):
    """Matches compare by their first four fields, and the least is the likeliest."""

    is_rare: bool
    position: int
    role: _Role
    is_unusual: bool
    node: Node
    skipped: list[Node]


class KernelMatcher:
    """A kernel belongs to the next op that it can be made of, and whose inputs are ready."""

    def __init__(self, nodes: list[Node], builtin: set[Node], engines: set[Engine]) -> None:
        self.pending = {node for node in nodes if not node.op.is_weight_op}
        self.delegated = [node for node in nodes if node in self.pending and node not in builtin]
        self.recipes = {e: {node: recipe_of(node, e) for node in self.delegated} for e in engines}
        self.calls: dict[Row, list[list[Node]]] = {}  # the ops of each call of a row
        self.engines: dict[Node, Engine] = {}
        self.folded: set[Node] = set()
        self.made: dict[Node, list[str]] = {}  # the kernels that each op has had
        self._builtin = builtin
        self._makers: dict[tuple[Engine, str], list[Node]] = {}
        for engine, recipes in self.recipes.items():
            for node, recipe in recipes.items():
                for kind in recipe.kinds:
                    self._makers.setdefault((engine, kind), []).append(node)
        self._steps_done: dict[Node, int] = {}
        self._effort = _EFFORT * (len(nodes) + 1000)
        self._last: list[Node] = []  # the ops of the kernel before, in this partition
        self._finished: list[Node] = []  # in this partition
        self._cursor = 0

    def start_partition(self) -> None:
        self._last, self._cursor, self._finished = [], 0, []

    def end_partition(self, engine: Engine) -> None:
        """A partition holds every op that is ready, so those still without a kernel were folded."""
        recipes, is_alone = self.recipes[engine], len(self.recipes) == 1
        for node in (reader for done in self._finished for reader in done.readers):
            if node in self.pending and node in recipes and self.pending.isdisjoint(node.after):
                recipe = recipes[node]
                if recipe.may_fold if is_alone else recipe.rare >= recipe.steps[0]:
                    self.finish([node], engine)

    def tie(self, rows: list[Row], engine: Engine, is_certain: bool = False) -> Row | None:
        """Ties one call of the row that fits best. A lone row may be certain to have run here."""
        last = self._last[-1] if self._last else None
        for row in rows:
            if last and self._awaits(last, row.kinds[0], engine):
                return self._record(row, last, engine)
        matches = [(self._next(row.kinds[0], engine, self._cursor), row) for row in rows]
        if found := [(match, row) for match, row in matches if match]:
            best, row = min(found, key=lambda pair: pair[0][:4])
            return self._record(row, self._advance(best, engine), engine)
        if not is_certain:
            return None
        row, kind = rows[0], rows[0].kinds[0]
        if last and kind not in WEIGHTED and kind in self.recipes[engine][last].kinds:
            return self._record(row, last, engine)
        match = self._next(kind, engine, 0, past_builtins=kind in WEIGHTED)
        return self._record(row, self._advance(match, engine), engine) if match else None

    def finish(self, nodes: Iterable[Node], engine: Engine) -> None:
        for node in nodes:
            if node not in self._builtin:
                self.pending.discard(node)
                self.engines[node] = engine
                self._finished.append(node)

    def unfinished(self, nodes: list[Node], with_weighted: bool = True) -> Iterator[Node]:
        """The pending ops that `nodes` wait for, nearest first."""
        queue, known = list(nodes), set(nodes)
        for node in queue:
            for other in node.after:
                is_wanted = with_weighted or other.op.type not in WEIGHTED
                if is_wanted and other in self.pending and other not in known:
                    known.add(other)
                    queue.append(other)
                    yield other

    def _awaits(self, node: Node, kind: str, engine: Engine) -> bool:
        """Whether the kernel is expected after the op that has just run."""
        is_expected = kind in self.recipes[engine][node].after and node not in self.pending
        return is_expected and kind not in self.made.get(node, ())

    def _next(
        self, kind: str, engine: Engine, start: int, past_builtins: bool = False
    ) -> _Match | None:
        """The first op from `start` that the kernel can be part of, and that can run."""
        makers, rare = self._makers.get((engine, kind), []), None
        allowed = len(self.delegated) if kind in WEIGHTED else _MAX_SKIPPED
        index = bisect_left(makers, start, key=_position)
        while index < len(makers) and self._effort > 0:
            node, self._effort = makers[index], self._effort - 1
            if node not in self.pending:
                del makers[index]
                continue
            index += 1
            if (role := self._role(node, kind, engine)) is None:
                continue
            if (skipped := self._skipped(node, engine, allowed, past_builtins)) is not None:
                recipe = self.recipes[engine][node]
                is_rare = kind in recipe.rare
                match = _Match(is_rare, node.position, role, kind != recipe.usual, node, skipped)
                if not is_rare:
                    return match
                rare = rare or match
        return rare

    def _role(self, node: Node, kind: str, engine: Engine) -> _Role | None:
        recipe = self.recipes[engine][node]
        if kind in recipe.before and node not in self.made:
            return _Role.BEFORE
        if kind in recipe.steps[self._steps_done.get(node, 0)]:
            return _Role.STEP
        return _Role.SPARE if kind in recipe.spare else None

    def _skipped(
        self, node: Node, engine: Engine, allowed: int, past_builtins: bool = False
    ) -> list[Node] | None:
        """The ops that must have run without a kernel if `node` is next; None if they cannot."""
        skipped = []
        for other in self.unfinished([node]):
            self._effort -= 1
            if other in self._builtin:
                if not past_builtins:
                    return None
                continue
            allowed -= not self.recipes[engine][other].may_fold
            if allowed < 0 or other.op.type in WEIGHTED or other in self._steps_done:
                return None
            skipped.append(other)
        return skipped

    def _advance(self, match: _Match, engine: Engine) -> Node:
        node = match.node
        self._reclaim(match.skipped, engine)
        self.finish(match.skipped, engine)
        self._cursor = node.position
        if match.role is _Role.STEP:
            self._steps_done[node] = self._steps_done.get(node, 0) + 1
            if self._steps_done[node] == len(self.recipes[engine][node].steps):
                self.finish([node], engine)
        return node

    def _reclaim(self, skipped: list[Node], engine: Engine) -> None:
        """Gives the last kernel to an op that needs one, if it went to an op that does not."""
        recipes = self.recipes[engine]
        if len(self._last) == 1 and recipes[taker := self._last[0]].may_fold:
            for node in skipped:
                if not recipes[node].may_fold and recipes[node].steps[0] >= {*self.made[taker]}:
                    self._last[0], self.made[node] = node, self.made.pop(taker)
                    return

    def _record(self, row: Row, node: Node, engine: Engine) -> Row:
        first, *rest = row.kinds
        self.made.setdefault(node, []).append(first)
        self._last = chain = [node]
        if first == LOOKUP:
            chain += self._tabulated_after(node)
            self.finish(chain, engine)
            self.made |= {member: [first] for member in chain[1:]}
        for kind in rest:
            continues = chain[-1] in self.pending or self._awaits(chain[-1], kind, engine)
            if not continues and (linked := self._link(chain, kind, engine)):
                chain.append(linked)
            self.made.setdefault(chain[-1], []).append(kind)
        self.calls.setdefault(row, []).append(chain)
        return row

    def _link(self, chain: list[Node], kind: str, engine: Engine) -> Node | None:
        """The op that a further part of a fused kernel stands for."""
        near = chain[-3:]
        for _ in range(1 + _MAX_SKIPPED):
            readers = {reader for node in near for reader in node.readers}
            self._effort -= len(readers)
            near = sorted((readers & self.pending) - self._builtin, key=_position)
            for node in near if self._effort > 0 else ():
                recipe = self.recipes[engine][node]
                fits = len(recipe.steps) == 1 and kind in recipe.steps[0] - recipe.rare
                if fits and (skipped := self._skipped(node, engine, _MAX_SKIPPED)) is not None:
                    self.finish([node, *skipped], engine)
                    self.folded.update(skipped)
                    return node
        match = self._next(kind, engine, self._cursor) if kind in WEIGHTED else None
        return self._advance(match, engine) if match else None  # beside the others, not after them

    def _tabulated_after(self, node: Node) -> list[Node]:
        chain: list[Node] = []
        while len(node.readers) == 1 and is_tabulated((node := node.readers[0]).op):
            if node in self._builtin or node not in self.pending:
                break
            chain.append(node)
        while chain and not all(tensor.is_quantized for tensor in chain[-1].op.outputs):
            chain.pop()
        return chain
