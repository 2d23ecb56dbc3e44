"""Asks every device about every op: the ways to run it, their prices, and the refusals."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tac_opt.forms.narrow import NARROW_FORMS, Narrower
from tac_opt.forms.widen import can_widen, widen
from tac_opt.formulation.boundaries import STORED, WIDENED, Site
from tac_opt.formulation.costs import OpCost
from tac_opt.formulation.rewriting import best_rewritten, estimate
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.support import Refusal
from tac_opt.model import Array, Op, Tensor
from tac_opt.problem import CPU
from tac_opt.rewrites.rewrite import Rewrite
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
    host_only: bool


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

    widen: bool
    narrower: Narrower | None
    rewrites: list[list[Rewrite]]  # by device


def list_options(
    ops: Sequence[Op],
    devices: Sequence[Hardware],
    freedoms: Freedoms,
    measured: Mapping[int, Mapping[Site, OpCost]],
    known: Mapping[Op, Menu],
) -> Options:
    rows: dict[Hashable, int] = {}
    menus: list[Menu] = []
    op_rows = []
    for number, op in enumerate(ops):
        is_unique = number in measured or freedoms.narrower is not None
        row = rows.setdefault(number if is_unique else likeness(op), len(rows))
        if row == len(menus):
            menus.append(known.get(op) or _menu(op, devices, freedoms, measured.get(number, {})))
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
    forms = {STORED: [op]} if host_only else _forms(op, freedoms)
    for number, device in enumerate(devices):
        if host_only and number != CPU:
            refusals[number] = Refusal(f"{host_only}, which only the host can do")
            continue
        for form, ops in forms.items():
            site = Site(number, form)
            takes_form = device.widens(op) if form == WIDENED else device.narrows(op, form)
            if form == STORED or takes_form or site in measured:
                answer = _ask(device, site, ops, freedoms.rewrites[number], measured.get(site))
                if isinstance(answer, Offer):
                    offers[site] = answer
                elif form != "int16" or number not in refusals:
                    refusals[number] = answer  # the latest form has the most telling reason
        if device.spec.assume_supported and not any(site.device == number for site in offers):
            offers |= _assumed(device, number, forms)
    for site in offers:
        refusals.pop(site.device, None)
    return Menu(offers, refusals, op.inference_type, bool(host_only))


def _assumed(device: Hardware, number: int, forms: dict[str, list[Op]]) -> dict[Site, Offer]:
    """What the device would charge if it had a kernel, in the form in which it runs other ops."""
    op = forms[STORED][0]
    if {op.type, f"CUSTOM:{op.custom_code}"}.isdisjoint(device.spec.assume_supported):
        return {}
    form = WIDENED if WIDENED in forms and device.widens(op) else STORED
    form = "int8" if "int8" in forms and not device.holds_floats else form
    cost = round_price(estimate(forms[form][0], device) * device.spec.op_cost_scale)
    return {Site(number, form): Offer(cost, cost)}


def _forms(op: Op, freedoms: Freedoms) -> dict[str, list[Op]]:
    """The op in each number format that it can take, with any requantization that follows it."""
    forms = {STORED: [op]}
    if freedoms.widen and can_widen(op):
        forms[WIDENED] = [widen(op)]
    if (narrower := freedoms.narrower) is not None:
        for form in NARROW_FORMS:
            if narrower.can_narrow(op, form):
                forms[form] = narrower.narrow(op, form, partial(narrower.twin, form=form))
    return forms


def _ask(
    device: Hardware, site: Site, ops: list[Op], rewrites: list[Rewrite], measured: OpCost | None
) -> Offer | Refusal:
    """What was measured, support included, overrides the profile."""
    op, *requantizing = ops
    for extra in requantizing:
        if refusal := device.refusal(extra):
            return refusal
    refusal = None
    if measured is None and site != Site(CPU):
        refusal = device.refusal(op)
    elif measured is not None and measured.refusal is not None and site != Site(CPU):
        refusal = Refusal(measured.refusal, "change or remove the op, and measure again")

    def price(cost: float) -> float:
        cost += sum(estimate(extra, device) for extra in requantizing)
        return round_price(cost * device.spec.op_cost_scale)

    if not refusal and measured is not None and measured.us is not None:
        # An estimate for a rewritten form cannot fairly compete with a measurement.
        return Offer(price(measured.us), price(measured.us), measured=True)
    plain = math.inf if refusal else price(estimate(op, device))
    # Nor do the rules speak for a real device that has refused the op.
    form = best_rewritten(op, device, rewrites) if rewrites and measured is None else None
    if form is not None and price(form.cost) < plain:
        return Offer(price(form.cost), plain, form.rewrites)
    return refusal or Offer(plain, plain)
