"""All that a new fusion takes: a pattern, a check, a rewrite, and a place among the passes."""

import numpy as np

import tac_opt
from tac_opt.runtime.litert import CpuModel
from tac_opt.transforms import cleanup
from tac_opt.transforms.passes.draft import Pass, fusion
from tac_opt.transforms.patterns import Node
from tac_opt.transforms.versions import make
from testkit.graphs import Graph

EXP = Node("EXP", "x")


@fusion(Node("DIV", EXP, Node("SUM", EXP)))
def fuse_softmax(draft, match):
    (division, *_, total), x = match.ops, match.tensors["x"]
    if x.dtype != "float32" or total.integers(1) != [-1] or not total.options.get("keep_dims"):
        return None
    return [make("SOFTMAX", [x], division.outputs[0], beta=1.0)]


def test_three_ops_are_deployed_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(cleanup, "PASSES", [Pass("FuseSoftmax", fuse_softmax), *cleanup.PASSES])
    graph, file = Graph(), tmp_path / "fused.tflite"
    grown = graph.op("EXP", graph.input([4, 8]))
    graph.op("DIV", grown, graph.op("SUM", grown, graph.ints(-1), shape=[4, 1], keep_dims=True))
    model = graph.save(tmp_path)
    plan = tac_opt.solve(model, devices="CPU", deploy=file)
    assert [op.rewrite for op in plan.ops] == ["FuseSoftmax"] * 3
    assert [op.type for op in tac_opt.solve(file).ops] == ["SOFTMAX"]
    x = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    before, after = (CpuModel(path.read_bytes())([x])[0] for path in (model, file))
    np.testing.assert_allclose(after, before, rtol=1e-5)
