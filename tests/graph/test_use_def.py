from tac_opt.graph.use_def import UseDef
from testkit.graphs import Graph


def test_an_op_that_reads_a_tensor_twice_is_one_use_and_the_caller_is_another():
    graph = Graph()
    x = graph.input([2])
    square = graph.op("MUL", x, x)
    main = graph.finish(square, graph.op("ADD", square, x))
    uses = UseDef(main.ops, main.outputs)
    assert [uses.producer(x), uses.producer(square)] == [None, main.ops[0]]
    assert uses.readers(x) == main.ops
    assert [uses.use_count(tensor) for tensor in (x, *main.outputs)] == [2, 2, 1]
