"""The public pipeline workloads of Tarnawski et al. (NeurIPS 2020), as placement problems."""

import json
from graphlib import TopologicalSorter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tac_opt.placement import Boundaries, OpCosts, PartitionCap, Problem, WeightMemory, Weights
from tac_opt.placement.problem import Throughput
from tac_opt.placement.terms import Charge
from tac_opt.placement.weights import Item

DECIMALS = 6  # of each price; the published periods have four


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
