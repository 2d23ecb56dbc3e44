"""What else a stream could do with the devices: use one alone, all alone, or equal parts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array, Clock
from tac_opt.formulation.instance import Instance
from tac_opt.graph.extraction import weight_bytes, with_weight_ops
from tac_opt.placement import CPU, Score, score
from tac_opt.solver.optimize import optimize


class Placed(NamedTuple):
    instance: Instance
    score: Score


@dataclass(frozen=True)
class StreamBaselines:
    """Like the plan, each is on the form of the graph that suits it best."""

    alone: dict[int, Placed]  # by device, for the host and those that can run the whole model
    equal_weights: Placed

    @classmethod
    def of(cls, forms: Sequence[Instance], clock: Clock) -> "StreamBaselines":
        alone = {CPU: _best(Placed(f, score(f.problem, f.problem.host_sites)) for f in forms)}
        for number, device in enumerate(forms[0].devices[1:], 1):
            found = [placed for form in forms if (placed := _alone(form, number, clock))]
            if found or device.is_cpu:  # a further CPU can be the host of its own replica
                alone[number] = _best(found) if found else alone[CPU]
        return cls(alone, _best(_in_equal_parts(form) for form in forms))

    @property
    def single(self) -> Placed:
        return _best(self.alone.values())

    def placing(self, instance: Instance) -> list[Score]:
        """Those on that form."""
        every = (*self.alone.values(), self.equal_weights)
        return [placed.score for placed in every if placed.instance is instance]

    def changed_by(self, change: Callable[[Instance, Score], Score]) -> "StreamBaselines":
        def anew(placed: Placed) -> Placed:
            return Placed(placed.instance, change(*placed))

        alone = {device: anew(placed) for device, placed in self.alone.items()}
        return StreamBaselines(alone, anew(self.equal_weights))


def _best(placements: Iterable[Placed]) -> Placed:
    return min(placements, key=lambda placed: (not placed.score.feasible, placed.score.rank))


def _alone(form: Instance, device: int, clock: Clock) -> Placed | None:
    problem = form.problem
    allowed = problem.allowed & (problem.site_devices == device)
    only = replace(problem, allowed=allowed, throughput=None)
    if not only.usable.any(axis=1).all():
        return None
    start = score(only, _cheapest_sites(form, np.full(problem.op_count, device)))
    best = optimize(only, [start], clock, form.request.presolve).best
    return Placed(form, score(problem, best.sites, best.schedules)) if best else None


def _in_equal_parts(form: Instance) -> Placed:
    """An op goes to the part in which the middle of its weights lies."""
    devices = np.array(form.request.accelerators or range(len(form.devices)))
    sizes = np.array([weight_bytes(with_weight_ops([op])) for op in form.flow.ops], float)
    sizes = sizes if sizes.any() else np.ones(len(sizes))
    parts = (sizes.cumsum() - sizes / 2) * len(devices) // max(sizes.sum(), 1)
    wanted = devices[np.minimum(parts.astype(int), len(devices) - 1)]
    return Placed(form, score(form.problem, _cheapest_sites(form, wanted)))


def _cheapest_sites(form: Instance, devices: Array) -> Array:
    """Each op on its device, as stored if it can be. One that cannot go there stays on the host."""
    problem, ops = form.problem, np.arange(len(devices))
    there = problem.usable & (problem.site_devices == devices[:, None])
    cheapest = np.where(there, problem.op_costs.prices, np.inf).argmin(axis=1)
    sites = np.where(there[ops, devices], devices, cheapest)
    return np.where(there.any(axis=1), sites, problem.host_sites)
