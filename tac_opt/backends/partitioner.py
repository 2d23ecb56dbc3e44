"""A model of how LiteRT gives a delegate its ops, on a graph of plain numbers.

The runtime sorts the nodes into *epochs*, which alternate between nodes that the delegate claims
and nodes that it does not. Each node joins the first epoch of its kind in which its inputs are
ready, and the delegate gets the largest claimed epochs. Here claimed epochs are odd.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

Needs = Mapping[int, Iterable[int]]  # by node, in an order that runs: the nodes that it waits for


class Delegate(NamedTuple):
    claimed: set[int]
    most_groups: int


def next_epoch(ready: int, is_claimed: bool) -> int:
    """The epoch of a node whose last input is made in the epoch `ready`."""
    return ready | 1 if is_claimed else ready + (ready & 1)


def epochs_of(needs: Needs, claimed: Container[int]) -> dict[int, int]:
    """Each node's epoch. The first node decides which kind comes first."""
    epochs: dict[int, int] = {}
    start = int(next(iter(needs), None) in claimed)
    for node, earlier in needs.items():
        ready = start
        for other in earlier:
            if epochs[other] > ready:
                ready = epochs[other]
        epochs[node] = next_epoch(ready, node in claimed)
    return epochs


def delegate_in_turn(needs: Needs, delegates: Sequence[Delegate]) -> list[list[int]]:
    """The nodes that each delegate gets, of those that the ones before it have left."""
    taken: set[int] = set()
    shares: list[list[int]] = []
    epochs: dict[int, int] = {}
    groups: list[list[int]] = []
    for claimed, most_groups in delegates:
        if not (claimed := claimed - taken):
            shares.append([])
            continue
        needs = _with_groups_as_nodes(needs, epochs, groups) if groups else needs
        epochs = epochs_of(needs, claimed)
        by_epoch: dict[int, list[int]] = {}
        for node, epoch in epochs.items():
            if epoch & 1:
                by_epoch.setdefault(epoch, []).append(node)
        ranked = sorted(by_epoch, key=lambda epoch: (-len(by_epoch[epoch]), epoch))
        groups = [by_epoch[epoch] for epoch in ranked[:most_groups]]
        shares.append([node for group in groups for node in group])
        taken.update(shares[-1])
    return shares


def _with_groups_as_nodes(needs: Needs, epochs: dict[int, int], groups: list[list[int]]) -> Needs:
    """The runtime replaces each delegated group by one node, which later delegates cannot split."""
    node_of = {node: node for node in needs}
    node_of |= {node: group[0] for group in groups for node in group}
    merged: dict[int, list[int]] = {}
    for old in sorted(needs, key=epochs.__getitem__):
        node = node_of[old]
        merged.setdefault(node, []).extend([node_of[n] for n in needs[old] if node_of[n] != node])
    return merged
