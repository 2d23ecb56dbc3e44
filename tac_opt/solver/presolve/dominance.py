"""Drops candidates that another candidate of the same op beats, whatever the other ops do."""

import numpy as np

from tac_opt.base import Array
from tac_opt.placement import Boundaries, Problem, launch_costs
from tac_opt.placement.terms import launch_runs
from tac_opt.solver.state import SearchState

_PASSES = 2


def drop_dominated(state: SearchState) -> None:
    """Fewer candidates make the tables of the elimination smaller."""
    problem = state.problem
    alive, costs = problem.usable, problem.op_costs.prices
    site_count = len(problem.site_devices)
    # [op, from, to]: what a switch costs by itself, and at most in launches.
    with np.errstate(invalid="ignore"):
        direct = costs[:, None, :] - costs[:, :, None] + _launch_risk(problem)
    # On an exact tie only the later site goes, so two candidates never drop each other.
    threshold = np.where(np.tri(site_count, k=-1, dtype=bool), 0.5, -0.5)
    for _ in range(_PASSES):
        risk = direct + _boundary_risk(Boundaries.of(problem), alive)
        beaten = (risk < threshold) & alive[:, None, :]
        if not (dropped := beaten.any(axis=2) & alive).any():
            break
        alive = alive & ~dropped
    state.keep_only(alive)


def _launch_risk(problem: Problem) -> Array:
    """Moving one op within a fixed order can split its old partition and open one new one."""
    devices = problem.site_devices
    launches = launch_costs(problem)[devices]
    risk = np.where(devices[:, None] == devices, 0, launches[:, None] + launches)
    return np.asarray(launch_runs(problem)[:, None, None] * risk)


def _boundary_risk(term: Boundaries, alive: Array) -> Array:
    """[op, from, to]: the most that a switch can add in transfers and conversions."""
    site_count, (tensors, readers) = alive.shape[1], term.reads.T
    alive = np.vstack([alive, np.arange(site_count) == term.caller_site])
    triggers = term.triggers  # [charge, site]

    def by_op(ops: Array, values: Array) -> Array:
        columns = [np.bincount(ops, column, len(alive)) for column in values.T]
        return np.array(columns, float).reshape(-1, len(alive)).T

    # As a reader, it may be the first to need a charge, at the dearest source.
    prices = term.prices[term.price_rows]
    dearest = (prices * alive[term.producers][:, None, :]).max(axis=2)
    newly_due = triggers[:, None, :] & ~triggers[:, :, None]
    risk = by_op(readers, dearest[tensors]) @ newly_due.reshape(len(triggers), site_count**2)

    # As a producer, it changes the price of every charge that some reader might need.
    possible = np.zeros(dearest.shape)
    for charge, sites in enumerate(triggers):
        possible[tensors[(alive @ sites)[readers]], charge] = 1
    rises = np.maximum(term.prices[:, :, None, :] - term.prices[:, :, :, None], 0)
    rises = rises.reshape(*term.prices.shape[:2], site_count**2)
    by_tensor = np.zeros((len(possible), site_count**2))
    for charge in range(len(triggers)):
        by_tensor += rises[term.price_rows, charge] * possible[:, charge, None]
    risk += by_op(term.producers, by_tensor)
    return np.asarray(risk[:-1].reshape(-1, site_count, site_count))
