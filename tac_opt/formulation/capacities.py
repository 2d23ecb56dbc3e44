"""What a device has room for: its weights in all, and the cost, ops and bytes of a partition."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from tac_opt.base import Array, amount, plural
from tac_opt.formulation.boundaries import STORED, WIDENED, Clamp, twins
from tac_opt.formulation.candidates import Candidate, CandidateTable
from tac_opt.graph.arena import least_arena_bytes, views_in
from tac_opt.graph.dataflow import Dataflow
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.micro_arena import lasting_bytes, least_micro_bytes
from tac_opt.hardwares.scratch import lasting_scratch, passing_scratch
from tac_opt.model import Op, Tensor
from tac_opt.placement import (
    CPU,
    PartitionSize,
    Streaming,
    Term,
    WeightMemory,
    Weights,
    round_price,
)
from tac_opt.placement.weights import Item
from tac_opt.transforms.cleanup import Form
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


_COST_DIGITS = 12  # a cap on cost counts in whole steps, with so many digits
_LARGEST = 2**44  # so that sums of sizes cannot overflow


def size_name(device: Hardware, key: str) -> str:
    """How plans and messages call the cap that a profile key sets."""
    most = getattr(device.spec, key)
    what = {
        "max_partition_cost": lambda: f"a cost of {amount(most)}",
        "max_partition_ops": lambda: plural(most, "op"),
        "max_partition_bytes": lambda: plural(most, "byte"),
    }
    return f"the {device.kind} cap of {what[key]()} a partition"


def size_caps(
    form: Form, table: CandidateTable, devices: Sequence[Hardware], narrower: Narrower | None
) -> Iterator[PartitionSize]:
    """Those on bytes hold only lower bounds, until `lowering` gives them a `measure`."""
    for number, device in enumerate(devices):
        if device.caps_sizes:
            yield from _caps_of(form, table, number, devices, narrower)


def _caps_of(
    form: Form,
    table: CandidateTable,
    number: int,
    devices: Sequence[Hardware],
    narrower: Narrower | None,
) -> Iterator[PartitionSize]:
    device = devices[number]
    floats, spec, ops = FloatCopies(), device.spec, form.flow.ops
    candidates: dict[tuple[int, int], Candidate] = {
        (op, table.sites.index(site)): candidate
        for op, offered in enumerate(table.by_op)
        for site, candidate in offered.by_site.items()
        if site.device == number
    }
    written = {use: written_ops(ops[use[0]], c, narrower, floats) for use, c in candidates.items()}

    def by_use(size: Callable[[tuple[int, int]], int]) -> Array:
        sizes = np.zeros(table.costs.shape, np.int64)
        for use in candidates:
            sizes[use] = min(size(use), _LARGEST + 1)
        return sizes

    def cap(key: str, most: int, sizes: Array, floors: Array | None = None) -> PartitionSize:
        floors = np.zeros_like(sizes) if floors is None else floors
        return PartitionSize(size_name(device, key), number, min(most, _LARGEST), sizes, floors)

    if (cost := spec.max_partition_cost) is not None:
        factor = 10.0 ** (_COST_DIGITS - math.ceil(math.log10(max(cost, 1))))
        steps = by_use(lambda use: round(candidates[use].cost * factor))
        yield cap("max_partition_cost", round(cost * factor), steps)
    if spec.max_partition_ops is not None:
        listed = Counter(form.op_map.carriers)
        counts = by_use(lambda use: max(len(written[use]), listed[use[0]]))
        yield cap("max_partition_ops", spec.max_partition_ops, counts)
    if spec.max_partition_bytes is not None:
        held = {use: buffers(ops) for use, ops in written.items()}
        users = Counter(
            key for _, key in {(op, key) for (op, _), keys in held.items() for key in keys}
        )
        views = views_in([*ops, *(op for ops in written.values() for op in ops)])
        is_micro = devices[CPU].is_micro

        def lasting(op: Op) -> int:
            return lasting_bytes(op) if is_micro else device.is_cpu * lasting_scratch(op)

        def least(op: Op) -> int:
            if is_micro:
                return least_micro_bytes(op)
            return least_arena_bytes(op, views) + device.is_cpu * passing_scratch(op)

        unshared = by_use(
            lambda use: (
                sum(size for key, size in held[use].items() if users[key] == 1)
                + sum(map(lasting, written[use]))
            )
        )
        rest = by_use(
            lambda use: (
                sum(size for key, size in held[use].items() if users[key] > 1)
                + max(map(least, written[use]))
            )
        )
        yield cap("max_partition_bytes", spec.max_partition_bytes, unshared, rest)
