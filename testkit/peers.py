"""Other ways to solve the same problem. Each returns the optimum and the seconds of its search.

As a script, this reads a model and solves it with HiGHS: python -m testkit.peers MODEL
"""

import gc
import sys
import time
from itertools import pairwise

import numpy as np

from tac_opt.base import Clock
from tac_opt.placement import Boundaries, Problem
from tac_opt.runtime.true_shapes import read_sized_model
from tac_opt.solver.optimize import optimize
from testkit.problems import problem_of

THREE_DEVICES = {"profile": "tac", "devices": "GPU,NNAPI,CPU", "rewrites": False}


def highs(problem: Problem, presolve: bool = True) -> tuple[float, float]:
    """A MIP that shares nothing with `encode.py`, for no launches or limits. Building is not timed.

    A charge is paid in layers: each step up in its price is due if the producer is at a site that
    asks at least that much, and some reader needs the charge.
    """
    from scipy import optimize as scipy_optimize
    from scipy import sparse

    term, site_count = Boundaries.of(problem), len(problem.site_devices)
    usable = np.vstack([problem.usable, np.arange(site_count) == term.caller_site])
    costs = np.vstack([problem.op_costs.prices, np.zeros(site_count)])[usable].tolist()
    columns = np.cumsum(usable).reshape(usable.shape) - 1
    takes = [
        dict(zip(np.flatnonzero(u), own[u], strict=True))
        for own, u in zip(columns, usable, strict=True)
    ]
    rows = [[(column, 1) for column in own.values()] for own in takes]  # each sums to 1
    layers, triggers = {}, term.triggers
    for tensor, reader in term.reads.tolist():
        sources = takes[term.producers[tensor]]
        for charge, prices in enumerate(term.prices[term.price_rows[tensor]]):
            needs = [c for site, c in takes[reader].items() if triggers[charge, site]]
            for below, price in pairwise(sorted({0, *prices[list(sources)]}) if needs else ()):
                if (tensor, charge, price) not in layers:
                    layers[tensor, charge, price] = len(costs)
                    costs.append(price - below)
                dear = [column for site, column in sources.items() if prices[site] >= price]
                rows.append([*((c, 1) for c in dear + needs), (layers[tensor, charge, price], -1)])
    cells, factors = zip(*(entry for row in rows for entry in row), strict=True)
    matrix = sparse.csr_array((factors, cells, np.cumsum([0, *map(len, rows)])))
    least = np.where(np.arange(len(rows)) < len(takes), 1, -np.inf)
    start = time.perf_counter()
    result = scipy_optimize.milp(
        costs,
        integrality=1,
        bounds=(0, 1),
        constraints=(matrix, least, 1),
        options={"mip_rel_gap": 0, "presolve": presolve},
    )
    return float(np.rint(result.x) @ costs), time.perf_counter() - start


def min_cut(problem: Problem) -> tuple[float, float]:
    """For two devices, stored types and no launches. The source's side of the cut is the CPU."""
    from ortools.graph.python import max_flow

    start = time.perf_counter()
    term, costs = Boundaries.of(problem), problem.op_costs.prices
    source, count = problem.op_count, len(term.producers)  # the caller is on the CPU
    sink, ops = source + 1, np.arange(source)
    tensors, readers = term.reads.T
    arcs = [(source, ops, costs[:, 1]), (ops, sink, costs[:, 0])]
    for column, charge in enumerate(term.charges):
        nodes = sink + 1 + column * count + np.arange(count)
        to_accelerator = charge.reader_sites == 0b10
        prices = term.prices[term.price_rows, column, 0 if to_accelerator else 1]
        pair = [(term.producers, nodes, prices), (nodes[tensors], readers, np.inf)]
        arcs += pair if to_accelerator else [(head, tail, size) for tail, head, size in pair]
    flow = max_flow.SimpleMaxFlow()
    for tails, heads, sizes in (np.broadcast_arrays(*arc) for arc in arcs):
        flow.add_arcs_with_capacity(
            tails, heads, np.rint(np.minimum(sizes * 100, 1e14)).astype(int)
        )
    flow.solve(source, sink)
    return flow.optimal_flow() / 100, time.perf_counter() - start


def ours(problem: Problem, presolve: bool = True) -> tuple[float, float]:
    """Everything from the problem's arrays to a scored, proved placement is timed."""
    start = time.perf_counter()
    solution = optimize(problem, [], Clock(), presolve)
    assert solution.proved_by
    return solution.best.total, time.perf_counter() - start


if __name__ == "__main__":
    gc.set_threshold(2_000_000)  # as the command does
    print(highs(problem_of(read_sized_model(sys.argv[1]), **THREE_DEVICES))[0])
