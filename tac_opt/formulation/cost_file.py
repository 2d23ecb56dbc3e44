"""Ties a cost file to the model on which it was measured, and to a profile's devices."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tac_opt.backends.registry import backend_of_rules, toolchain_behind
from tac_opt.base import InputError, PathLike
from tac_opt.base.files import passing_chunks
from tac_opt.formulation.boundaries import STORED, WIDENED, Site
from tac_opt.graph.dataflow import Dataflow
from tac_opt.hardwares.conditions import Refusal
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.profile import Profile, elsewhere
from tac_opt.model import Model
from tac_opt.schemas.costs import COSTS_FORMAT, MAX_COSTS_BYTES, Costs, OpCost, OpFault
from tac_opt.schemas.json_files import load_json
from tac_opt.tflite.containers.opening import locate_model

MEASURE_AGAIN = "change or remove the op, and measure again"
Entry = TypeVar("Entry", OpCost, OpFault)


def file_sha256(path: PathLike) -> str:
    """Of the model alone, so that its costs hold inside a container and outside it."""
    data, digest = locate_model(path).data, hashlib.sha256()
    for chunk in passing_chunks(data):
        digest.update(chunk)
    return digest.hexdigest()


def load_costs(path: PathLike, model: PathLike) -> Costs:
    """Refuses a file that was measured on another model."""
    remedy = "it is plain JSON, without comments, as tac-opt measure writes it"
    costs = load_json(Costs, path, "cost file", COSTS_FORMAT, MAX_COSTS_BYTES, remedy)
    if costs.model_sha256.lower() != (actual := file_sha256(model)):
        raise InputError(
            f"{path}: measured on another model, {costs.model} (hash {costs.model_sha256[:12]}), "
            f"not on {model} ({actual[:12]}); run tac-opt measure on this one"
        )
    costs.devices = {name.upper(): device for name, device in costs.devices.items()}
    return costs


def check_profile(costs: Costs, path: PathLike | None, profile: Profile, name: PathLike) -> None:
    """Refuses costs that belong to another profile than the one that the user calls `name`."""
    if profile.unit != "us":
        raise InputError(f"--costs holds microseconds, but profile {name} counts in {profile.unit}")
    if absent := [device for device in costs.devices if device not in profile.devices]:
        raise InputError(
            f"{path}: has costs for {absent[0]}, which profile {name} lacks; "
            + (elsewhere(absent[0]) or "choose its profile with --profile")
        )
    for device, listed in costs.devices.items():
        if listed.tuned and listed.tuned.profile.lower() != profile.name.lower():
            raise InputError(
                f"{path}: corrects the prices of profile {listed.tuned.profile}, not "
                f"those of {profile.name}; choose that one with --profile"
            )
        asked = toolchain_behind(listed)
        expected = backend_of_rules(profile.devices[device]).toolchain
        if asked and expected and asked is not expected:
            raise InputError(
                f"{path}: its {device} is from {listed.source}, and that of profile "
                f"{name} is another maker's; choose its profile with --profile"
            )


@dataclass(frozen=True)
class Measured:
    """A cost file, tied to the request's ops and devices."""

    file: Costs
    by_op: dict[int, dict[Site, OpCost]]


def other_chips(costs: Costs, devices: list[Hardware]) -> list[str]:
    """Warnings for devices whose compiler was asked about another chip than the profile's."""
    asked = {name: listed.chip for name, listed in costs.devices.items() if listed.chip}
    return [
        f"the compiler judged the {device.name} of {asked[device.kind]}, but the profile prices "
        f"that of {device.spec.chip}"
        for device in devices
        if device.spec.chip
        and asked.get(device.kind, device.spec.chip).upper() != device.spec.chip.upper()
    ]


def model_failures(
    model: Model, devices: list[Hardware], costs: Costs | None = None
) -> dict[int, Refusal]:
    """Whether a compiler fails on the whole model, it knows better than the rules do."""
    found: dict[int, Refusal | None] = {}
    for number, device in enumerate(devices):
        listed = costs.devices.get(device.kind) if costs else None
        if listed is not None and listed.chip is not None:
            found[number] = Refusal(listed.failure, MEASURE_AGAIN) if listed.failure else None
        elif not device.is_cpu:
            found[number] = device.model_failure(model)
    return {number: failure for number, failure in found.items() if failure}


def tied_to_ops(
    costs: Costs, flow: Dataflow, devices: list[Hardware], path: PathLike | None
) -> Measured:
    """Finds the op and the site of each of the file's entries."""
    by_op: dict[int, dict[Site, OpCost]] = {}
    for device, kind in enumerate(hardware.kind for hardware in devices):
        entries = costs.devices[kind].ops if kind in costs.devices else []
        for number, entry in numbered(flow, entries, f"{path}: {kind}"):
            site = Site(device, WIDENED if entry.widened else STORED)
            by_op.setdefault(number, {})[site] = entry
    return Measured(costs, by_op)


def listed_faults(costs: Costs | None) -> dict[str, list[OpFault]]:
    """By device, the ops that the cost file lists as wrong there."""
    return {name: list(listed.faults) for name, listed in costs.devices.items()} if costs else {}


def numbered(flow: Dataflow, entries: Sequence[Entry], where: str) -> Iterator[tuple[int, Entry]]:
    """Each entry with its op's number, but for the subgraphs that --signature has emptied."""
    numbers = flow.numbers() if entries else {}
    left_out = {number for number, graph in enumerate(flow.model.subgraphs) if graph.is_empty}
    for entry in (listed for listed in entries if listed.subgraph not in left_out):
        if (number := numbers.get((entry.subgraph, entry.index))) is None:
            raise InputError(
                f"{where} lists op {entry.subgraph}:{entry.index}, which is not a placed op of "
                "the model; `tac-opt ops` lists them"
            )
        yield number, entry
