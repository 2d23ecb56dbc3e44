"""Identical devices can swap their work, at no cost."""

from dataclasses import replace

import numpy as np

from tac_opt.placement.problem import Placement, Problem
from tac_opt.placement.schedule import Lane


def in_order_of_use(problem: Problem, placed: Placement) -> Placement:
    """The same placement, in which interchangeable devices are numbered by their first ops."""
    firsts: dict[int, int] = {}
    for op, device in enumerate(problem.site_devices[placed.sites].tolist()):
        firsts.setdefault(device, op)
    new_devices, new_sites = np.arange(problem.device_count), np.arange(len(problem.site_devices))
    for devices in problem.interchangeable:
        by_use = sorted(devices, key=lambda device: firsts.get(device, problem.op_count))
        for old, new in zip(by_use, devices, strict=True):
            new_devices[old] = new
            new_sites[problem.site_devices == old] = np.flatnonzero(problem.site_devices == new)
    schedules = [
        replace(
            order, lanes=[Lane(int(new_devices[device]), group) for device, group in order.lanes]
        )
        for order in placed.schedules
    ]
    return Placement(new_sites[placed.sites], schedules)
