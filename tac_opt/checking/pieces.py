"""Some of a model's ops as a model of their own, fed with what they read on the CPU."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.checking.sensitive_ops import tie_breaks
from tac_opt.graph.extraction import extract, free_inputs, interfaces, is_fed
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.runtime.samples import random_array
from tac_opt.runtime.targets.job import Feed, feed_of, make_job
from tac_opt.runtime.targets.target import Target

StageEnds = Callable[[Subgraph], set[Tensor]]


class Piece(NamedTuple):
    model: Model
    feeds: list[Feed]


class Pieces:
    """Cuts pieces from `ops`, which are of one subgraph and in its order."""

    def __init__(
        self,
        model: Model,
        subgraph: int,
        ops: Sequence[Op],
        feeds: Sequence[Feed],
        ends: StageEnds,
    ) -> None:
        self.ops, self._model, self._subgraph, self._feeds = ops, model, subgraph, feeds
        graph = model.subgraphs[subgraph]
        self._ends = set(filter(is_fed, ends(graph)))
        self._leaving = set(interfaces(graph, [ops])[0].outputs)
        self._values: dict[Tensor, list[Array]] = {}  # by call of the subgraph
        entries = model.entries_by_key()
        self._own = [n for n, feed in enumerate(feeds) if entries[feed.key].subgraph == subgraph]
        self._calls = list(range(len(self._own) or 1))

    def record(self, reference: Model, host: Target, for_any_piece: bool) -> None:
        """`reference` is a form of the model with the same activations."""
        read = [tensor for op in self.ops for tensor in op.operands if is_fed(tensor)]
        wanted = read if for_any_piece else [*free_inputs(self.ops), *self._ends.intersection(read)]
        taps = list(dict.fromkeys(wanted))
        if not (taps and self._own):
            return  # what a called subgraph reads is made up
        graphs = list(reference.subgraphs)
        outputs = list(dict.fromkeys([*graphs[self._subgraph].outputs, *taps]))
        graphs[self._subgraph] = replace(graphs[self._subgraph], outputs=outputs)
        results = host.run(make_job(replace(reference, subgraphs=graphs), self._feeds))
        for position, tensor in enumerate(outputs):
            self._values[tensor] = [results[call][position] for call in self._own]

    def by_call(self) -> Iterator["Pieces"]:
        """After `record`. A fault may depend on values, but one call is enough to show it."""
        for call in self._calls:
            (one := copy(self))._calls = [call]
            yield one

    def cut(self, ops: Sequence[Op], float16: bool) -> Piece | None:
        """None if the ops have no result to compare.

        A tensor that the piece also reads is an output only if it left the whole, or ends a
        stage. Any other might bring a fault that the whole does not have.
        """
        made = [tensor for op in ops for tensor in op.outputs if is_fed(tensor)]
        read, unsure = {tensor for op in ops for tensor in op.operands}, tie_breaks(ops)
        kept = self._leaving | self._ends
        outputs = [t for t in made if (t in kept or t not in read) and t not in unsure]
        if not outputs:
            return None
        copies = {tensor: replace(tensor) for tensor in made if tensor in self._ends}
        origins = {own: tensor for tensor, own in copies.items()}
        body = [replace(op, inputs=tuple(t and copies.get(t, t) for t in op.inputs)) for op in ops]
        piece = extract(self._model, body, outputs)
        inputs = [origins.get(tensor, tensor) for tensor in piece.subgraphs[0].inputs]
        return Piece(piece, [feed_of(piece, self._inputs(inputs, n, float16)) for n in self._calls])

    def _inputs(self, tensors: Iterable[Tensor], call: int, float16: bool) -> list[Array]:
        random = np.random.default_rng(0)
        values = [
            self._values[t][call] if t in self._values else random_array(t.dtype, t.shape, random)
            for t in tensors
        ]
        return [_rounded(own) if float16 and own.dtype == np.float32 else own for own in values]


def pieces_by_subgraph(
    model: Model, ops: Collection[Op], feeds: Sequence[Feed], ends: StageEnds
) -> list[Pieces]:
    chosen = set(ops)
    groups = [[op for op in g.ops if op in chosen and not op.is_weight_op] for g in model.subgraphs]
    return [Pieces(model, n, own, feeds, ends) for n, own in enumerate(groups) if own]


def _rounded(values: Array) -> Array:
    """So that both sides decide on equal numbers. What would overflow is left to do so."""
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16).astype(np.float32)
    return np.asarray(np.where(np.isfinite(halves), halves, values))
