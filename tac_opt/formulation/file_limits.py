"""The limits on a plan that a single file is to enforce."""

from collections.abc import Iterator, Sequence

from tac_opt.backends.backend import Slot
from tac_opt.backends.registry import steered_devices
from tac_opt.formulation.candidates import CandidateTable
from tac_opt.formulation.request import Request
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.hardware import Hardware
from tac_opt.placement import CPU, Budget, Limit, PartitionCap


def file_limits(request: Request, flow: Dataflow, table: CandidateTable) -> Iterator[Limit]:
    """Those of each accelerator's backend."""
    backends = steered_devices(devices := request.devices)
    for number in range(CPU + 1, len(devices)):
        name = devices[number].name
        if obstacle := unusable(flow, devices, number):
            yield PartitionCap(f"what one file allows the {name} ({obstacle})", number, 0)
            continue
        sites = [n for n, site in enumerate(table.sites) if site.device == number]
        others = [n for n in range(len(table.sites)) if n not in sites]
        allowed = request.loaders, request.mark_kinds
        yield from backends[number].limits(
            Slot(devices[number], number, sites, others, flow, *allowed)
        )
        unseen = backends[number].unseen_subgraphs(flow.model)
        if uses := [(op, site) for n in unseen for op in flow.subgraphs[n] for site in sites]:
            limit = f"one file's limit on the subgraphs that use the {name}"
            yield Budget(limit, number, 0, [(1, uses)])


def unusable(flow: Dataflow, devices: Sequence[Hardware], number: int) -> str | None:
    """Why one file cannot give an accelerator any op of the model, if that is so."""
    backend = steered_devices(devices).get(number)
    return backend.obstacle(flow, devices[number]) if backend else "no mark steers it"
