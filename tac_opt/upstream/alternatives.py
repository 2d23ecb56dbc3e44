"""The implementations of a function's interface that the solver did not choose."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tac_opt.formulation.boundaries import STORED, WIDENED, Site
from tac_opt.formulation.case import Case
from tac_opt.model import FLOAT, Op, Tensor
from tac_opt.planning.lowering import Lowering, conversion
from tac_opt.planning.raising import Function
from tac_opt.problem import CPU


def alternatives(case: Case, chosen: Function, origins: dict[Tensor, Tensor]) -> Iterator[Function]:
    """One for each other device and inference type that takes all of the function's ops."""
    seen = {chosen.name}
    for number, device in enumerate(case.devices if chosen.members else ()):
        for form in (STORED, WIDENED):
            sites = [_site(case, member, Site(number, form)) for member in chosen.members]
            if None in sites:
                continue
            offered = [site for site in sites if site is not None]
            kind = _inference_type(case, chosen.members, offered)
            other = replace(chosen, device=device.name, inference_type=kind)
            if other.name not in seen:
                seen.add(other.name)
                other.ops = _within_boundary(chosen, _lower(case, chosen.members, offered), origins)
                yield other


def _site(case: Case, member: int, wanted: Site) -> Site | None:
    """Where the op runs in that implementation, unless the device or a filter refuses it."""
    menu = case.options.menus[member]
    site = Site(wanted.device) if menu.inference_type == FLOAT else wanted
    is_allowed = case.problem.allowed[member, wanted.device]
    return site if is_allowed and site in menu.offers else None


def _inference_type(case: Case, members: list[int], sites: list[Site]) -> str:
    kept = (member for member, site in zip(members, sites, strict=True) if site.form == STORED)
    kinds = (case.options.menus[member].inference_type for member in kept)
    return next((kind for kind in kinds if kind != FLOAT), FLOAT)


def _lower(case: Case, members: list[int], sites: list[Site]) -> list[Op]:
    """With every other op on the CPU as stored, tensors enter and leave in their stored types."""
    placement = np.full(len(case.flow.ops), CPU)
    placement[members] = [case.options.sites.index(site) for site in sites]
    lowering = Lowering(case, placement)
    lowered = map(lowering.lower, members)
    return [op for each in lowered for op in (*each.host_before, *each.ops, *each.host_after)]


def _within_boundary(chosen: Function, ops: list[Op], origins: dict[Tensor, Tensor]) -> list[Op]:
    """Functions on one device pass widened tensors to each other, so an alternative must too."""
    missing = [t for t in chosen.inputs if t in origins and origins[t] not in chosen.inputs]
    before = [conversion(tensor, origins[tensor]) for tensor in missing]
    after = [conversion(origins[tensor], tensor) for tensor in chosen.outputs if tensor in origins]
    return [*before, *ops, *after]
