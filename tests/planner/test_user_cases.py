import pytest

import tac_opt
from testkit import cases


@pytest.fixture
def solve(tmp_path):
    """The reports behind these cases are about the classic delegates."""
    return lambda case, **own: tac_opt.solve(case().save(tmp_path), **{"profile": "phone"} | own)


def devices(plan, kind):
    return [op.device for op in plan.ops if op.type == kind]


def test_the_one_partition_goes_to_the_heavy_ops(solve):
    plan = solve(cases.heavy_then_many_cheap, devices="GPU", max_partitions=1)
    assert devices(plan, "CONV_2D") == ["GPU"] * 3
    assert devices(plan, "RELU") == ["CPU"] * 8
    assert plan.baselines["delegate"].total > 2 * plan.cost.total


def test_scattered_convolutions_are_not_worth_their_launches(solve):
    plan = solve(cases.convolutions_between_refused_ops, profile="coral")
    assert plan.partitions == {"EDGETPU": 0}
    assert plan.baselines["greedy"].partitions == {"EDGETPU": 10}


def test_a_small_network_stays_on_the_cpu(solve):
    plan = solve(cases.small_int8_network)
    assert devices(plan, "CONV_2D") == ["CPU"] * 3
    assert "launch and transfer costs outweigh that gain" in plan.notes[0]


def test_copying_is_separate_from_computing(solve):
    plan = solve(cases.cheap_op_on_large_tensors)
    greedy = plan.baselines["greedy"]
    assert devices(plan, "ADD") == ["CPU"]
    assert greedy.ops < plan.cost.ops < greedy.transfers


def test_float16_weights_count_as_constant(solve):
    plan = solve(cases.float16_weights, devices="GPU")
    assert [(op.type, op.device) for op in plan.ops] == [("CONV_2D", "GPU")] * 3


def test_the_other_heads_stay_on_the_npu(solve):
    plan = solve(cases.detector_with_one_refused_head, profile="coral")
    assert devices(plan, "CONV_2D") == ["EDGETPU"] * 6
    assert plan.partitions == {"EDGETPU": 1}


def test_an_early_refused_op_does_not_end_the_npus_share(solve):
    plan = solve(cases.one_early_refused_op, profile="coral")
    assert devices(plan, "CONV_2D")[1:] == ["EDGETPU"] * 4
    assert "the EDGETPU refuses it: no LEAKY_RELU kernel" in plan.ops[1].reason


def test_a_static_backbone_gets_its_own_gpu_file(solve, tmp_path):
    plan = solve(cases.reshape_to_a_computed_shape, output=tmp_path / "out")
    assert [(f.file, f.ops) for f in plan.functions] == [
        ("func_0_GPU_FLOAT.tflite", [0, 1, 2, 3]),
        ("func_1_CPU_FLOAT.tflite", [4]),
    ]
    assert any("1 dynamic tensor" in note and "'flat'" in note for note in plan.notes)
    assert plan.baselines["delegate"].total == plan.baselines["cpu"].total


def test_a_pin_holds(solve):
    assert devices(solve(cases.sum_that_overflows), "SUM") == ["GPU"]
    assert devices(solve(cases.sum_that_overflows, pins=["type:SUM=CPU"]), "SUM") == ["CPU"]


def test_a_cap_keeps_the_best_partitions(solve):
    plan = solve(cases.blocks_with_one_refused_op_each, devices="GPU", max_partitions=2)
    assert [len(f.ops) for f in plan.functions if f.device == "GPU"] == [5, 4]
