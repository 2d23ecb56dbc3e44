"""The public pipeline workloads of Tarnawski et al. (NeurIPS 2020), as placement problems."""

import json
from graphlib import TopologicalSorter

import numpy as np
from ortools.sat.python import cp_model
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tac_opt.base import Clock
from tac_opt.placement import (
    Boundaries,
    OpCosts,
    PartitionCap,
    Problem,
    WeightMemory,
    Weights,
    score,
)
from tac_opt.placement.problem import Throughput
from tac_opt.placement.terms import Charge
from tac_opt.placement.weights import Item
from tac_opt.solver.optimize import optimize, period_problem
from tac_opt.solver.scaling import in_whole_steps

DECIMALS = 6  # of each price; the published periods have four


_UNTUNED_STEPS = 10**5  # with finer ones, OR-Tools 9.15's defaults "prove" a wrong period
PUBLISHED_PERIODS = {
    "layers_bert24": 17.7899,
    "layers_gnmt": 32.9107,
    "layers_resnet50": 33.7747,
    "layers_inceptionv3": 51.552,
    "ops_bert_l-3": 27.9186,
    "ops_bert_l-6": 29.5795,
    "ops_resnet50": 124.3488,
    "ops_bert_l-12": 147.4780,
}


def read_workload(path):
    return json.loads(path.read_text("utf-8"))


def merged_nodes(workload):
    """By node id, its op. A colour class is one op, with whatever lies between its nodes."""
    ids = {node["id"]: number for number, node in enumerate(workload["nodes"])}
    arcs = [(ids[edge["sourceId"]], ids[edge["destId"]]) for edge in workload["edges"]]
    firsts = {}
    for number, node in enumerate(workload["nodes"]):
        if (colour := node.get("colorClass")) is not None:
            arcs += [(first := firsts.setdefault(colour, number), number), (number, first)]
    graph = coo_array((np.ones(len(arcs)), tuple(np.transpose(arcs))), (len(ids), len(ids)))
    count, groups = connected_components(graph, connection="strong")
    before = {group: set() for group in range(count)}
    for source, target in groups[np.array(arcs)].tolist():
        before[target] |= {source} - {target}
    ops = {group: op for op, group in enumerate(TopologicalSorter(before).static_order())}
    return {own: ops[groups[number]] for own, number in ids.items()}


def workload_problem(workload):
    """Their CPU holds one stage, so it is device 1 here, and the host runs nothing."""
    op_of, accelerators = merged_nodes(workload), range(2, 2 + workload["maxFPGAs"])
    count, devices = max(op_of.values()) + 1, np.arange(accelerators.stop)
    costs, sizes = np.zeros((count, len(devices))), np.zeros(count, np.int64)
    costs[:, 0] = np.inf
    for node in workload["nodes"]:
        op = op_of[node["id"]]
        costs[op, 1] += node["cpuLatency"]
        costs[op, 2:] += node["fpgaLatency"] if node["supportedOnFpga"] else np.inf
        sizes[op] += node["size"]

    edges = [e for e in workload["edges"] if op_of[e["sourceId"]] != op_of[e["destId"]]]
    moves = {edge["sourceId"]: round(edge["cost"], DECIMALS) for edge in edges}
    tensors = {source: number for number, source in enumerate(moves)}
    reads = sorted({(tensors[edge["sourceId"]], op_of[edge["destId"]]) for edge in edges})
    producers = np.array([op_of[source] for source in moves])
    predecessors = [set() for _ in range(count)]
    for tensor, reader in reads:
        predecessors[reader].add(int(producers[tensor]))
    # An accelerator pays once to receive a tensor, and once to send it to any number of others.
    everywhere = 2 ** len(devices) - 1
    charges = [
        Charge(False, sites) for d in accelerators for sites in (1 << d, everywhere ^ 1 << d)
    ]
    is_due = np.array([own for d in accelerators for own in (devices != d, devices == d)])
    prices = np.array([*moves.values()])[:, None, None] * is_due
    payers = np.broadcast_to(np.repeat(1 << np.array(accelerators), 2)[:, None], prices.shape)
    rows = np.arange(len(moves))
    terms = [
        OpCosts(costs.round(DECIMALS)),
        Boundaries(prices, rows, tuple(charges), producers, np.array(reads), 0, payers),
        *(PartitionCap("one stage", device, 1) for device in devices[1:].tolist()),
    ]
    for device in accelerators if sizes.sum() > workload["maxSizePerFPGA"] else ():
        items = [Item(size, [(op, device)]) for op, size in enumerate(sizes.tolist()) if size]
        terms.append(
            WeightMemory("memory", device, Weights(device, items), int(workload["maxSizePerFPGA"]))
        )
    everything = np.ones(costs.shape, bool)
    return Problem(
        devices,
        everything,
        ~everything,
        [range(count)],
        [sorted(own) for own in predecessors],
        tuple(terms),
        identical=(tuple(accelerators),),
        throughput=Throughput(),
    )


def solve_workload(workload):
    """By the product's search for the least period. The workloads define no latency."""
    problem = workload_problem(workload)
    periodic = period_problem(problem, in_whole_steps(problem))
    return optimize(periodic, [score(periodic, problem.host_sites)], Clock(), presolve=True)


def untuned_period(workload, seconds):
    """A plain model, with CP-SAT's defaults on two workers; None if it is not proved in time.

    A Boolean says that a node is in a stage or an earlier one, and one stage is the CPU's.
    """
    model, nodes, stages = cp_model.CpModel(), workload["nodes"], range(workload["maxFPGAs"] + 1)
    by = {n["id"]: [0, *(model.new_bool_var("") for _ in stages[1:]), 1] for n in nodes}
    inside = {node: [own[k + 1] - own[k] for k in stages] for node, own in by.items()}
    colours, readers = {}, {}
    for node in nodes:
        first = colours.setdefault(node.get("colorClass", -1 - node["id"]), node["id"])
        for k in stages:
            model.add(inside[node["id"]][k] >= 0)
            model.add(by[node["id"]][k] == by[first][k])
    for edge in workload["edges"]:
        readers.setdefault((edge["sourceId"], edge["cost"]), []).append(edge["destId"])
        for k in stages[1:]:
            model.add_implication(by[edge["destId"]][k], by[edge["sourceId"]][k])

    def steps(price):
        return round(price * _UNTUNED_STEPS)

    period = model.new_int_var(0, sum(steps(node["cpuLatency"]) for node in nodes), "")
    is_cpu = [model.new_bool_var("") for _ in stages]
    model.add_exactly_one(is_cpu)
    for k in stages:
        moves = []
        for (source, cost), targets in readers.items():
            receives, sends = model.new_bool_var(""), model.new_bool_var("")
            for target in targets:
                model.add(receives >= inside[target][k] - inside[source][k])
                model.add(sends >= inside[source][k] - inside[target][k])
            moves.append(steps(cost) * (receives + sends))
        on_cpu, on_accelerator = (
            sum(steps(node[key]) * inside[node["id"]][k] for node in nodes)
            for key in ("cpuLatency", "fpgaLatency")
        )
        size = sum(int(node["size"]) * inside[node["id"]][k] for node in nodes)
        model.add(on_cpu <= period).only_enforce_if(is_cpu[k])
        model.add(on_accelerator + sum(moves) <= period).only_enforce_if(~is_cpu[k])
        model.add(size <= int(workload["maxSizePerFPGA"])).only_enforce_if(~is_cpu[k])
    model.minimize(period)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.max_time_in_seconds = 2, seconds
    is_proved = solver.solve(model) == cp_model.OPTIMAL
    return solver.objective_value / _UNTUNED_STEPS if is_proved else None
