from tac_opt.graph.op_signature import form_key
from tac_opt.model import Quantization
from testkit.graphs import Graph


def test_keys_stay_as_cost_files_hold_them():
    graph = Graph()
    x = graph.conv(graph.input([1, 4, 4, 2], "int8"), 3, bias=False, padding=0)
    graph.subgraph.ops[0].inputs[1].quantization = Quantization.of([1, 2, 3])
    graph.op("TRANSPOSE", x, graph.ints(0, 2, 1, 3))
    assert list(map(form_key, graph.subgraph.ops)) == [
        "CONV_2D(int8[1,4,4,2] scaled, int8[3,3,3,2] by channel constant, -) "
        "-> int8[1,4,4,3] scaled stride_h=1 stride_w=1",
        "TRANSPOSE(int8[1,4,4,3] scaled, int32[4] =0,2,1,3) -> int8[1,4,4,3] scaled",
    ]
