"""The placements that other tools would choose, priced by the same scorer as the optimum."""

import numpy as np

from tac_opt.formulation.instance import Instance
from tac_opt.placement import CPU, Score, score
from tac_opt.planner.baselines.delegate import delegate_sites
from tac_opt.planner.baselines.upstream import greedy_sites, pipeline_sites


def score_baselines(instance: Instance) -> dict[str, Score]:
    plain = instance.plain_problem
    greedy = greedy_sites(plain)
    return {
        "cpu": score(plain, np.full(plain.op_count, CPU)),
        "greedy": score(plain, greedy),
        "tac": score(instance.problem, pipeline_sites(instance, greedy)),
        "delegate": score(plain, delegate_sites(instance)),
    }
