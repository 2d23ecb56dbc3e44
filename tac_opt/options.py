"""Asks every device about every op: the ways to run it, their prices, and the refusals."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tac_opt.boundaries import STORED, WIDENED, Site
from tac_opt.costs import OpCost
from tac_opt.dataflow import host_only_reason
from tac_opt.errors import InputError
from tac_opt.forms.widen import can_widen, widen
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.support import Refusal
from tac_opt.model import Array, Op, Tensor
from tac_opt.problem import CPU
from tac_opt.solver.scaling import round_price

_SMALL_CONSTANT_BYTES = 256  # axes, paddings and shapes, which rules may read


@dataclass(frozen=True)
class Offer:
    """The ways to run an op at one site."""

    cost: float  # of the cheapest form
    plain_cost: float  # with no rewrite; infinite if the device needs one
    rewrites: tuple[str, ...] = ()
    measured: bool = False


@dataclass(frozen=True)
class Menu:
    """Everything that the devices say of one kind of op."""

    offers: dict[Site, Offer]
    refusals: dict[int, Refusal]  # by device, for those with no offer at all
    inference_type: str  # as stored


@dataclass(frozen=True)
class Options:
    sites: list[Site]  # site d is device d with stored types
    menus: list[Menu]  # by op
    costs: Array  # [op, site]
    plain_costs: Array
    changed: Array


@dataclass(frozen=True)
class Freedoms:
    """What the optimizer may change about an op besides its device."""

    widen: bool = True


def list_options(
    ops: Sequence[Op],
    devices: Sequence[Hardware],
    freedoms: Freedoms,
    measured: Mapping[int, Mapping[Site, OpCost]],
) -> Options:
    rows: dict[Hashable, int] = {}
    menus: list[Menu] = []
    op_rows = []
    for number, op in enumerate(ops):
        row = rows.setdefault(number if number in measured else likeness(op), len(rows))
        if row == len(menus):
            menus.append(_menu(op, devices, freedoms, measured.get(number, {})))
        op_rows.append(row)

    stored = [Site(device) for device in range(len(devices))]
    sites = stored + sorted({site for menu in menus for site in menu.offers} - set(stored))
    costs, plain_costs = np.full((2, len(menus), len(sites)), np.inf)
    changed = np.zeros(costs.shape, bool)
    for row, menu in enumerate(menus):
        for site, offer in menu.offers.items():
            cell = (row, sites.index(site))
            costs[cell], plain_costs[cell] = offer.cost, offer.plain_cost
            changed[cell] = site.form != STORED or bool(offer.rewrites)
    by_op = [menus[row] for row in op_rows]
    return Options(sites, by_op, costs[op_rows], plain_costs[op_rows], changed[op_rows])


def likeness(op: Op) -> Hashable:
    """Equal for ops that no device can tell apart."""
    return (
        op.type,
        op.custom_code,
        op.version,
        *op.options.values(),
        len(op.intermediates),
        len(op.inputs),
        *[tensor and _tensor_likeness(tensor) for tensor in op.inputs + op.outputs],
    )


def _tensor_likeness(tensor: Tensor) -> Hashable:
    plain = (tensor.dtype, tensor.shape, tensor.shape_signature, tensor.is_variable, tensor.dynamic)
    data, quantization = tensor.data, tensor.quantization
    if quantization is None and not tensor.is_constant:
        return plain
    small = data and data.size <= _SMALL_CONSTANT_BYTES and tensor.dtype in ("int32", "int64")
    return (
        *plain,
        tensor.is_constant,
        tensor.is_readable,
        tensor.is_quantized,
        data and small and bytes(data.load()),
        tensor.sparse,
        tensor.weight_op and _origin(tensor.weight_op),
        quantization and (len(quantization.scales), quantization.axis),
        quantization and (quantization.scales[0], quantization.zero_points.tobytes()),
    )


def _origin(weight_op: Op) -> Hashable:
    source = weight_op.operands[0]
    return weight_op.type, source.dtype, source.is_readable, source.weight_op is None


def _menu(
    op: Op, devices: Sequence[Hardware], freedoms: Freedoms, measured: Mapping[Site, OpCost]
) -> Menu:
    offers: dict[Site, Offer] = {}
    refusals: dict[int, Refusal] = {}
    host_only = host_only_reason(op)
    widened = widen(op) if freedoms.widen and not host_only and can_widen(op) else None
    for number, device in enumerate(devices):
        if host_only and number != CPU:
            refusals[number] = Refusal(f"{host_only}, which only the host can do")
            continue
        forms = {STORED: op}
        if widened is not None and (device.widens(op) or Site(number, WIDENED) in measured):
            forms[WIDENED] = widened
        for form, candidate in forms.items():
            site = Site(number, form)
            answer = _ask(device, site, candidate, measured.get(site))
            if isinstance(answer, Offer):
                offers[site] = answer
            else:
                refusals[number] = answer
    for site in offers:
        refusals.pop(site.device, None)
    return Menu(offers, refusals, op.inference_type)


def _ask(device: Hardware, site: Site, op: Op, measured: OpCost | None) -> Offer | Refusal:
    """What was measured, support included, overrides the profile."""
    if site != Site(CPU):
        if measured is None and (refusal := device.refusal(op)):
            return refusal
        if measured is not None and measured.refusal is not None:
            return Refusal(measured.refusal, "change or remove the op, and measure again")
    timed = None if measured is None else measured.us
    cost = (device.op_cost(op) if timed is None else timed) * device.spec.op_cost_scale
    if not 0 <= cost < math.inf:
        raise InputError(f"{device.name} prices {op.describe()} at {cost}; fix the device's prices")
    return Offer(round_price(cost), round_price(cost), measured=timed is not None)
