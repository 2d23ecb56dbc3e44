import tac_opt
from tac_opt.model import Buffer
from testkit.graphs import Graph, install_plugin


class Picky(tac_opt.Hardware):
    def refusal(self, op):
        is_known = bytes(op.custom_options.load()) == b"known"
        return None if is_known else tac_opt.Refusal("it lacks that mode")


def test_a_plugin_is_asked_about_each_custom_ops_options(tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, "tac_opt.hardwares", {"PICKY": f"{__name__}:Picky"})
    graph = Graph()
    x = graph.input([8])
    for options in (b"known", b"other", b"known"):
        x = graph.op("CUSTOM", x)
        op = graph.subgraph.ops[-1]
        op.custom_code, op.custom_options = "Mine", Buffer.of(options)
    overrides = {"PICKY.speedup": 10}
    plan = tac_opt.solve(graph.save(tmp_path), profile="tac", devices="PICKY", overrides=overrides)
    assert [op.device for op in plan.ops] == ["PICKY", "CPU", "PICKY"]
    assert "it lacks that mode" in plan.ops[1].reason
