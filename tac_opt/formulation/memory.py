"""The weights in a device's exported files: the limit on them, and the price of streaming."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from tac_opt.formulation.boundaries import STORED, WIDENED, Clamp, twins
from tac_opt.formulation.candidates import Candidate, CandidateTable
from tac_opt.graph.dataflow import Dataflow
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import Op, Tensor
from tac_opt.placement import Streaming, Term, WeightMemory, Weights, round_price
from tac_opt.placement.weights import Item
from tac_opt.transforms.precision.narrow import Narrower
from tac_opt.transforms.precision.widen import FloatCopies, widen


def weight_terms(
    flow: Dataflow,
    table: CandidateTable,
    devices: Sequence[Hardware],
    narrower: Narrower | None,
    clamps: Sequence[Clamp],
) -> Iterator[Term]:
    """For each device whose memory or cache some placement could fill."""
    for number, device in enumerate(devices):
        if not device.counts_weights:
            continue
        items = [*_constants(flow, table, number, narrower), *_bounds(flow, table, number, clamps)]
        weights, spec = Weights(number, items), device.spec
        if spec.weight_memory is not None and weights.most > spec.weight_memory:
            yield WeightMemory(memory_name(device), number, weights, spec.weight_memory)
        price = round_price(spec.stream_per_byte * spec.transfer_scale)
        if price and spec.weight_cache is not None and weights.most > spec.weight_cache:
            yield Streaming(np.array([price]), weights, spec.weight_cache)


def memory_name(device: Hardware) -> str:
    """How plans and messages call the limit."""
    return f"the {device.kind} weight memory of {device.spec.weight_memory:,} bytes"


def _constants(
    flow: Dataflow, table: CandidateTable, device: int, narrower: Narrower | None
) -> Iterator[Item]:
    """Builds every candidate's ops as the export does, so that the same buffers are shared."""
    floats = FloatCopies()
    for ops in flow.subgraphs:
        items: dict[Hashable, Item] = {}
        for op in ops:
            for site, candidate in sorted(table.by_op[op].by_site.items()):
                if site.device == device:
                    written = written_ops(flow.ops[op], candidate, narrower, floats)
                    for key, size in buffers(written).items():
                        use = (op, table.sites.index(site))
                        items.setdefault(key, Item(size, [])).uses.append(use)
        yield from items.values()


def written_ops(
    op: Op, candidate: Candidate, narrower: Narrower | None, floats: FloatCopies
) -> list[Op]:
    """As the export has them, but for conversions at the boundaries."""
    if (dtype := candidate.written_site.dtype) == STORED:
        ops = [op]
    elif dtype == WIDENED:
        ops = [widen(op, floats)]
    else:
        assert narrower is not None
        ops = narrower.narrow(op, dtype, partial(narrower.as_integer, dtype=dtype))
    return [*candidate.recipe.apply(ops[0]), *ops[1:]] if candidate.recipe else ops


def buffers(ops: list[Op]) -> dict[Hashable, int]:
    """The size of each one that holds weights of theirs."""
    tensors: list[Tensor] = [t for op in with_weight_ops(ops) for t in op.operands]
    tensors += [other for tensor in tensors for other in tensor.companions if other]
    stored = (tensor for tensor in tensors if tensor.data or tensor.external)
    return {t.data or t: t.data.size if t.data else t.nbytes for t in stored}


def _bounds(
    flow: Dataflow, table: CandidateTable, device: int, clamps: Sequence[Clamp]
) -> Iterator[Item]:
    readers: dict[int, list[int]] = {}
    for activation, reader in flow.reads.tolist() if clamps else ():
        readers.setdefault(activation, []).append(reader)
    for activation, site, _, nbytes in clamps:
        ops = [op for op in readers.get(activation, ()) if op != flow.caller]
        if nbytes and ops and table.sites[site].device == device:
            use = (int(flow.producers[activation]), site)
            yield Item(nbytes, [use], tuple(product(ops, twins(table.sites, site))))
