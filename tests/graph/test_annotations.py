import numpy as np
import pytest

from tac_opt.graph.annotations import POOLED, SUNKEN, VALUE_PADDED, annotate
from tac_opt.model import Model, Op, Tensor
from testkit.graphs import Graph


@pytest.mark.parametrize(("is_assigned", "annotation"), [(False, POOLED), (True, VALUE_PADDED)])
def test_a_padding_is_pooled_unless_an_op_without_outputs_reads_it_too(is_assigned, annotation):
    graph, least = Graph(), Tensor.constant("least", np.float32([-np.inf]))
    border = Tensor.constant("border", np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    padded = graph.op("PADV2", graph.input([1, 6, 6, 4]), border, least, shape=[1, 8, 8, 4])
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1, "padding": 1}
    main = graph.finish(graph.op("MAX_POOL_2D", padded, shape=[1, 6, 6, 4], **window))
    if is_assigned:
        handle = Tensor("handle", "resource", ())
        main.ops += [Op("VAR_HANDLE", (), (handle,)), Op("ASSIGN_VARIABLE", (handle, padded), ())]
    annotate(Model([main]))
    assert padded.annotations == {annotation}


@pytest.mark.parametrize(("rows", "expected"), [(0, {POOLED}), (1, {VALUE_PADDED, SUNKEN})])
def test_a_pool_must_reach_past_the_padding_along_each_axis(rows, expected):
    graph = Graph()
    amounts = Tensor.constant("amounts", np.int32([[0, 0], [rows, 0], [1, 1], [0, 0]]))
    value = Tensor.constant("value", np.float32(-np.inf))
    padded = graph.op(
        "PADV2", graph.input([1, 1, 8, 4]), amounts, value, shape=[1, 1 + rows, 10, 4]
    )
    window = {"filter_height": 1, "filter_width": 3, "padding": 1}
    pooled = graph.op("MAX_POOL_2D", padded, shape=[1, 1 + rows, 8, 4], **window)
    annotate(Model([graph.finish()]))
    assert padded.annotations | pooled.annotations == expected
