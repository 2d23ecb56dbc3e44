"""Some of a model's ops as a model of their own, fed with what they read on the CPU.

A sensitive op turns a harmless rounding error into a large one, so outputs behind it may differ on
a right accelerator. Pieces are therefore compared in stages, which end at such ops, and each of
which starts again from the CPU's values.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.float16.rounding import in_float16
from tac_opt.graph.extraction import extract, free_inputs, interfaces, is_fed
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.runtime.samples import known_or_random
from tac_opt.runtime.targets.job import Feed, feed_of, make_job
from tac_opt.runtime.targets.target import Target

_DECIDING = frozenset(
    "ARG_MAX ARG_MIN TOPK_V2 EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL FLOOR CEIL "
    "ROUND SIGN FLOOR_DIV FLOOR_MOD NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 WHERE UNIQUE "
    "TFLite_Detection_PostProcess".split()
)
_LAYERS = frozenset("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL".split())
_SATURATING = frozenset({"LOGISTIC", "SOFTMAX", "EXP"})  # their tails are exponential


def stage_ends(graph: Subgraph, is_rounded: bool) -> set[Tensor]:
    """`is_rounded` says that errors are large enough for a last softmax or sigmoid to matter."""
    ends: set[Tensor] = set()
    unpadded: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        if _decides(op):
            ends.update(op.tensors)
        elif op.type in _LAYERS and any(tensor.is_quantized for tensor in op.operands):
            # A layer's weights multiply a step that was rounded the other way. A GPU merges a
            # padding into the layer, so that stays in its stage.
            ends.update(unpadded.get(tensor, tensor) for tensor in op.operands)
        elif op.type in ("PAD", "PADV2"):
            unpadded[op.outputs[0]] = op.operands[0]
    before_weights: set[Tensor] = set()
    for op in reversed(graph.ops) if is_rounded else ():
        if op.type in _LAYERS or not before_weights.isdisjoint(op.outputs):
            before_weights.update(op.operands)
        elif op.type in _SATURATING:
            ends.update(op.operands)
    return {tensor for tensor in ends if not tensor.is_constant}


def behind(graph: Subgraph, ends: Collection[Tensor]) -> set[Tensor]:
    """The tensors that are computed from any of the `ends`."""
    reached: set[Tensor] = set()
    for op in graph.ops:
        if any(tensor in ends or tensor in reached for tensor in op.operands):
            reached.update(op.outputs)
    return reached


def chosen_values(op: Op, data: Array, positions: Array) -> Array:
    """What an ARG_MAX or ARG_MIN points at. Of equal values, it may point at any."""
    axis = op.integers(1)[0]
    shape = np.expand_dims(data.sum(axis), axis).shape
    return np.take_along_axis(data, positions.reshape(shape).clip(0, data.shape[axis] - 1), axis)


def _decides(op: Op) -> bool:
    is_real = any(
        not t.is_constant and (t.dtype.startswith("float") or t.is_quantized) for t in op.operands
    )
    truncates = op.type == "CAST" and not op.outputs[0].dtype.startswith("float")
    return is_real and (op.kind in _DECIDING or truncates)


class Piece(NamedTuple):
    """A few ops as a model, and calls of it."""

    model: Model
    feeds: list[Feed]


class Pieces:
    """Cuts pieces from `ops`, which are of one subgraph and in its order. Stages stop at `ends`."""

    def __init__(
        self, model: Model, subgraph: int, ops: list[Op], feeds: Sequence[Feed], ends: set[Tensor]
    ) -> None:
        self.ops, self._model, self._subgraph, self._feeds = ops, model, subgraph, feeds
        self._ends = set(filter(is_fed, ends))
        self._leaving = set(interfaces(model.subgraphs[subgraph], [ops])[0].outputs)
        entries = model.entries_by_key()
        self._reaching = [n for n, f in enumerate(feeds) if entries[f.key].subgraph == subgraph]
        self._calls = list(range(len(self._reaching) or 1))
        self._values: list[dict[Tensor, Array]] = [{} for _ in self._calls]
        self._float16 = False

    def record(self, reference: Model, host: Target, for_any_piece: bool, float16: bool) -> None:
        """`reference` is a form of the model with the same activations. With `float16`, pieces
        are fed values that are rounded to it."""
        self._float16 = float16
        read = [tensor for op in self.ops for tensor in op.operands if is_fed(tensor)]
        wanted = read if for_any_piece else [*free_inputs(self.ops), *self._ends.intersection(read)]
        taps = list(dict.fromkeys(wanted))
        if not (taps and self._reaching):
            return  # what a called subgraph reads is made up
        graphs = list(reference.subgraphs)
        outputs = list(dict.fromkeys([*graphs[self._subgraph].outputs, *taps]))
        graphs[self._subgraph] = replace(graphs[self._subgraph], outputs=outputs)
        results = host.run(make_job(replace(reference, subgraphs=graphs), self._feeds))
        self._values = [dict(zip(outputs, results[call], strict=True)) for call in self._reaching]

    def by_call(self) -> Iterator["Pieces"]:
        """After `record`. A fault may depend on values, but one call is enough to show it."""
        for call in self._calls:
            (one := copy(self))._calls = [call]
            yield one

    def cut(self, ops: Sequence[Op]) -> Piece | None:
        """None if the ops have no result to compare.

        A tensor that the piece also reads is an output only if it left the whole, or ends a
        stage. Any other might bring a fault that the whole does not have.
        """
        made = [tensor for op in ops for tensor in op.outputs if is_fed(tensor)]
        read = {tensor for op in ops for tensor in op.operands}
        # Equal values may come in any order.
        unsure = {tensor for op in ops if op.type == "TOPK_V2" for tensor in op.outputs[1:]}
        kept = self._leaving | self._ends
        outputs = [t for t in made if (t in kept or t not in read) and t not in unsure]
        if not outputs:
            return None
        copies = {tensor: replace(tensor) for tensor in made if tensor in self._ends}
        origins = {fed: tensor for tensor, fed in copies.items()}
        piece = extract(self._model, reading(copies, ops), outputs)
        inputs = [origins.get(tensor, tensor) for tensor in piece.subgraphs[0].inputs]
        return Piece(piece, [feed_of(piece, self._inputs(inputs, n)) for n in self._calls])

    def _inputs(self, tensors: list[Tensor], call: int) -> list[Array]:
        values = known_or_random(tensors, self._values[call])
        return [_rounded(v) if self._float16 and v.dtype == np.float32 else v for v in values]


def reading(copies: Mapping[Tensor, Tensor], ops: Sequence[Op]) -> list[Op]:
    """The ops with `copies` in place of what they read, so that they can be fed one by one."""
    return [replace(op, inputs=tuple(t and copies.get(t, t) for t in op.inputs)) for op in ops]


def _rounded(values: Array) -> Array:
    """So that both sides decide on equal numbers. What would overflow is left to do so."""
    halves = in_float16(values)
    return np.asarray(np.where(np.isfinite(halves), halves, values))
