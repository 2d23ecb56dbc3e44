"""The choice of marks, on graphs of plain numbers."""

from random import Random

import pytest

from tac_opt.backends.gpu.choosing import choose_marks
from tac_opt.backends.gpu.epochs import INPUT, Choice, Cost, Epochs, Graph, Node, Value
from testkit.epochs import fewest_fences, random_epoch_graph


def row(kinds, can_fence=True):
    """P is planned, c is claimed and u is not. Every claimed op could get another version."""
    hiding = {"c": Cost(0, 1, 1)}
    nodes = [Node((n,), kind != "u", kind == "P", hiding.get(kind)) for n, kind in enumerate(kinds)]
    copies = (1.0, True) if can_fence else ()
    return Graph(nodes, [Value(n, *copies) for n in range(INPUT, len(kinds))])


def runtime_groups(graph):
    """Epochs after epochs, as the runtime does it."""
    done, groups = set(), []
    while len(done) < len(graph.nodes):
        kind, group, size = None, set(), -1
        while len(group) > size:
            size = len(group)
            for number, node in enumerate(graph.nodes):
                needs = {graph.values[value].producer for value in node.reads} - {INPUT}
                if number not in done and needs <= done and kind in (None, node.claimed):
                    kind = node.claimed
                    done.add(number)
                    group.add(number)
        groups += [group] * kind
    return groups


@pytest.mark.parametrize("seed", range(5))
def test_epochs_are_the_runtimes_groups(seed):
    random = Random(seed)
    for _ in range(60):
        graph = random_epoch_graph(random, random.randint(1, 25))
        epochs = Epochs.of(graph, Choice(int(graph.nodes[0].claimed))).by_node
        claimed = sorted({epoch for epoch in epochs if epoch % 2})
        groups = [{n for n, own in enumerate(epochs) if own == epoch} for epoch in claimed]
        assert groups == runtime_groups(graph)


@pytest.mark.parametrize(
    ("kinds", "fences"),
    [
        ("PPP", 0),
        ("ccuPPPuc", 0),
        ("PPPc", 1),
        ("cPPPc", 2),
        ("cccuPPP", 1),  # a tie would be left to an unstable sort
        ("PPPcccccc", 3),
    ],
)
def test_a_row_gets_the_fewest_fences_and_no_other_mark(kinds, fences):
    assert choose_marks(row(kinds), int(kinds[0] != "u"), set()).cost[:3] == (0, 0, fences)


def test_versions_stand_in_where_no_fence_can():
    assert choose_marks(row("ccPPPc", can_fence=False), 1, set()).marks.hidden == {1, 5}
    assert choose_marks(row("ccPc"), 1, set()).marks.hidden == {0, 1, 3}
    assert choose_marks(row("cuc"), 1, set()).marks.hidden == {0, 2}


def test_there_is_no_answer_if_a_node_can_be_neither_fenced_nor_hidden():
    graph = row("PPc", can_fence=False)
    graph.nodes[2] = graph.nodes[2]._replace(hiding=None)
    assert choose_marks(graph, 1, set()) is None


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(5))
def test_every_plan_can_be_marked_and_no_mark_is_spare(seed):
    random = Random(seed)
    for _ in range(30):
        graph = random_epoch_graph(random, random.randint(1, 30))
        epochs = choose_marks(graph, int(graph.nodes[0].claimed), set())
        marks = epochs.marks
        assert epochs.follows_plan
        fewer = [Choice(marks.start, marks.hidden - {n}, marks.fences) for n in marks.hidden]
        for value in epochs.depths:
            kept = {key: count for key, count in marks.fences.items() if key[1] != value}
            fewer.append(Choice(marks.start, marks.hidden, kept))
        assert not any(Epochs.of(graph, own).follows_plan for own in fewer)


def test_one_fence_is_found_wherever_enumeration_finds_one():
    random, found = Random(1), 0
    for _ in range(200):
        graph = random_epoch_graph(random, random.randint(3, 9))
        if (least := fewest_fences(graph, 1)) is not None:
            assert choose_marks(graph, 1, set()).cost[:3] == (0, 0, least)
            found += least
    assert found > 10
