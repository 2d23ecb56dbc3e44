"""The optimizer on raw random problems: reductions against plain CP-SAT, and extreme prices."""

import itertools
import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from benchmarks import peers
from benchmarks.generated import generated_model
from tac_opt.formulation.instance import Inputs, prepare
from tac_opt.placement.terms import Budget
from tac_opt.placement.terms import Charge
from tac_opt.placement.problem import Problem
from tac_opt.placement.scoring import score
from tac_opt.solver import elimination, persistency
from tac_opt.base.clock import Clock
from tac_opt.solver.optimize import optimize
from tac_opt.solver.scaling import round_prices


def random_problem(random, op_count, price, limits=True):
    """Arbitrary sites, charges and prices, with ties, busy tensors and two subgraphs."""
    site_devices = np.array([0, 1, 2, *random.integers(0, 3, random.integers(0, 3))])
    site_count, split = len(site_devices), random.integers(0, op_count + 1)
    subgraphs = [range(split), range(split, op_count)]
    reads, predecessors = set(), []
    for ops in subgraphs:
        for op in ops:
            earlier = [*range(max(ops.start, op - 4), op), *[ops.start] * 2 * (op > ops.start)]
            tensors = set(random.choice([*earlier, op_count], 2).tolist())
            reads |= {(tensor, op) for tensor in tensors}
            if random.random() < 0.2:
                reads.add((op, op_count))
            predecessors.append(sorted(tensors - {op_count}))
    costs = price((op_count, site_count)) * random.choice([1, 10], (op_count, 1))
    costs[:, 1:][random.random((op_count, site_count - 1)) < 0.3] = np.inf
    masks = random.integers(1, 2**site_count, 4).tolist()
    limited = limits and random.random() < 0.5
    devices = [Device("CPU")] + [
        Device(
            name, float(price(())) * limited, random.choice([None, None, 1, 2]) if limited else None
        )
        for name in "AB"
    ]
    items = [(int(random.integers(1, 5)), [(op, 1), (op // 2, 2)]) for op in range(op_count)]
    return Problem(
        devices=tuple(devices),
        site_devices=site_devices,
        costs=costs,
        allowed=random.random(costs.shape) > 0.02,
        changed=random.random(costs.shape) < 0.3,
        subgraphs=subgraphs,
        predecessors=predecessors,
        outside_site=int(random.integers(0, 2)),
        producers=np.arange(op_count + 1),
        reads=np.array(sorted(reads)),
        charges=tuple(Charge(n % 2 == 0, mask) for n, mask in enumerate(masks)),
        tariffs=random.integers(0, 3, op_count + 1),
        prices=price((3, 4, site_count)) * (random.random((3, 4, site_count)) < 0.5),
        budgets=(Budget("memory", op_count, items),) if limited and random.random() < 0.3 else (),
    )


def with_even_moves(problem, random):
    """No limits, and most tensors cost one price between any two sites, as minimum cuts need."""
    count = len(problem.site_devices)
    prices = random.integers(0, 30, (3, 1, 1)) * (1.0 - np.eye(count))
    prices[2, 0, 1] += random.integers(0, 2) * 9
    return replace(
        problem,
        devices=tuple(Device(device.name) for device in problem.devices),
        budgets=(),
        charges=tuple(Charge(False, 1 << site) for site in range(count)),
        prices=prices,
    )


def summary(problem, solution):
    """The cost, and the number of changed ops, which breaks ties."""
    assert solution.proved
    if solution.best is None:
        return None
    assert solution.best.feasible
    return solution.best.total, problem.changed[range(problem.op_count), solution.best.sites].sum()


@pytest.mark.parametrize("batch", range(20))
def test_reductions_keep_the_optimum(batch, monkeypatch):
    # Small limits make small problems take the paths of large and of wide ones.
    monkeypatch.setattr(elimination, "_WORTH_A_ROUND", [1, 3, 40][batch % 3])
    monkeypatch.setattr(elimination, "_LARGEST_CELLS", [2**21, 30][batch % 2])
    monkeypatch.setattr(persistency, "WORTH_A_CUT", 0)
    for seed in range(100 * batch, 100 * batch + 100):
        random = np.random.default_rng(seed)

        def price(shape, random=random):
            return random.integers(0, 12, shape).astype(float)

        problem = random_problem(random, int(random.integers(1, 13)), price)
        if seed % 4 == 0:
            problem = with_even_moves(problem, random)
        reduced, plain = (optimize(problem, [], Clock(), reduce) for reduce in (True, False))
        assert summary(problem, reduced) == summary(problem, plain), seed


def exact_total(problem, sites):
    placed = score(problem, np.array(sites))
    launches = [problem.devices[d].launch_cost for own in placed.schedules for d in own.launches]
    prices = [
        *problem.costs[range(len(sites)), sites],
        *problem.paid(placed.sites).ravel(),
        *launches,
    ]
    return sum(Fraction(repr(float(p))) for p in prices) if placed.feasible else math.inf


@pytest.mark.parametrize(("least", "most"), [(-3, 9), (-9, 3), (0, 12), (5, 17), (-12, 17)])
def test_extreme_prices_neither_overflow_nor_fake_a_proof(least, most):
    proofs = 0
    for seed in range(25):
        random = np.random.default_rng(seed)

        def price(shape, random=random):
            values = random.integers(1, 999, shape) * 10.0 ** random.integers(
                least, most - 2, shape
            )
            return np.vectorize(lambda value: float(f"{value:.3g}"))(values)

        problem = random_problem(random, 4, price)
        problem = replace(problem, costs=round_prices(problem.costs))
        choices = [np.flatnonzero(row).tolist() for row in problem.usable]
        expected = min(
            (exact_total(problem, [*s]) for s in itertools.product(*choices)), default=math.inf
        )
        solution = optimize(problem, [], Clock())
        assert solution.lower_bound <= expected * (1 + 1e-15)
        if solution.proved and solution.best is not None:
            proofs += 1
            assert exact_total(problem, solution.best.sites.tolist()) == expected, seed
            # A known optimum caps the other prices, and so changes the resolution.
            again = optimize(problem, [solution.best], Clock())
            assert exact_total(problem, again.best.sites.tolist()) == expected, seed
    assert proofs >= (20 if most - least <= 12 else 1)


def test_highs_and_a_minimum_cut_agree_on_a_generated_model():
    inputs = Inputs(generated_model(1500))
    three = prepare(inputs, peers.THREE_DEVICES).problem
    two = prepare(inputs, peers.THREE_DEVICES | {"devices": "GPU"}).problem
    assert peers.ours(three)[0] == peers.highs(three)[0]
    assert peers.ours(two)[0] == peers.min_cut(two)[0]


def test_a_small_price_is_not_lost_beside_round_ones():
    problem = Problem(
        devices=(Device("CPU"), Device("GPU", launch_cost=0.004)),
        site_devices=np.array([0, 1]),
        costs=np.array([[1e6, 1e6]]),
        allowed=np.array([[True, True]]),
        changed=np.array([[True, False]]),  # so a tie would go to the GPU
        subgraphs=[range(1)],
        predecessors=[[]],
        outside_site=0,
        producers=np.zeros(0, int),
        reads=np.zeros((0, 2), int),
        charges=(),
        tariffs=np.zeros(0, int),
        prices=np.zeros((0, 0, 2)),
    )
    assert optimize(problem, [score(problem, np.array([0]))], Clock()).best.total == 1e6
