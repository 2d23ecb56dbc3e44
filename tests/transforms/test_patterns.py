"""The matcher against brute force, and what the draft does with a match."""

from itertools import product
from random import Random

import numpy as np
import pytest

from tac_opt.graph.dataflow import trace
from tac_opt.graph.use_def import UseDef
from tac_opt.model import Model, Op, Quantization, Tensor
from tac_opt.transforms import cleanup
from tac_opt.transforms.passes.draft import Pass, fusion
from tac_opt.transforms.patterns import PREVIOUS, Chain, Node, OneOf, matches
from tac_opt.transforms.versions import make
from testkit.graphs import Graph

ARITIES = {"NEG": 1, "ADD": 2, "SUB": 2}
NEGATION = Node("NEG", PREVIOUS)


def number(value, dtype="float32", quantization=None):
    return Tensor.constant("number", np.array(value, dtype), quantization)


def is_constant(tensor):
    return tensor.is_constant


def found(pattern, graph, *outputs):
    main = graph.finish(*outputs)
    return list(matches(pattern, main.ops[-1], UseDef(main.ops, main.outputs)))


# Brute force


def random_graph(r):
    graph = Graph()
    pool = [number(1), number(2), graph.input([2]), graph.input([2])]
    for kind in r.choices([*ARITIES], k=r.randint(3, 7)):
        operands = [r.choice(r.choice([pool, pool[-2:], pool[-1:]])) for _ in range(ARITIES[kind])]
        pool.append(graph.op(kind, *operands, fused_activation_function=int(r.random() < 0.05)))
    return graph.finish(pool[-1], *r.sample(pool[4:], r.randint(0, 1)))


def random_node(r, depth):
    kind = r.choice([*ARITIES])
    operands = [random_pattern(r, depth - 1) for _ in range(ARITIES[kind])]
    types = ("ADD", "SUB") if kind != "NEG" and r.random() < 0.5 else kind
    return Node(types, *operands, shared=r.random() < 0.3)


def random_pattern(r, depth):
    if not depth or r.random() < 0.3:
        return r.choice(["x", "x", "y", "y", "z", "z", 1, is_constant])
    inner = random_pattern(r, depth - 1)
    node = random_node(r, depth)
    return r.choice([node, node, OneOf(node, inner), Chain(NEGATION, inner)])


def spellings(pattern, longest):
    """Every tree that it allows, as what must hold at each path of operand positions."""
    if isinstance(pattern, OneOf):
        return [tree for each in pattern.alternatives for tree in spellings(each, longest)]
    if isinstance(pattern, Chain):
        return [
            [((0,) * n, ("op", "NEG", False)) for n in range(length)]
            + [((0,) * n, ("once",)) for n in range(length + 1)]
            + [((0,) * length + path, demand) for path, demand in tree]
            for length in range(longest + 1)
            for tree in spellings(pattern.start, longest)
        ]
    if not isinstance(pattern, Node):
        return [[((), ("leaf", pattern))]]
    return [
        [((), ("op", kind, pattern.shared))]
        + [((at, *path), demand) for at, tree in enumerate(trees) for path, demand in tree]
        for kind in pattern.types
        for order in [pattern.operands, pattern.operands[::-1]][: 1 + (kind == "ADD")]
        for trees in product(*(spellings(operand, longest) for operand in order))
    ]


def laid_over(tree, last, graph):
    """The ops and names of a match, or None."""
    writers = {op.outputs[0]: op for op in graph.ops}

    def users(tensor):
        return {op for op in graph.ops if tensor in op.inputs} | ({tensor} & {*graph.outputs})

    ops, shared, names = set(), {last}, {}
    for path, (kind, *details) in tree:
        tensor = last.outputs[0]
        for position in path:
            tensor = writers[tensor].inputs[position]
        if kind == "op":
            op = writers.get(tensor)
            holds = op is not None and op.type == details[0] and not op.activation
            ops.add(op)
            shared.update([op] * details[1])
        elif kind == "once":
            holds = len(users(tensor)) == 1
        elif isinstance(leaf := details[0], str):
            holds = names.setdefault(leaf, tensor) is tensor
        else:
            holds = tensor.is_constant and (callable(leaf) or tensor.values() == leaf)
        if not holds:
            return None
    is_closed = all(users(op.outputs[0]) <= ops for op in ops - shared)
    return (frozenset(ops), frozenset(names.items())) if is_closed else None


@pytest.mark.parametrize("seed", range(10))
def test_it_finds_just_what_brute_force_does(seed):
    r, hits = Random(seed), 0
    for _ in range(150):
        graph, pattern = random_graph(r), random_node(r, r.randint(2, 3))
        uses = UseDef(graph.ops, graph.outputs)
        trees = spellings(pattern, sum(op.type == "NEG" for op in graph.ops))
        for op in graph.ops:
            actual = list(matches(pattern, op, uses))
            expected = {laid_over(tree, op, graph) for tree in trees} - {None}
            assert {(frozenset(m.ops), frozenset(m.tensors.items())) for m in actual} == expected
            assert all(m.ops[0] is op and len({*m.ops}) == len(m.ops) for m in actual)
            hits += any(len(match.ops) > 1 for match in actual)
    assert hits > 5


# Near misses

GATE = Node("MUL", "x", Node("LOGISTIC", Node("MUL", "x", 1.702)))


def gate(graph, factor=None, other=None, last="MUL", **options):
    x = graph.input([2])
    scaled = graph.op("MUL", factor or number(1.702), other or x, shape=[2], **options)
    return graph.op(last, graph.op("LOGISTIC", scaled), x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_operands_commute_and_a_number_is_taken_at_the_constants_precision(dtype):
    gate(graph := Graph(), number([1.702], dtype))
    (match,) = found(GATE, graph)
    assert match.ops == (*graph.subgraph.ops[::-1],)
    assert match.tensors == {"x": graph.subgraph.inputs[0]}


@pytest.mark.parametrize(
    "change",
    [
        lambda g: {"factor": number(1.7)},
        lambda g: {"factor": number([1.702, 1])},
        lambda g: {"factor": number(1, "int32")},
        lambda g: {"factor": number(1.702, quantization=Quantization.of(2))},
        lambda g: {"factor": g.input([1])},
        lambda g: {"other": g.input([2])},
        lambda g: {"last": "DIV"},
        lambda g: {"fused_activation_function": 1},
    ],
    ids="value vector integer scale computed tensor type activation".split(),
)
def test_a_near_miss_does_not_match(change):
    gate(graph := Graph(), **change(graph))
    assert not found(GATE, graph)


def test_an_inner_value_may_be_needed_elsewhere_only_if_it_is_shared():
    graph = Graph()
    inner = graph.op("ABS", graph.input([2]))
    result = graph.op("NEG", inner)
    assert found(Node("NEG", Node("ABS")), graph, result)
    assert not found(Node("NEG", Node("ABS")), graph, result, inner)
    assert found(Node("NEG", Node("ABS", shared=True)), graph, result, inner)


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 1), (1, 1), (2, 0), (2, 2)])
def test_a_malformed_op_does_not_match(inputs, outputs):
    x = Tensor("x", "float32", (2,))
    for operands in ((x,) * inputs, (x, None)):
        op = Op("ADD", operands, tuple(Tensor("y", "float32", (2,)) for _ in range(outputs)))
        assert not list(matches(Node("ADD", "x", "y"), op, UseDef([op])))


def test_a_chain_may_be_longer_than_the_stack_is_deep():
    graph = Graph()
    x = graph.op("ABS", graph.input([2]))
    for _ in range(5000):
        x = graph.op("NEG", x)
    (match,) = found(Node("NEG", Chain(NEGATION, Node("ABS"))), graph)
    assert len(match.ops) == 5001


# Fusing


@fusion(Node("ADD", "x", Node("NEG", "y")))
def subtract(draft, match):
    return [make("SUB", [match.tensors["x"], match.tensors["y"]], match.ops[0].outputs[0])]


@pytest.mark.parametrize(
    ("protected", "types", "carriers"),
    [
        ([], ["SUB", "SUB"], [0, 0, 1, 1]),
        ([0], ["NEG", "ADD", "SUB"], [0, 1, 2, 2]),
        ([3], ["SUB", "NEG", "ADD"], [0, 0, 1, 2]),
    ],
)
def test_fused_ops_go_into_the_last_and_protected_ones_stay(
    protected, types, carriers, monkeypatch
):
    monkeypatch.setattr(cleanup, "PASSES", [Pass("Subtract", subtract)])
    graph = Graph()
    x = y = graph.input([2])
    for _ in range(2):
        y = graph.op("ADD", graph.op("NEG", y), x)
    flow, op_map = cleanup.clean_up(trace(Model([graph.finish()])), protected, lambda _: None)
    assert [op.type for op in flow.ops] == types
    assert op_map.carriers == carriers
    assert [*op_map.changes.values()] == [("Subtract",)] * 2 * types.count("SUB")
