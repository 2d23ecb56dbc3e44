"""Drops options that another option of the same op beats, whatever the other ops do."""

import numpy as np

from tac_opt.problem import Array, Problem

_PASSES = 2


def undominated(problem: Problem) -> Array:
    """[op, site]: options among which an optimum is sure to lie."""
    alive = problem.usable
    site_count = len(problem.site_devices)
    # [op, from, to]: what a switch costs by itself, and at most in launches and limits.
    with np.errstate(invalid="ignore"):
        direct = problem.costs[:, None, :] - problem.costs[:, :, None] + _launch_risk(problem)
    for budget in problem.budgets:
        for op, site in (use for _, uses in budget.items for use in uses):
            direct[op, :, site] = np.inf
    # On an exact tie only the later site goes, so two options never drop each other.
    threshold = np.where(np.tri(site_count, k=-1, dtype=bool), 0.5, -0.5)
    for _ in range(_PASSES):
        beaten = (direct + _boundary_risk(problem, alive) < threshold) & alive[:, None, :]
        if not (dropped := beaten.any(axis=2) & alive).any():
            break
        alive = alive & ~dropped
    return alive


def _launch_risk(problem: Problem) -> Array:
    """Moving one op within a fixed order can split its old partition and open one new one."""
    by_device = [np.inf if d.max_partitions is not None else d.launch_cost for d in problem.devices]
    devices = problem.site_devices
    launches = np.array(by_device)[devices]
    return np.where(devices[:, None] == devices, 0, launches[:, None] + launches)


def _boundary_risk(problem: Problem, alive: Array) -> Array:
    """[op, from, to]: the most that a switch can add in transfers and conversions."""
    site_count, (tensors, readers) = alive.shape[1], problem.reads.T
    alive = np.vstack([alive, np.arange(site_count) == problem.outside_site])
    triggers = problem.triggers  # [charge, site]

    def by_op(ops: Array, values: Array) -> Array:
        columns = [np.bincount(ops, column, len(alive)) for column in values.T]
        return np.array(columns, float).reshape(-1, len(alive)).T

    # As a reader, it may be the first to need a charge, at the dearest source.
    prices = problem.prices[problem.tariffs]
    dearest = (prices * alive[problem.producers][:, None, :]).max(axis=2)
    newly_due = triggers[:, None, :] & ~triggers[:, :, None]
    risk = by_op(readers, dearest[tensors]) @ newly_due.reshape(len(triggers), site_count**2)

    # As a producer, it changes the price of every charge that some reader might need.
    possible = np.zeros(dearest.shape)
    for charge, sites in enumerate(triggers):
        possible[tensors[(alive @ sites)[readers]], charge] = 1
    rises = np.maximum(problem.prices[:, :, None, :] - problem.prices[:, :, :, None], 0)
    rises = rises.reshape(*problem.prices.shape[:2], site_count**2)
    by_tensor = np.zeros((len(possible), site_count**2))
    for charge in range(len(triggers)):
        by_tensor += rises[problem.tariffs, charge] * possible[:, charge, None]
    risk += by_op(problem.producers, by_tensor)
    return np.asarray(risk[:-1].reshape(-1, site_count, site_count))
