"""The implementations of a function's interface that the solver did not choose."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tac_opt.formulation.boundaries import STORED, WIDENED, Site
from tac_opt.formulation.instance import Instance
from tac_opt.model import FLOAT, Op, Tensor
from tac_opt.placement import CPU
from tac_opt.planner.lowering.ops import Lowering
from tac_opt.planner.lowering.raising import Function
from tac_opt.transforms.precision.widen import conversion


def alternatives(
    instance: Instance, chosen: Function, origins: dict[Tensor, Tensor]
) -> Iterator[Function]:
    """One for each other device and inference type that takes all of the function's ops."""
    seen = {chosen.name}
    for number, device in enumerate(instance.devices if chosen.members else ()):
        for dtype in (STORED, WIDENED):
            sites = [_site(instance, member, Site(number, dtype)) for member in chosen.members]
            if None in sites:
                continue
            offered = [site for site in sites if site is not None]
            kind = _inference_type(instance, chosen.members, offered)
            other = replace(chosen, device=device.name, inference_type=kind)
            if other.name not in seen:
                seen.add(other.name)
                lowered = _lower(instance, chosen.members, offered)
                other.ops = _within_boundary(chosen, lowered, origins)
                yield other


def _site(instance: Instance, member: int, wanted: Site) -> Site | None:
    """Where the op runs in that implementation, unless the device or a filter refuses it."""
    candidates = instance.candidates.by_op[member]
    site = Site(wanted.device) if candidates.inference_type == FLOAT else wanted
    is_allowed = instance.problem.allowed[member, wanted.device]
    return site if is_allowed and site in candidates.by_site else None


def _inference_type(instance: Instance, members: list[int], sites: list[Site]) -> str:
    kept = (member for member, site in zip(members, sites, strict=True) if site.dtype == STORED)
    kinds = (instance.candidates.by_op[member].inference_type for member in kept)
    return next((kind for kind in kinds if kind != FLOAT), FLOAT)


def _lower(instance: Instance, members: list[int], sites: list[Site]) -> list[Op]:
    """With every other op on the CPU as stored, tensors enter and leave in their stored types."""
    placement = np.full(len(instance.flow.ops), CPU)
    placement[members] = [instance.candidates.sites.index(site) for site in sites]
    return Lowering(instance, placement).lower_all(members)


def _within_boundary(chosen: Function, ops: list[Op], origins: dict[Tensor, Tensor]) -> list[Op]:
    """Functions on one device pass widened tensors to each other, so an alternative must too."""
    missing = [t for t in chosen.inputs if t in origins and origins[t] not in chosen.inputs]
    before = [conversion(tensor, origins[tensor]) for tensor in missing]
    after = [conversion(origins[tensor], tensor) for tensor in chosen.outputs if tensor in origins]
    return [*before, *ops, *after]
