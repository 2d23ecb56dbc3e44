"""Splits the saving over greedy among the places where the two plans differ."""

from collections import Counter

import numpy as np

from tac_opt.base.disjoint_sets import DisjointSets
from tac_opt.placement import Boundaries, Streaming
from tac_opt.planner.search import Found, carried_over
from tac_opt.schemas.explanation import Region


def regions(found: Found) -> list[Region]:
    """The savings add up to greedy's total less the plan's."""
    instance, placed, greedy = found.instance, found.best, found.baselines["greedy"]
    problem, theirs = instance.problem, carried_over(greedy, found.stored, instance).sites
    ops, term = np.arange(problem.op_count), Boundaries.of(problem)
    plain_costs = instance.candidates.plain_costs
    savings = plain_costs[ops, theirs] - problem.op_costs.paid(placed.sites)
    savings[np.isinf(savings)] = 0  # greedy's place for the op is gone with the clean-up
    differs = np.append((theirs != placed.sites) | (savings != 0), False)

    # Ops that share a tensor share its charges, so they belong to one region.
    sharing = DisjointSets[int]()
    ends = np.concatenate([list(enumerate(term.producers)) or term.reads[:0], term.reads])
    first_ends: dict[int, int] = {}
    for tensor, op in ends[differs[ends[:, 1]]].tolist():
        sharing.join(op, first_ends.setdefault(tensor, op))
    by_tensor = (term.paid(theirs) - term.paid(placed.sites)).sum(axis=1)
    np.add.at(savings, list(first_ends.values()), by_tensor[list(first_ends)])

    groups: dict[int, list[int]] = {}
    for op in np.flatnonzero(differs).tolist():
        groups.setdefault(sharing.root(op), []).append(op)
    places, names = instance.places(), [instance.devices[d].name for d in problem.site_devices]
    listed = []
    for members in groups.values():
        moves = Counter((names[theirs[op]], names[placed.sites[op]]) for op in members)
        pairs = (pair for pair, _ in moves.most_common())
        words = [f"{a} to {b}" if a != b else f"another form on the {a}" for a, b in pairs]
        saving = round(float(savings[members].sum()), 9)
        listed.append(Region(", ".join(words), [*{places[op]: 0 for op in members}], saving))
    if launches := greedy.parts["launches"] - placed.parts["launches"]:
        counts = f"{greedy.partitions.total()} to {placed.partitions.total()}"
        listed.append(Region(f"launches, from {counts}", [], round(launches, 9)))
    streamed = [
        sum(term.cost(plan)["transfers"] for term in priced.problem.find(Streaming))
        for priced, plan in ((found.stored, greedy), (instance, placed))
    ]
    if streamed[0] != streamed[1]:
        listed.append(Region("streamed weights", [], round(streamed[0] - streamed[1], 9)))
    if instance.op_map.changes:
        rest = greedy.total - placed.total - sum(region.saving for region in listed)
        stored_places = found.stored.flow.places()
        removed = [stored_places[op] for op in instance.op_map.removed]
        listed.append(Region("ops folded, merged or reshaped", removed, round(rest, 6)))
    return sorted(listed, key=lambda region: -region.saving)
