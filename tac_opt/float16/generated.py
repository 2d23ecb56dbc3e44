"""Inputs that are made up from the graph, and are as like real ones as it allows."""

from collections.abc import Iterator

import numpy as np

from tac_opt.base import Array
from tac_opt.float16.algebra import FLOAT16_MAX
from tac_opt.graph.op_signature import single_float
from tac_opt.graph.op_types import MOVING
from tac_opt.graph.use_def import UseDef
from tac_opt.model import Model, Op, Signature, Tensor
from tac_opt.runtime.samples import random_array
from tac_opt.runtime.targets.job import Feed

PEAK = 4.0  # of a float input
_IDS_AND_TABLE = {"EMBEDDING_LOOKUP": (0, 1), "GATHER": (1, 0)}
_FEWEST_WORDS = 100


def generated_feeds(model: Model, entry: Signature, count: int) -> Iterator[Feed]:
    """Floats are about normal. Ids favour the start of their table, where vocabularies keep their
    commonest words. Other integers and masks are a run of ones, and then zeros."""
    uses, random = UseDef(model.subgraphs[entry.subgraph].ops), np.random.default_rng(0)
    for number in range(count):
        share = 1 - number / count
        yield Feed(
            entry.key, {n: _made_up(t, uses, share, random) for n, t in entry.inputs.items()}
        )


def silence(feed: Feed) -> list[Feed]:
    """The same call with every float at 0, if it has any."""
    zeros = {name: np.zeros_like(v) for name, v in feed.inputs.items() if v.dtype.kind == "f"}
    return [Feed(feed.key, {**feed.inputs, **zeros})] if zeros else []


def _made_up(tensor: Tensor, uses: UseDef, share: float, random: np.random.Generator) -> Array:
    usual = random_array(tensor.dtype, tensor.shape, random)
    if usual.dtype.kind == "f" and not _is_mask(tensor, uses):
        return np.asarray(random.normal(size=tensor.shape).clip(-PEAK, PEAK), usual.dtype)
    if tensor.dtype not in ("int32", "int64", "bool", "float32") or not tensor.shape:
        return usual
    if (words := min(_table_sizes(tensor, uses), default=0)) >= _FEWEST_WORDS:
        return np.asarray(words ** random.random(tensor.shape) - 1, usual.dtype)
    ones = np.arange(length := tensor.shape[-1]) < share * length
    return np.broadcast_to(ones, tensor.shape).astype(usual.dtype)


def _is_mask(tensor: Tensor, uses: UseDef) -> bool:
    """Whether it is multiplied by a huge number, perhaps after 1 - x."""
    products = (op for _, op in _reads(tensor, uses, {"SUB"}) if op.type == "MUL")
    return any(abs(single_float(t) or 0) > FLOAT16_MAX for op in products for t in op.operands)


def _table_sizes(ids: Tensor, uses: UseDef) -> Iterator[int]:
    for tensor, op in _reads(ids, uses, {"CAST"}):
        if op.type in _IDS_AND_TABLE:
            index, table = map(op.input, _IDS_AND_TABLE[op.type])
            if index is tensor and table and table.shape:
                yield table.shape[op.options.get("axis", 0) % len(table.shape)]


def _reads(source: Tensor, uses: UseDef, via: set[str]) -> Iterator[tuple[Tensor, Op]]:
    """Of the tensor, and of what moving it or those ops make of it."""
    pending, seen = [source], set[Op]()
    for tensor in pending:
        for op in (op for op in uses.readers(tensor) if op not in seen):
            seen.add(op)
            yield tensor, op
            if (op.type in MOVING and op.type not in _IDS_AND_TABLE) or op.type in via:
                pending += op.outputs
