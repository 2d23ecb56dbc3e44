"""The placements that other tools would choose, priced by the same scorer as the optimum."""

from dataclasses import replace
from functools import partial

import numpy as np

from tac_opt.formulation.instance import Instance
from tac_opt.placement import Score, score
from tac_opt.placement.scoring import Violation
from tac_opt.planner.baselines.delegate import delegate_sites
from tac_opt.planner.baselines.upstream import greedy_sites, pipeline_sites, with_upstream_rewrites


def score_baselines(instance: Instance) -> dict[str, Score]:
    plain, upstream = instance.plain_problem, with_upstream_rewrites(instance)
    uncut = partial(score, cuts=False)
    greedy = greedy_sites(plain)
    on_host = uncut(plain, plain.host_sites)
    if on_host.partitions:
        # The CPU has no price for a compiled op, so this one is shown with its chip's.
        on_host = replace(on_host, violations=[Violation("op support"), *on_host.violations])
    accelerators = instance.request.accelerators
    stacked = uncut(plain, delegate_sites(instance, accelerators))
    baselines = {
        "cpu": on_host,
        "greedy": uncut(plain, greedy),
        "tac": uncut(upstream.problem, pipeline_sites(upstream, greedy)),
        "delegate": stacked,
    }
    for device in accelerators:
        sites = stacked.sites if len(accelerators) == 1 else delegate_sites(instance, [device])
        alone = stacked if np.array_equal(sites, stacked.sites) else uncut(plain, sites)
        baselines[f"delegate:{instance.devices[device].name}"] = alone
    return baselines
