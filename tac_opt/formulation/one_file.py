"""The limits on a plan that a single file is to enforce."""

from collections.abc import Iterator, Sequence

import numpy as np

from tac_opt.backends.claims import npu_claims, steered_devices
from tac_opt.formulation.candidates import CandidateTable
from tac_opt.formulation.runtimes import Loaders
from tac_opt.graph.calls import UNDELEGATED
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.spec import Steering
from tac_opt.model import COMPOSITE, HOST_DTYPES, Model
from tac_opt.placement import CPU, Budget, Limit, PartitionCap, Together


def one_file_limits(
    flow: Dataflow,
    table: CandidateTable,
    devices: Sequence[Hardware],
    loaders: Loaders,
) -> Iterator[Limit]:
    ways = {number: way for way, number in steered_devices(devices).items()}
    for number in range(CPU + 1, len(devices)):
        name, way = devices[number].name, ways.get(number, "none")
        if obstacle := unusable(flow, devices, number):
            yield PartitionCap(f"what one file allows the {name} ({obstacle})", number, 0)
            continue
        sites = [n for n, site in enumerate(table.sites) if site.device == number]
        others = [n for n in range(len(table.sites)) if n not in sites]
        if way == "plugin" and "cpu_call" not in loaders.mark_kinds:
            claims = npu_claims(devices[number])
            used = [(op, site) for op in range(len(flow.ops)) for site in sites]
            kept = [(n, site) for n, op in enumerate(flow.ops) if claims(op) for site in others]
            limit = f"the rule that, with no odml.cpu_call, the {name} takes all ops that it can"
            yield Budget(limit, number, 1, [(1, used), (1, kept)])
        if way == "gpu":
            yield PartitionCap(f"one file's single {name} partition", number, 1)
            if (runtime := loaders.needs_whole_gpu) and flow.ops:
                on_gpu = np.array([site.device == number for site in table.sites], np.int64)
                limit = f"{runtime.title}'s need to run all ops on the {name}, or none"
                yield Together(limit, None, [*range(len(flow.ops))], on_gpu)
            if loaders.rules_out_cpu and flow.ops:
                uses = [(0, site) for site in others]
                yield Budget("the container's backend_constraint", None, 0, [(1, uses)])
        ops = (op for n in unseen_subgraphs(flow.model, way) for op in flow.subgraphs[n])
        if uses := [(op, site) for op in ops for site in sites]:
            limit = f"one file's limit on the subgraphs that use the {name}"
            yield Budget(limit, number, 0, [(1, uses)])


def unseen_subgraphs(model: Model, way: Steering) -> list[int]:
    """Those in which a device that is steered this way can have no op."""
    if way == "gpu":
        return [n for n, graph in enumerate(model.subgraphs) if graph.name.startswith(UNDELEGATED)]
    if way == "plugin":
        composites = (op for _, op in model.all_ops() if op.type == COMPOSITE)
        return sorted({number for op in composites for number in op.called_subgraphs})
    return list(range(1, len(model.subgraphs)))


def unusable(flow: Dataflow, devices: Sequence[Hardware], number: int) -> str | None:
    """Why one file cannot give an accelerator any op of the model, if that is so."""
    steered = steered_devices(devices)
    if number not in steered.values():
        return "no mark steers it"
    if number != steered.get("gpu"):
        return None
    # LiteRT also counts text, lists and the handles that a call returns as dynamic.
    unsized = (t for op in flow.ops if op.inputs for t in op.outputs if t.dtype in HOST_DTYPES)
    if any(unsized) or any(tensor.dynamic for tensor in flow.activations):
        return "it fails on a file with a dynamic tensor"
    is_classic = (devices[number].spec.rule_set or "").lower() == "gpu-delegate"
    if not is_classic and any(t.is_variable for op in flow.ops for t in op.operands):
        return "LiteRT's CompiledModel loads no file with a variable tensor"
    return None
