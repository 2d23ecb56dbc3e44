"""A seeded part of `benchmarks.differential`, and the fuzzer's own parts."""

from collections import Counter

import numpy as np
import pytest

import tac_opt
from tac_opt.graph.arena import overwritten_too_soon
from tac_opt.hardwares.support import read_rule_set
from tac_opt.model import Model, Signature, Tensor, by_name
from tac_opt.tflite.reader import read_model
from testkit.differential.generator import Case, random_case
from testkit.differential.shrinking import describe, shrink
from testkit.differential.trial import FLEET, WRONG, Bench, Verdict
from testkit.faulty_models import unwary_profile
from testkit.graphs import Graph
from tests.faults.test_gpu_rules import stored_case
from tests.resources import require_gpu

ONCE_WRONG = {
    "infinite bound": 5514013,
    "mask at rank 6": 5515506,
    "two slopes in one kernel": 5610313,
    "maximum at another scale": 5610508,
    "view of a fence": 5615816,
}


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 120), marks=pytest.mark.slow)], ids=str
)
def test_random_graphs_are_right_on_the_cpu_and_the_real_gpu(tmp_path, seeds):
    require_gpu()
    with Bench(tmp_path) as bench:
        verdicts = {seed: found for seed in seeds if (found := bench.verdict(random_case(seed)))}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict.fault} == {}
    assert sum(verdict.uses_device for verdict in verdicts.values()) >= 0.75 * len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize("seed", ONCE_WRONG.values(), ids=ONCE_WRONG)
def test_graphs_that_were_once_wrong(tmp_path, seed):
    require_gpu()
    with Bench(tmp_path) as bench:
        verdict = bench.verdict(random_case(seed))
    assert (verdict.fault, verdict.uses_device) == (None, True)


@pytest.mark.slow
def test_a_fleets_files_are_right_too(tmp_path):
    require_gpu()
    with Bench(tmp_path, **FLEET) as bench:
        verdicts = [found for seed in range(6) if (found := bench.verdict(random_case(seed)))]
    assert [verdict for verdict in verdicts if verdict.fault] == []
    assert any(verdict.uses_device for verdict in verdicts)


@pytest.mark.parametrize(
    "kinds_and_shapes",
    [
        [("MAXIMUM", [1], []), ("DIV", [1, 1], [1, 1])],
        [("DIV", [3], [3]), ("SUB", [2, 3], [3])],
        [("ATAN2", [3], [3])],
    ],
    ids=lambda ops: ops[0][0],
)
@pytest.mark.slow
def test_the_gpu_takes_no_op_of_constants_that_the_plan_keeps(tmp_path, kinds_and_shapes):
    require_gpu()
    graph = Graph()
    x, y = graph.input([4]), graph.input([4])
    product = graph.op("MUL", x, y)
    graph.op("ADD", product, x), graph.op("SUB", y, product)
    for kind, left, right in kinds_and_shapes:
        graph.op(kind, graph.weights(left), graph.weights(right))
    main = graph.finish()
    model = Model(
        [main], [Signature("main", 0, by_name(main.inputs, "in"), by_name(main.outputs, "out"))]
    )
    feeds = {tensor: graph.random.normal(size=4).astype("float32") for tensor in (x, y)}
    with Bench(tmp_path) as bench:
        assert bench.verdict(Case(model, feeds, False)) == Verdict(uses_device=True)


@pytest.mark.slow
def test_a_fleet_knows_that_the_gpu_takes_an_op_of_one_constant_twice(tmp_path):
    require_gpu()
    graph = Graph()
    graph.op("ATAN2", constant := graph.weights([8]), constant)
    graph.op("CEIL", x := graph.input([8]))
    main = graph.finish()
    ports = by_name(main.inputs, "in"), by_name(main.outputs, "out")
    feeds = {x: graph.random.normal(size=8).astype("float32")}
    with Bench(tmp_path, **FLEET) as bench:
        case = Case(Model([main], [Signature("main", 0, *ports)]), feeds, False)
        assert bench.verdict(case).fault is None


def test_the_graphs_hold_every_op_that_the_accelerator_is_given():
    made = Counter(op.type for seed in range(1200) for _, op in random_case(seed).model.all_ops())
    listed = {name for rule in read_rule_set("gpu-accelerator").rules for name in rule.ops or ()}
    # The interpreter's own kernels lack MediaPipe's ops.
    assert {name.partition(":")[0] for name in listed - made.keys()} == {"CUSTOM"}


def test_an_op_that_would_overwrite_a_view_in_use_is_found():
    graph = Graph()
    shared = graph.op("RESHAPE", graph.op("ABS", x := graph.input([4])), graph.ints(4))
    view = graph.op("RESHAPE", shared, graph.ints(4))
    result = graph.op("SUB", graph.op("ADD", view, x), shared)
    ops = graph.subgraph.ops
    assert overwritten_too_soon(ops, [x], [result]) == {ops[3]: view}
    assert overwritten_too_soon(ops[:4], [x], []) == {}


def test_a_seed_gives_the_same_graph():
    assert describe(random_case(5)) == describe(random_case(5)) != describe(random_case(6))


@pytest.mark.slow
def test_a_fault_is_found_and_shrunk_to_its_op(tmp_path):
    require_gpu()
    with Bench(tmp_path, profile=unwary_profile(tmp_path), rewrites=False) as bench:
        verdict = bench.verdict(case := stored_case("pow5"))
        assert verdict.fault == WRONG
        smallest, _ = shrink(bench, case, verdict)
    assert [op.type for _, op in smallest.model.all_ops()] == ["POW"]


@pytest.mark.parametrize("exponent", [-2, 2, 4])
def test_the_gpu_gets_no_whole_power(tmp_path, exponent):
    """A software GPU takes the base's magnitude, where a real one gives NaN."""
    graph, file = Graph(), tmp_path / "deployed.tflite"
    graph.op("POW", graph.input([8]), Tensor.constant("n", np.float32(exponent)))
    tac_opt.solve(graph.save(tmp_path), devices="GPU", pins=["index:0=GPU"], deploy=file)
    assert {op.type for _, op in read_model(file).all_ops()} <= {"MUL", "DIV"}


@pytest.mark.parametrize(
    ("windows", "channels", "is_apart"),
    [
        ([(1, 3), (1, 1)], 4, True),
        ([(3, 3), (2, 1)], 8, True),
        ([(3, 3), (1, 1)], 4, False),
        ([(1, 3), (3, 3)], 4, False),
        ([(1, 3), (1, 1)], 32, False),
    ],
)
def test_a_thin_convolution_along_one_axis_shares_no_kernel(tmp_path, windows, channels, is_apart):
    """Only a real GPU fuses them, so this looks at the file."""
    graph, file = Graph(), tmp_path / "deployed.tflite"
    x = graph.input([1, 6, 6, channels])
    for window in windows:
        weights, bias = graph.weights([channels, *window, channels]), graph.weights([channels])
        x = graph.op("TANH", graph.op("CONV_2D", x, weights, bias, stride_h=1, stride_w=1))
    tac_opt.solve(graph.save(tmp_path), devices="GPU", pins=["name:.=GPU"], deploy=file)
    types = [op.type for _, op in read_model(file).all_ops()]
    assert types == ["CONV_2D", "TANH", *["TILE"] * is_apart, "CONV_2D", "TANH"]
