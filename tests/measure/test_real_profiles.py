"""Profiles made from the events of LiteRT's own profiler."""

from collections import Counter

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tac_opt.base.isolation import Worker
from tac_opt.measure.importer.imported import import_profile
from tac_opt.model import Model, Op, Tensor
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.true_shapes import read_sized_model
from testkit.benchmark_layout import as_proto, as_text
from testkit.graphs import Graph, save
from testkit.profiler_events import DELEGATE_KERNEL, OPERATOR, record
from tests.resources import real_model, real_model_names, require_gpu

pytestmark = pytest.mark.slow

# The ops of which XNNPACK always makes exactly one kernel, by how its name starts.
ONE_TO_ONE = {
    ("Convolution", "Fully Connected"): ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"),
    ("Sigmoid",): ("LOGISTIC",),
    ("Max Pooling",): ("MAX_POOL_2D",),
    ("Batch Matrix",): ("BATCH_MATMUL",),
}


@pytest.fixture(scope="module")
def worker():
    with Worker(120) as started:
        yield started


def imported(model, profile, device="CPU"):
    found = import_profile(model, profile, device)
    assert not [warning for warning in found.warnings if "not tied" in warning]
    return {(op.subgraph, op.index): op for op in found.devices[device].ops}


def calls_of(events):
    return [event for event in events if event.kind in (OPERATOR, DELEGATE_KERNEL)]


def check_every_layout(path, recording, saved):
    """The times add up to the first subgraph's events, and a builtin op's is its own events'."""
    model, runs = read_sized_model(path), recording.runs
    ops = {(subgraph, op.index): op for subgraph, op in model.all_ops()}
    total, by_place = 0, {}
    for event in (event for run in runs for event in calls_of(run)):
        op = ops.get((event.subgraph, event.number)) if event.kind == OPERATOR else None
        if op and op.is_weight_op:
            continue
        total += event.us / len(runs) * (event.subgraph == 0)
        if op and not op.called_subgraphs:
            by_place.setdefault((event.subgraph, event.number), []).append(event.us)
    rounding = len(calls_of(runs[0])) / 2
    layouts = [(as_proto(path, runs), 0.001), (as_text(path, runs), 1), (recording.summary, 1)]
    for content, step in layouts[: 1 if len(ops) > 1000 else None]:
        found = imported(model, saved(content))
        assert sum(op.us for op in found.values()) == pytest.approx(
            total, abs=step * (rounding + 1)
        )
        assert {e.subgraph for e in calls_of(runs[0])} <= {subgraph for subgraph, _ in found}
        for place, times in by_place.items():
            assert found[place].us == pytest.approx(np.mean(times), abs=step)
    return model


def delegated_in_order(path, model, events):
    """Each subgraph's delegated ops. The interpreter tells where the first's partitions end."""
    builtin = {(event.subgraph, event.number) for event in events if event.kind == OPERATOR}
    rest = [
        [op for op in g.ops if (n, op.index) not in builtin] for n, g in enumerate(model.subgraphs)
    ]
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    producers = {tensor.index: op for op in rest[0] for tensor in op.outputs}
    partitions = {}
    for node in interpreter._get_ops_details():
        pending = list(node["outputs"]) if node["op_name"] == "DELEGATE" else []
        for index in pending:
            if (op := producers.get(index)) and op not in partitions:
                partitions[op] = node["index"]
                pending += [tensor.index for tensor in op.operands]
    return [sorted(ops, key=lambda op: partitions.get(op, 0)) for ops in rest]


def check_kernels_land_on_their_ops(path, model, events, saved):
    """Gives each row a time of its own, and the kernels that only help an op no time."""
    events, ordered = calls_of(events), delegated_in_order(path, model, events)
    marks, expected = {}, {}
    for subgraph in {event.subgraph for event in events}:
        made = [e for e in events if e.kind == DELEGATE_KERNEL and e.subgraph == subgraph]
        for starts, types in ONE_TO_ONE.items():
            kernels = [event[:4] for event in made if event.tag.startswith(starts)]
            ops = [op for op in ordered[subgraph] if op.type in types]
            for row, op in zip(kernels, ops, strict=True):
                marks.setdefault(row, 1000 + len(marks))
                expected[subgraph, op.index] = row
    marked = [event._replace(us=marks.get(event[:4], 0)) for event in events]
    found, rows = imported(model, saved(as_proto(path, [marked]))), Counter()
    for place, row in expected.items():
        rows[row] += found[place].us - marks[row]
    assert rows == pytest.approx(dict.fromkeys(rows, 0), abs=0.01)


@pytest.mark.parametrize("xnnpack", [False, True], ids=["builtin", "xnnpack"])
@pytest.mark.parametrize("name", real_model_names(runnable=True))
def test_a_real_profile_imports(worker, saved, name, xnnpack):
    path = real_model(name)
    if name == "selfie_segmentation" and not xnnpack:
        with pytest.raises(RuntimeFailure):  # only XNNPACK has its custom op
            worker.call(record, path, xnnpack)
        return
    recording = worker.call(record, path, xnnpack)
    model = check_every_layout(path, recording, saved)
    if xnnpack:
        check_kernels_land_on_their_ops(path, model, recording.runs[0], saved)


def normalized(graph, x):
    """An op that neither XNNPACK nor the GPU takes."""
    return graph.op("LOCAL_RESPONSE_NORMALIZATION", x, radius=1, bias=1.0, alpha=1.0, beta=0.5)


def call(graph, kind, inputs, like, **options):
    outputs = tuple(Tensor(f"{kind}{len(graph.subgraph.ops)}", t.dtype, t.shape) for t in like)
    graph.subgraph.ops.append(Op(kind, tuple(inputs), outputs, options))
    return outputs


def looping_model():
    """Five turns of two partitions with equal kernels, between two more such partitions."""
    main, condition, body = graphs = [Graph(name) for name in ("main", "condition", "body")]
    (_, x), (count, _), (turn, y) = [(g.input([1], "int32"), g.input([1, 8, 8, 4])) for g in graphs]
    condition.op("LESS", count, condition.ints(5), dtype="bool")
    state = body.op("ADD", turn, body.ints(1)), body.conv(normalized(body, body.conv(y, 4)), 4)
    start = [main.subgraph.inputs[0], main.conv(x, 4)]
    last = call(main, "WHILE", start, state, cond_subgraph_index=1, body_subgraph_index=2)[1]
    result = main.op("LOGISTIC", main.conv(last, 4))
    return Model([main.finish(result), condition.finish(), body.finish(*state)])


def branching_model():
    main, then, otherwise = graphs = [Graph(name) for name in ("main", "then", "else")]
    x, y, z = [graph.input([1, 8, 8, 4]) for graph in graphs]
    then.conv(y, 4)
    otherwise.op("LOGISTIC", normalized(otherwise, otherwise.conv(z, 4)))
    inputs = [main.input([1], "bool"), x]
    main.conv(call(main, "IF", inputs, [x], then_subgraph_index=1, else_subgraph_index=2)[0], 4)
    return Model([graph.finish() for graph in graphs])


def composite_model():
    """Two composites share a body, which holds another."""
    main, outer, inner = graphs = [Graph(name) for name in ("main", "outer", "inner")]
    x, y, z = [graph.input([1, 8, 8, 4]) for graph in graphs]

    def composite(graph, x, body):
        options = {"name": b"test.block", "decomposition_subgraph_index": body}
        options["composite_attributes"] = (0, 0, 1, 0, 0, 36, 1)  # an empty flexbuffer map
        return call(graph, "STABLEHLO_COMPOSITE", [x], [x], **options)[0]

    normalized(inner, inner.op("LOGISTIC", z))
    outer.op("ABS", composite(outer, outer.conv(y, 4), 2))
    composite(main, main.conv(composite(main, x, 1), 4), 1)
    return Model([graph.finish() for graph in graphs])


@pytest.mark.parametrize("xnnpack", [False, True], ids=["builtin", "xnnpack"])
@pytest.mark.parametrize("build", [looping_model, branching_model, composite_model])
def test_called_subgraphs_are_counted_once(worker, saved, tmp_path, build, xnnpack):
    path = save(build(), tmp_path)
    check_every_layout(path, worker.call(record, path, xnnpack), saved)


@pytest.mark.parametrize("xnnpack", [False, True], ids=["builtin", "xnnpack"])
def test_the_real_accelerator_keeps_one_partition(worker, saved, tmp_path, xnnpack):
    require_gpu()
    graph = Graph()
    x = graph.input([1, 4, 4, 4])
    for position in range(6):
        x = normalized(graph, x) if position == 3 else graph.conv(x, 4 + position)
    path = graph.save(tmp_path)
    (events,), summary = worker.call(record, path, xnnpack, True, 1)
    expected = [event.us for event in events if event.tag.startswith("convolution")]
    for content in (as_text(path, [events]), summary):
        found = imported(read_sized_model(path), saved(content), "GPU")
        assert [op.us for op in found.values()] == pytest.approx([*expected, None])
        assert [op.index for op in found.values() if op.refusal] == [3]
