"""Other ways to solve the same problem. Each returns the optimum and the seconds of its search.

As a script, this reads a model and solves it with HiGHS: python -m benchmarks.peers MODEL
"""

import gc
import sys
import time
from dataclasses import replace

import numpy as np

from tac_opt.encode import Encoding
from tac_opt.formulation.instance import load_inputs, prepare
from tac_opt.placement.problem import Problem
from tac_opt.placement.scoring import score
from tac_opt.base.clock import Clock
from tac_opt.solver.optimize import optimize

THREE_DEVICES = {"profile": "tac", "devices": "GPU,NNAPI,CPU", "rewrites": False}


def highs(problem: Problem) -> tuple[float, float]:
    """The rows of `encode.py` as a MIP. Building them is not timed."""
    from scipy import optimize as scipy_optimize
    from scipy import sparse

    cents = replace(
        problem, costs=np.rint(problem.costs * 100), prices=np.rint(problem.prices * 100)
    )
    encoding = Encoding(cents)
    program, rows = encoding.program, [row.terms() for row in encoding.program.rows]
    if not rows:
        return ours(problem)[0], 0.0
    objective = np.zeros(len(program.upper_bounds))
    objective[list(program.objective.terms())] = list(program.objective.terms().values())
    entries = [factor for row in rows for factor in row.values()]
    layout = ([v for row in rows for v in row], np.cumsum([0, *map(len, rows)]))
    matrix = sparse.csr_array((entries, *layout), shape=(len(rows), len(objective)))
    start = time.perf_counter()
    result = scipy_optimize.milp(
        objective / 100,
        integrality=1,
        bounds=(0, program.upper_bounds),
        constraints=(matrix, [-row.offset for row in program.rows], np.inf),
        options={"mip_rel_gap": 0},
    )
    seconds = time.perf_counter() - start
    return score(problem, encoding.sites(np.rint(result.x).astype(int).tolist())).total, seconds


def min_cut(problem: Problem) -> tuple[float, float]:
    """For two devices, stored types and no launches. The source's side of the cut is the CPU."""
    from ortools.graph.python import max_flow

    start = time.perf_counter()
    source, count = problem.op_count, len(problem.producers)  # the caller is on the CPU
    sink, ops = source + 1, np.arange(source)
    tensors, readers = problem.reads.T
    arcs = [(source, ops, problem.costs[:, 1]), (ops, sink, problem.costs[:, 0])]
    for column, charge in enumerate(problem.charges):
        nodes = sink + 1 + column * count + np.arange(count)
        to_accelerator = charge.reader_sites == 0b10
        prices = problem.prices[problem.tariffs, column, 0 if to_accelerator else 1]
        pair = [(problem.producers, nodes, prices), (nodes[tensors], readers, np.inf)]
        arcs += pair if to_accelerator else [(head, tail, size) for tail, head, size in pair]
    flow = max_flow.SimpleMaxFlow()
    for tails, heads, sizes in (np.broadcast_arrays(*arc) for arc in arcs):
        flow.add_arcs_with_capacity(
            tails, heads, np.rint(np.minimum(sizes * 100, 1e14)).astype(int)
        )
    flow.solve(source, sink)
    return flow.optimal_flow() / 100, time.perf_counter() - start


def ours(problem: Problem, reduce: bool = True) -> tuple[float, float]:
    """Everything from the problem's arrays to a scored, proved placement is timed."""
    start = time.perf_counter()
    solution = optimize(problem, [], Clock(), reduce)
    assert solution.proved
    return solution.best.total, time.perf_counter() - start


if __name__ == "__main__":
    gc.set_threshold(2_000_000)  # as the command does
    print(highs(prepare(load_inputs(sys.argv[1], THREE_DEVICES), THREE_DEVICES).problem)[0])
