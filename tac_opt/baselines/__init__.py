"""The placements that other tools would choose, priced by the same scorer as the optimum."""

import numpy as np

from tac_opt.baselines.delegate import delegate_sites
from tac_opt.baselines.upstream import greedy_sites, pipeline_sites
from tac_opt.formulation.case import Case
from tac_opt.problem import CPU, Score, score


def score_baselines(case: Case) -> dict[str, Score]:
    plain = case.plain_problem
    greedy = greedy_sites(plain)
    return {
        "cpu": score(plain, np.full(plain.op_count, CPU)),
        "greedy": score(plain, greedy),
        "tac": score(case.problem, pipeline_sites(case, greedy)),
        "delegate": score(plain, delegate_sites(case)),
    }
