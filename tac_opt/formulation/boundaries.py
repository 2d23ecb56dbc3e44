"""What happens to an activation between its producer and a reader, and what that costs."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import DTYPE_BITS, Tensor
from tac_opt.placement import CPU, Boundaries, round_price
from tac_opt.placement.terms import Charge
from tac_opt.transforms.precision.narrow import NARROW_DTYPES
from tac_opt.transforms.precision.widen import EIGHT_BIT

STORED = ""
WIDENED = "float32"
# Other dtypes, dtype, elements, whether it is inner, the prices of its clamps, and its runs.
_Row = tuple[tuple[str, ...], str, int, bool, tuple[tuple[int, float], ...], int]


class Site(NamedTuple):
    """A device, and the dtype to which ops there convert their tensors."""

    device: int
    dtype: str = STORED
    rewritten: bool = False  # for ops that also have a candidate there in their stored form


def twins(sites: Sequence[Site], number: int) -> list[int]:
    """The sites with the same device and dtype as that one."""
    return [other for other, site in enumerate(sites) if site[:2] == sites[number][:2]]


class Transfer(NamedTuple):
    """A tensor of some dtype moves from `source` to `device`."""

    source: int
    device: int
    dtype: str


class Conversion(NamedTuple):
    """A device quantizes or dequantizes a tensor."""

    device: int
    source_dtype: str
    dtype: str


class Clamp(NamedTuple):
    """Ops that run if an activation is made at the site, and read there or at its twin."""

    activation: int
    site: int
    price: float
    nbytes: int  # of its bounds


def other_dtypes(tensor: Tensor) -> tuple[str, ...]:
    """The dtypes that a tensor can take besides its stored one."""
    if tensor.dtype == "float32":
        return NARROW_DTYPES
    is_scaled = tensor.quantization is not None and tensor.dtype in (*EIGHT_BIT, "int16")
    return (WIDENED,) if is_scaled else ()


@cache
def route(
    dtypes: tuple[str, ...], producer: Site, reader: Site, integer_only: frozenset[int]
) -> tuple[Transfer | Conversion, ...]:
    """The steps that bring a tensor with those other dtypes from one site to another.

    For the `integer_only` devices the CPU converts, and the integer tensor is what moves.
    """
    made = producer.dtype if producer.dtype in dtypes else STORED
    wanted = reader.dtype if reader.dtype in dtypes else STORED
    source, sink = producer.device, reader.device
    if (source, made) == (sink, wanted):
        return ()
    if made in NARROW_DTYPES and wanted in NARROW_DTYPES:
        if made == wanted and integer_only & {source, sink}:
            return (Transfer(source, sink, made),)
        if made != wanted and source == sink:
            return (Conversion(source, made, wanted),)
    first = CPU if made in NARROW_DTYPES and source in integer_only else source
    last = CPU if wanted in NARROW_DTYPES and sink in integer_only else sink
    steps: list[tuple[Transfer | Conversion, bool]] = [
        (Transfer(source, first, made), source != first),
        (Conversion(first, made, STORED), made != STORED),
        (Transfer(first, last, STORED), first != last),
        (Conversion(last, STORED, wanted), wanted != STORED),
        (Transfer(last, sink, wanted), last != sink),
    ]
    return tuple(step for step, is_needed in steps if is_needed)


def conversions(
    devices: Sequence[Hardware], tensor: Tensor, producer: Site, reader: Site
) -> list[Conversion]:
    """Those among the steps that a reader was charged for."""
    steps = route(other_dtypes(tensor), producer, reader, _integer_only(devices))
    return [step for step in steps if isinstance(step, Conversion)]


def _integer_only(devices: Sequence[Hardware]) -> frozenset[int]:
    return frozenset(number for number, device in enumerate(devices) if not device.holds_floats)


def price_boundaries(
    flow: Dataflow,
    sites: Sequence[Site],
    devices: Sequence[Hardware],
    io_device: int | None,
    clamps: Sequence[Clamp],
    free_dtypes: Collection[str],
    runs: Sequence[int],
) -> Boundaries:
    """Tensors of one size and kind share a row of prices. With no `io_device`, the model's own
    inputs and outputs are free. Tensors of the `free_dtypes` convert for nothing. A tensor pays
    for each of its subgraph's `runs`."""
    tensors, reads = flow.activations, flow.reads
    is_inner = (flow.producers != flow.caller) & any(d.spec.cut_cost for d in devices)
    is_inner[reads[reads[:, 1] == flow.caller, 0]] = False
    if io_device is None:
        reads = reads[(reads[:, 1] != flow.caller) & (flow.producers[reads[:, 0]] != flow.caller)]
    clamp_prices: list[tuple[tuple[int, float], ...]] = [()] * len(tensors)
    for clamp in (clamp for clamp in clamps if clamp.price):
        clamp_prices[clamp.activation] += ((clamp.site, clamp.price),)
    times = _times_made(flow, runs)
    distinct: dict[_Row, int] = {}
    rows = [
        distinct.setdefault((other_dtypes(t), t.dtype, t.elements, inner, clamp, n), len(distinct))
        for t, inner, clamp, n in zip(tensors, is_inner.tolist(), clamp_prices, times, strict=True)
    ]
    # A step is paid once for each tensor, wherever it starts and however many readers need it.
    columns: dict[tuple[object, ...], int] = {}
    charges: list[Charge] = []
    integer_only = _integer_only(devices)
    steps_by_dtypes: dict[tuple[str, ...], list[tuple[int, int, Transfer | Conversion]]] = {}
    for dtypes in dict.fromkeys(key[0] for key in distinct):
        steps_by_dtypes[dtypes] = []
        for number, producer in enumerate(sites):
            for step, readers in _readers_by_step(dtypes, producer, sites, integer_only).items():
                key = (type(step), step.device, step.dtype, readers)
                if key not in columns:
                    columns[key] = len(charges)
                    charges.append(Charge(isinstance(step, Conversion), readers))
                steps_by_dtypes[dtypes].append((columns[key], number, step))
    clamping = sorted({clamp.site for clamp in clamps if clamp.price})
    clamp_columns = {site: column for column, site in enumerate(clamping, len(charges))}
    charges += [Charge(True, sum(1 << twin for twin in twins(sites, site))) for site in clamping]

    prices = np.zeros((len(distinct), len(charges), len(sites)))
    payers = np.zeros(prices.shape, np.int16)
    accelerators = sum(1 << number for number, device in enumerate(devices) if not device.is_cpu)
    for (dtypes, stored, elements, inner, row_clamps, _), row in distinct.items():
        for number, price in row_clamps:
            prices[row, clamp_columns[number], number] = price
            payers[row, clamp_columns[number], number] = 1 << sites[number].device
        for column, number, step in steps_by_dtypes[dtypes]:
            device = devices[step.device]
            if isinstance(step, Conversion):
                price = 0 if stored in free_dtypes else device.conversion_cost(elements)
                payers[row, column, number] = 1 << step.device
            else:
                nbytes = (elements * DTYPE_BITS[step.dtype or stored] + 7) // 8
                price = device.transfer_cost(devices[step.source], nbytes)
                price += device.cut_cost(devices[step.source]) if inner else 0
                payers[row, column, number] = (1 << step.source | 1 << step.device) & accelerators
            prices[row, column, number] = round_price(price)
    prices = repeated(prices, np.array([key[-1] for key in distinct]))
    price_rows, caller = np.array(rows, np.int64), io_device or CPU
    return Boundaries(prices, price_rows, tuple(charges), flow.producers, reads, caller, payers)


def _times_made(flow: Dataflow, runs: Sequence[int]) -> list[int]:
    """By activation. Each subgraph's are numbered together, its inputs first."""
    graphs = zip(flow.model.subgraphs, flow.subgraphs, strict=True)
    counts = [len({*g.inputs}) + sum(len(flow.ops[n].outputs) for n in ops) for g, ops in graphs]
    return list(np.repeat(runs, counts).tolist())


def repeated(prices: Array, times: Array) -> Array:
    """Each row of prices, paid that many times. The products keep their few decimals."""
    if not (rows := np.flatnonzero(times != 1)).size:
        return prices
    products = prices.copy()
    distinct, positions = np.unique((prices[rows].T * times[rows]).T, return_inverse=True)
    tidy = np.array([float(f"{price:.15g}") for price in distinct.tolist()])
    products[rows] = tidy[positions].reshape(prices[rows].shape)
    return products


def _readers_by_step(
    dtypes: tuple[str, ...], producer: Site, sites: Sequence[Site], integer_only: frozenset[int]
) -> dict[Transfer | Conversion, int]:
    readers: dict[Transfer | Conversion, int] = {}
    for number, reader in enumerate(sites):
        for step in route(dtypes, producer, reader, integer_only):
            readers[step] = readers.get(step, 0) | 1 << number
    return readers
