"""Splits the saving over greedy among the places where the two plans differ."""

from collections import Counter

import numpy as np

from tac_opt.explanation import Region
from tac_opt.planning.outcome import Outcome
from tac_opt.planning.search import on_folded_model


def regions(outcome: Outcome) -> list[Region]:
    """The savings add up to greedy's total less the plan's."""
    case, placed, greedy = outcome.case, outcome.placed, outcome.baselines["greedy"]
    problem, theirs = case.problem, on_folded_model(case, greedy).sites
    ops = np.arange(problem.op_count)
    savings = case.options.plain_costs[ops, theirs] - problem.costs[ops, placed.sites]
    differs = np.append((theirs != placed.sites) | (savings != 0), False)

    # Ops that share a tensor share its charges, so they belong to one region.
    parents = list(range(problem.op_count))

    def root(op: int) -> int:
        while parents[op] != op:
            parents[op] = parents[parents[op]]
            op = parents[op]
        return op

    ends = np.concatenate([list(enumerate(problem.producers)) or problem.reads[:0], problem.reads])
    first_ends: dict[int, int] = {}
    for tensor, op in ends[differs[ends[:, 1]]].tolist():
        parents[root(op)] = root(first_ends.setdefault(tensor, op))
    by_tensor = (problem.paid(theirs) - problem.paid(placed.sites)).sum(axis=1)
    np.add.at(savings, list(first_ends.values()), by_tensor[list(first_ends)])

    groups: dict[int, list[int]] = {}
    for op in np.flatnonzero(differs).tolist():
        groups.setdefault(root(op), []).append(op)
    places, names = case.flow.places(), [case.devices[d].name for d in problem.site_devices]
    found = []
    for members in groups.values():
        moves = Counter((names[theirs[op]], names[placed.sites[op]]) for op in members)
        words = [
            f"{a} to {b}" if a != b else f"another form on the {a}"
            for (a, b), _ in moves.most_common()
        ]
        saving = round(float(savings[members].sum()), 9)
        found.append(Region(", ".join(words), [places[op] for op in members], saving))
    if greedy.launches != placed.launches:
        counts = f"{greedy.partitions.total()} to {placed.partitions.total()}"
        found.append(
            Region(f"launches, from {counts}", [], round(greedy.launches - placed.launches, 9))
        )
    if case.folded is not None:
        rest = greedy.total - placed.total - sum(region.saving for region in found)
        found.append(Region("shape arithmetic folded", sorted(case.folded.removed), round(rest, 6)))
    return sorted(found, key=lambda region: -region.saving)
