"""The placements that other tools would choose, priced by the same scorer as the optimum."""

from dataclasses import replace

from tac_opt.formulation.instance import Instance
from tac_opt.placement import Score, score
from tac_opt.placement.scoring import Violation
from tac_opt.planner.baselines.delegate import delegate_sites
from tac_opt.planner.baselines.upstream import greedy_sites, pipeline_sites


def score_baselines(instance: Instance) -> dict[str, Score]:
    plain = instance.plain_problem
    greedy = greedy_sites(plain)
    on_host = score(plain, plain.host_sites)
    if on_host.partitions:
        # The CPU has no price for a compiled op, so this one is shown with its chip's.
        on_host = replace(on_host, violations=[Violation("op support"), *on_host.violations])
    return {
        "cpu": on_host,
        "greedy": score(plain, greedy),
        "tac": score(instance.problem, pipeline_sites(instance, greedy)),
        "delegate": score(plain, delegate_sites(instance)),
    }
