"""The prices that tuning corrects, and how much of a plan's total each stands for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, get_args

import msgspec

from tac_opt.formulation.boundaries import price_boundaries
from tac_opt.formulation.instance import Instance
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.pricing import work_of
from tac_opt.hardwares.spec import HOST
from tac_opt.placement import Launches, Score
from tac_opt.schemas.costs import MAX_PRICE, Family

OPS = "ops"  # a device's ops of any family that no trial has
# The prices that are not those of ops, each with the profile's keys that it scales.
OVERHEADS = {
    "launch": ("launch_cost",),
    "transfer": ("transfer_fixed",),
    "cut": ("cut_cost",),
    "byte": ("upload_per_byte", "download_per_byte"),
    "conversion": ("conversion_per_element",),
}
_FAMILIES: tuple[Family, ...] = get_args(Family)


class Price(NamedTuple):
    """One of a device's prices, which tuning scales by a factor."""

    device: str
    kind: str  # a family of ops, OPS, or one of the OVERHEADS


Factors: TypeAlias = Mapping[Price, float]  # a price that is absent stays as it is


def prices_of(devices: Sequence[str]) -> list[Price]:
    """All that tuning can correct for those devices."""
    return [Price(device, kind) for device in devices for kind in (OPS, *_FAMILIES, *OVERHEADS)]


def corrected(devices: Sequence[Hardware], factors: Factors) -> list[Hardware]:
    """The CPU comes first."""
    made: list[Hardware] = []
    for device in devices:
        spec = msgspec.structs.replace(device.spec, **corrected_keys(device, factors))
        made.append(type(device)(device.name, spec, made[0] if made else None))
    return made


def corrected_keys(device: Hardware, factors: Factors) -> dict[str, object]:
    """The keys of its profile that change."""
    by_kind, spec = {p.kind: f for p, f in factors.items() if p.device == device.name}, device.spec
    keys: dict[str, object] = {"median_error": None} if by_kind else {}
    for kind in by_kind.keys() & OVERHEADS.keys():
        keys |= {key: _tidy(getattr(spec, key) * by_kind[kind]) for key in OVERHEADS[kind]}
    if OPS in by_kind:
        stated = spec.family_scale
        scales = {f: _tidy(stated.get(f, 1) * by_kind[f] / by_kind[OPS]) for f in _FAMILIES}
        keys["op_cost_scale"] = _tidy(spec.op_cost_scale * by_kind[OPS])
        keys["family_scale"] = {family: scale for family, scale in scales.items() if scale != 1}
    return keys


def price_parts(instance: Instance, placed: Score, factors: Factors) -> dict[Price, float]:
    """The placement's total by price, without the `factors` that the instance was priced with."""
    parts: dict[Price, float] = defaultdict(float)
    problem, devices = instance.problem, instance.devices
    homes, costs = problem.site_devices[placed.sites].tolist(), problem.op_costs.paid(placed.sites)
    for op, home, cost in zip(instance.flow.ops, homes, costs.tolist(), strict=True):
        parts[Price(devices[home].name, work_of(op).family)] += cost
    for launches in problem.find(Launches):
        for device, paid in zip(devices, launches.paid(placed).tolist(), strict=True):
            parts[Price(device.name, "launch")] += paid

    def at_boundaries(changes: Factors) -> float:
        sites, io_device = instance.candidates.sites, instance.request.io_device
        term = price_boundaries(
            instance.flow, sites, corrected(devices, changes), io_device, [], [], instance.runs
        )
        return sum(term.cost(placed).values())

    as_priced = at_boundaries({})
    for device in (devices[number] for number in {*homes, 0}):
        for kind, keys in OVERHEADS.items():
            if kind != "launch" and as_priced and any(getattr(device.spec, k) for k in keys):
                price = Price(device.name, kind)
                parts[price] += at_boundaries({price: 2}) - as_priced
    # What is left is mostly the marks, which are copies on the CPU.
    parts[Price(HOST, "movement")] += max(0.0, placed.total - sum(parts.values()))
    return {price: float(part) / factors.get(price, 1) for price, part in parts.items() if part > 0}


def overhead_parts(device: Hardware, uploaded: int | None) -> dict[Price, float]:
    """By price, what a call pays with one input of that many bytes; with None, only its launch."""
    spec, paid = device.spec, {"launch": device.spec.launch_cost}
    if uploaded is not None:
        paid["transfer"] = 2 * spec.transfer_fixed * spec.transfer_scale
        paid["byte"] = uploaded * spec.upload_per_byte * spec.transfer_scale
    return {Price(device.name, kind): part for kind, part in paid.items() if part}


def _tidy(price: float) -> float:
    return min(float(f"{price:.4g}"), MAX_PRICE)
