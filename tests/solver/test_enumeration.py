import math
from random import Random

import pytest

import tac_opt
from tac_opt.model import Model
from tac_opt.solver import cp_sat
from tac_opt.solver.cp_sat.launches import Layout
from testkit.graphs import Graph, random_graph, save
from testkit.oracle import Oracle, op_choices

THREE = {"profile": "tac", "devices": "GPU,NNAPI", "rewrites": False}


def filter_text(name, device):
    return f'tac_filters {{ op_filter {{ op_name_pattern: "^{name}$" device_type: {device} }} }}\n'


@pytest.fixture(params=["auto", "cp-sat"])
def solver(request):
    return request.param


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(400))
def test_the_plan_equals_enumeration(seed, solver, tmp_path):
    random = Random(seed)
    graph = random_graph(random, random.randint(2, 7))
    launch_costs = {d: random.choice([0, 0, 300, 40_000, 700_000]) for d in ("GPU", "NNAPI")}
    check_against_enumeration(graph, {}, launch_costs, random, solver, tmp_path)


@pytest.mark.slow
def test_plans_that_need_one_order_for_two_accelerators_equal_enumeration(
    solver, monkeypatch, tmp_path
):
    reached = set()

    def watched(*arguments):
        reached.add(seed)
        return Layout(*arguments)

    monkeypatch.setattr(cp_sat, "Layout", watched)
    for seed in range(60):
        random = Random(seed)
        launch_costs = {d: random.choice([300, 40_000, 700_000]) for d in ("GPU", "NNAPI")}
        check_against_enumeration(*crossing(random), launch_costs, random, solver, tmp_path)
    assert len(reached) >= 20


def crossing(random):
    """One branch goes from the GPU to NNAPI and another back, so no order suits both."""
    graph, held = Graph(), {}
    shape = random.choice([(1, 1), (150, 1), (150, 90)])
    for order in (["GPU", "NNAPI"], ["NNAPI", "GPU"]):
        x = graph.input(shape, random.choice(["float32", "int8"]))
        order.insert(random.randint(0, 2), None)
        for device in order:
            held |= {len(graph.subgraph.ops): {device}} if device else {}
            kind = random.choice(["ABS", "ADD", "MUL", "MAXIMUM"])
            x = graph.op(kind, x) if kind == "ABS" else graph.op(kind, x, x)
    graph.op("ABS", random.choice([op.outputs[0] for op in graph.subgraph.ops]))
    return graph.finish(), held


def check_against_enumeration(graph, held, launch_costs, random, solver, tmp_path):
    """Adds random caps, prices, filters and pins. `held` gives some ops' devices."""
    caps = {d: random.randint(0, 2) for d in ("GPU", "NNAPI") if random.random() < 0.4}
    io_device = random.choice(["CPU", "CPU", "GPU", "free"])
    download = random.choice([5, 5, 11])
    choices, filters, pins = [], "", []
    for index, op in enumerate(graph.ops):
        devices = random.choice([None] * 8 + [{"CPU"}, {"GPU", "NNAPI"}, {"NNAPI"}, {"GPU"}])
        devices = held.get(index, devices)
        choices.append([c for c in op_choices(op) if devices is None or c[0] in devices])
        if devices in ({"GPU"}, {"NNAPI"}):
            pins.append(f"index:{index}={min(devices)}")
        elif devices:
            filters += filter_text(op.name, "CPU" if "CPU" in devices else "OTHER")
    (tmp_path / "f.pbtxt").write_text(filters)
    overrides = {f"{device}.launch_cost": cost for device, cost in launch_costs.items()}
    settings = {
        "filters": tmp_path / "f.pbtxt",
        "pins": pins,
        "solver": solver,
        "max_partitions": caps,
        "io_device": io_device,
        "overrides": overrides | {"GPU.download_per_byte": download},
    }
    model = save(Model([graph]), tmp_path)
    oracle = Oracle(
        graph, launch_costs, caps, io_device, lambda source, _: download if source == "GPU" else 5
    )
    expected = oracle.optimum(choices)
    if expected == math.inf:
        with pytest.raises(tac_opt.InfeasibleError):
            tac_opt.solve(model, **THREE, **settings)
        return

    plan = tac_opt.solve(model, **THREE, **settings)
    assert plan.status == "optimal"
    assert plan.proved_by == "cp-sat" or solver == "auto"
    assert plan.cost.total == pytest.approx(expected, abs=1e-3)
    placement = [
        next(c for c in options if c[0] == op.device)
        for op, options in zip(plan.ops, choices, strict=True)
    ]
    assert oracle.total(placement) == pytest.approx(expected, abs=1e-3)
    partitions = {f.partition for f in plan.functions if f.device != "CPU"}
    assert (plan.cost.launches, len(partitions)) == oracle.launches(tuple(p[0] for p in placement))
    assert sum(plan.partitions.values()) == len(partitions)

    available = {port.id for port in plan.signatures[0].inputs}
    for function in plan.functions:
        assert available >= set(function.inputs)
        available |= set(function.outputs)
    assert available >= {port.id for port in plan.signatures[0].outputs}


def crossed_chains(folder):
    graph = Graph()
    for _ in range(2):
        graph.op("ABS", graph.op("ABS", graph.input([10])))
    return graph.save(folder)


def test_crossed_chains_need_three_partitions(solver, tmp_path):
    settings = THREE | {"solver": solver}
    pins = ["index:0=GPU", "index:1=NNAPI", "index:2=NNAPI", "index:3=GPU"]
    overrides = {"GPU.launch_cost": 100, "NNAPI.launch_cost": 7}
    plan = tac_opt.solve(crossed_chains(tmp_path), **settings, pins=pins, overrides=overrides)
    assert (plan.status, plan.partitions) == ("optimal", {"GPU": 1, "NNAPI": 2})
    assert plan.cost.launches == 114
    with pytest.raises(tac_opt.InfeasibleError, match="may have 1 partition"):
        tac_opt.solve(crossed_chains(tmp_path), **settings, pins=pins, max_partitions=1)


def test_a_tie_keeps_the_stored_type(solver, tmp_path):
    profile = tmp_path / "tie.toml"
    profile.write_text(
        "[devices.CPU]\nprices = [{ fixed = 10 }]\n[devices.DSP]\nspeedup = 2\nwidens = true\n"
    )
    plan = tac_opt.solve(save_int8_chain(tmp_path), profile=profile, solver=solver)
    assert {(op.device, op.inference_type) for op in plan.ops} == {("DSP", "QUANTIZED_INT8")}


def save_int8_chain(folder):
    graph = Graph()
    graph.op("ABS", graph.op("ABS", graph.op("ABS", graph.input([10], "int8"))))
    return graph.save(folder)
