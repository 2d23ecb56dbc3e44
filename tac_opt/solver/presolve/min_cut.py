"""Fixes whole regions of ops at once, by one minimum cut for each site (Kovtun's method).

The cut decides between a site and "anywhere else", with each op's cheapest other candidate and free
moves among the other sites. Ops that take the site even so take it in an optimum. It works at any
width of graph, but only around tensors that cost the same to move between any two sites.
"""

import numpy as np

from tac_opt.base import Array
from tac_opt.placement import Boundaries
from tac_opt.solver.state import SearchState

WORTH_A_CUT = 500  # ops with a choice
_MOST_SITES = 36  # a set of them shares 64 bits with the number of a row of prices
_UNCUTTABLE = 2**61


def fix_regions(state: SearchState) -> None:
    """Drops the other candidates of the ops that are sure to take a site."""
    problem, term = state.problem, Boundaries.of(state.problem)
    site_count = len(problem.site_devices)
    alive = np.vstack([problem.usable, np.arange(site_count) == term.caller_site])
    if (alive.sum(axis=1) > 1).sum() < WORTH_A_CUT or site_count > _MOST_SITES:
        return
    made = np.column_stack([np.arange(len(term.producers)), term.producers])
    ends = np.vstack([term.reads, made])
    costs = np.vstack([problem.op_costs.prices, np.zeros(site_count)])
    prices = _uniform_prices(term, alive, ends)
    is_uniform = ~np.isnan(prices[ends[:, 0]])
    may_move = np.ones(len(alive), bool)
    may_move[ends[~is_uniform, 1]] = False
    for site in range(site_count):
        is_open = alive[:, site] & (alive.sum(axis=1) > 1) & may_move
        if is_open.any():
            others = np.where(alive & (np.arange(site_count) != site), costs, np.inf).min(axis=1)
            is_settled = np.isinf(others)
            gains = np.where(is_settled, np.inf, -np.inf)
            gains[is_open] = others[is_open] - costs[is_open, site]
            taken = _source_side(gains, ends[is_uniform], np.nan_to_num(prices)) & is_open
            alive[taken] = np.arange(site_count) == site
    state.keep_only(alive[:-1])


def _uniform_prices(term: Boundaries, alive: Array, ends: Array) -> Array:
    """By tensor: what it pays for each further site among its ops, or NaN if that varies."""
    sites = np.arange(alive.shape[1])
    masks = np.zeros(len(term.producers), np.int64)
    np.bitwise_or.at(masks, ends[:, 0], (alive @ (1 << sites))[ends[:, 1]])
    kinds, kind_of = np.unique(term.price_rows << len(sites) | masks, return_inverse=True)
    present = (kinds[:, None] >> sites & 1).astype(bool)
    prices = term.prices[kinds >> len(sites)] * present[:, None, :]  # [kind, charge, producer]
    triggers = term.triggers & present[:, None, :]  # [kind, charge, reader]
    is_shared = ((triggers.sum(axis=2) > 1) & prices.any(axis=2)).any(axis=1)
    moves = prices.transpose(0, 2, 1) @ triggers
    price = moves.max(axis=(1, 2), initial=0)
    apart = present[:, :, None] & present[:, None, :] & (sites[:, None] != sites)
    is_even = (moves == price[:, None, None] * apart).all(axis=(1, 2))
    return np.asarray(np.where(is_even & ~is_shared, price, np.nan)[kind_of])


def _source_side(gains: Array, ends: Array, prices: Array) -> Array:
    """The set of ops with the most gain, less the price of each tensor that it splits."""
    from ortools.graph.python import max_flow

    ops, (tensors, members) = np.arange(len(gains)), ends.T
    source, sink = len(ops), len(ops) + 1
    # A gain beyond all of an op's prices decides alone, and more would only slow the flow.
    decisive = np.bincount(members, prices[tensors], len(ops)) + 1
    gains = np.clip(gains, -decisive, decisive)
    entries = sink + 1 + 2 * np.arange(len(prices))  # each tensor is an arc that all its ops share
    arcs: list[tuple[Array | int, Array | int, Array | float]] = [
        (source, ops, np.maximum(gains, 0)),
        (ops, sink, np.maximum(-gains, 0)),
        (members, entries[tensors], np.inf),
        (entries, entries + 1, prices),
        (entries[tensors] + 1, members, np.inf),
    ]
    flow = max_flow.SimpleMaxFlow()
    for tails, heads, sizes in (np.broadcast_arrays(*arc) for arc in arcs):
        flow.add_arcs_with_capacity(tails, heads, np.minimum(sizes, _UNCUTTABLE).astype(np.int64))
    side = np.zeros(sink + 1 + 2 * len(prices), bool)
    if flow.solve(source, sink) == flow.OPTIMAL:
        side[flow.get_source_side_min_cut()] = True
    return side[: len(ops)]
