"""Brings a model, a profile and the user's constraints together into one `Problem`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tac_opt.constraints.pins import pin_rule
from tac_opt.constraints.rules import Rule, allowed_devices
from tac_opt.errors import InputError, suggest
from tac_opt.files import PathLike
from tac_opt.forms.narrow import Narrower, Range
from tac_opt.formulation.boundaries import floatless_devices, price_boundaries
from tac_opt.formulation.costs import Costs, load_costs, measurements
from tac_opt.formulation.memory import memory_budgets
from tac_opt.formulation.options import Freedoms, Menu, Options, list_options
from tac_opt.graph.dataflow import Dataflow, trace
from tac_opt.graph.shapes import read_sized_model
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.plugins import find_rewrite
from tac_opt.hardwares.profile import Profile, find_device, load_profile
from tac_opt.hardwares.spec import HOST
from tac_opt.model import Model, Op
from tac_opt.problem import CPU, Device, Problem
from tac_opt.rewrites.folding import Folded, fold_static_shapes
from tac_opt.settings import DEFAULT_PROFILE, Settings
from tac_opt.solver.scaling import round_price
from tac_opt.text import plural

if TYPE_CHECKING:
    from tac_opt.formulation.calibration import Calibration


@dataclass(frozen=True)
class Case:
    model: Model
    flow: Dataflow
    profile: Profile
    devices: list[Hardware]  # the CPU, then the accelerators in order of preference
    rules: list[Rule]
    options: Options
    problem: Problem
    warnings: list[str]
    costs: Costs | None
    freedoms: Freedoms
    calibration: Calibration | None
    max_error: float | None
    # If shape arithmetic was folded away, `model` is the folded one.
    folded: Folded | None = None
    unfolded: Case | None = None

    @property
    def stored(self) -> Case:
        """The case of the model as the file has it, which is what baselines place."""
        return self.unfolded or self

    @property
    def plain_problem(self) -> Problem:
        """The same problem with no op rewritten."""
        return replace(self.problem, costs=self.options.plain_costs)

    @cached_property
    def floatless_devices(self) -> frozenset[int]:
        return floatless_devices(self.devices)


@dataclass(frozen=True)
class Inputs:
    """What is read from files and calibrated once, however often a model is solved."""

    model: Model
    costs: Costs | None = None
    calibration: Calibration | None = None
    ranges: Mapping[tuple[int, int], Range] | None = None
    menus: Mapping[Op, Menu] = field(default_factory=dict)  # from an earlier case, and still valid


def load_inputs(path: PathLike, settings: Settings) -> Inputs:
    for key in settings.keys() - Settings.__optional_keys__:
        raise TypeError(f"unknown setting {key!r}; {suggest(key, Settings.__annotations__)}")
    shapes = {name: list(shape) for name, shape in settings.get("input_shapes", {}).items()}
    costs = None
    if (costs_path := settings.get("costs")) is not None:
        costs = load_costs(costs_path, path)
        if shapes and shapes != costs.input_shapes:
            raise InputError(
                f"{costs_path}: measured with other input shapes "
                f"({costs.input_shapes or 'the stored ones'}); measure again with --input-shape"
            )
        shapes = costs.input_shapes
    model, max_error = read_sized_model(path, shapes), settings.get("max_error")
    if max_error is not None and not 0 <= max_error < math.inf:
        raise InputError(
            f"--max-error: {max_error} is not a relative error from 0 up, such as 0.05"
        )
    if (data := settings.get("calibration")) is None:
        if max_error is not None:
            raise InputError("--max-error needs --calibration FILE.npz, the data to measure it on")
        return Inputs(model, costs)
    from tac_opt.formulation.calibration import Calibration

    calibration = Calibration(path, shapes, data)
    return Inputs(model, costs, calibration, calibration.ranges())


def prepare(inputs: Inputs, settings: Settings) -> Case:
    profile = _profile(settings, inputs.costs)
    case = _formulate(inputs, profile, settings)
    if settings.get("rewrites", True):
        selected = {case.flow.ops[op] for rule in case.rules for op in rule.selected}
        if (folded := fold_static_shapes(inputs.model, selected)) is not None:
            simpler = _formulate(replace(inputs, model=folded.model), profile, settings, folded)
            return replace(simpler, folded=folded, unfolded=case)
    return case


def _formulate(
    inputs: Inputs, profile: Profile, settings: Settings, folded: Folded | None = None
) -> Case:
    model, costs = inputs.model, inputs.costs
    devices = profile.select(device_names(settings))
    names = [device.name for device in devices]
    flow = trace(model)
    rules = read_rules(model, flow, names, settings)
    caps = _caps(settings.get("max_partitions"), devices)
    measured = {} if costs is None else measurements(costs, flow, names, settings["costs"], folded)
    freedoms = _freedoms(inputs, flow, devices, settings)
    options = list_options(flow.ops, devices, freedoms, measured, inputs.menus)

    io_device = settings.get("io_device", HOST)
    reads, outside_site = flow.reads, CPU
    if io_device.lower() == "free":
        inside = (reads[:, 1] != flow.outside) & (flow.producers[reads[:, 0]] != flow.outside)
        reads = reads[inside]
    else:
        outside_site = names.index(find_device(io_device, names, "--io-device"))

    site_devices = np.array([site.device for site in options.sites])
    tariffs = price_boundaries(flow.activations, options.sites, devices)
    problem = Problem(
        devices=tuple(
            Device(device.name, round_price(device.spec.launch_cost), caps[device.name])
            for device in devices
        ),
        site_devices=site_devices,
        costs=options.costs,
        allowed=allowed_devices(rules, len(flow.ops), len(devices))[:, site_devices],
        changed=options.changed,
        subgraphs=flow.subgraphs,
        predecessors=flow.predecessors,
        outside_site=outside_site,
        producers=flow.producers,
        reads=reads,
        charges=tariffs.charges,
        tariffs=tariffs.rows,
        prices=tariffs.prices,
        budgets=tuple(memory_budgets(flow.ops, options, devices)),
    )
    warnings = rule_warnings(rules, flow)
    if settings.get("filters") is not None and len(rules) == len(settings.get("pins", ())):
        warnings.append(f"{settings['filters']} holds no filter")
    return Case(
        model,
        flow,
        profile,
        devices,
        rules,
        options,
        problem,
        warnings,
        costs,
        freedoms,
        inputs.calibration,
        settings.get("max_error"),
    )


def _freedoms(
    inputs: Inputs, flow: Dataflow, devices: list[Hardware], settings: Settings
) -> Freedoms:
    retypes, narrower = not settings.get("keep_types"), None
    if retypes and inputs.ranges is not None:
        graphs = inputs.model.subgraphs
        ranges = {
            graphs[graph].tensors[index]: span for (graph, index), span in inputs.ranges.items()
        }
        value_identity = {name for device in devices for name in device.value_identity}
        measured = {name for device in devices for name in device.needs_statistics}
        narrower = Narrower(flow.ops, ranges, value_identity, measured)
    listed = [
        map(find_rewrite, d.spec.rewrites) if settings.get("rewrites", True) else ()
        for d in devices
    ]
    lossy = settings.get("lossy_rewrites", False)
    return Freedoms(
        retypes, narrower, [[r() for r in own if lossy or not r.lossy] for own in listed]
    )


def _profile(settings: Settings, costs: Costs | None) -> Profile:
    """The user's `--set` wins over measured values, which win over the profile's."""
    name, wanted = settings.get("profile", DEFAULT_PROFILE), device_names(settings) or ()
    overrides = settings.get("overrides") or {}
    if costs is None:
        return load_profile(name, overrides, wanted)
    profile = load_profile(name, wanted=wanted)
    if profile.unit != "us":
        raise InputError(f"--costs holds microseconds, but profile {name} counts in {profile.unit}")
    if absent := [device for device in costs.devices if device not in profile.devices]:
        raise InputError(
            f"{settings['costs']}: has costs for {absent[0]}, which profile {name} lacks; "
            "choose its profile with --profile"
        )
    fitted = {
        f"{device}.{key}": value
        for device, own in costs.devices.items()
        for key, value in own.overrides().items()
    }
    return load_profile(name, {**fitted, **overrides}, wanted)


def device_names(settings: Settings) -> list[str] | None:
    names = settings.get("devices")
    return names.split(",") if isinstance(names, str) else None if names is None else list(names)


def read_rules(model: Model, flow: Dataflow, devices: list[str], settings: Settings) -> list[Rule]:
    rules = []
    if (path := settings.get("filters")) is not None:
        # Protobuf is slow to import, and most runs have no filters.
        from tac_opt.constraints.filter_file import load_filters
        from tac_opt.constraints.filters import filter_rules

        filters = load_filters(path, settings.get("descriptor_set"))
        rules = filter_rules(filters, path, model, flow, len(devices))
    return rules + [pin_rule(pin, model, flow, devices) for pin in settings.get("pins", ())]


def rule_warnings(rules: list[Rule], flow: Dataflow) -> list[str]:
    warnings = []
    for rule in rules:
        if not rule.selected:
            warnings.append(f"{rule.label} selects nothing; `tac-opt ops` lists what there is")
        if rule.joined:
            warnings.append(
                f"{rule.label} matched inside a joined name (a;b) for "
                f"{plural(len(rule.joined), 'op')}, such as {flow.describe(rule.joined[0])}"
            )
        if rule.overruled and CPU not in rule.devices:
            warnings.append(
                f"{rule.label} asks for an accelerator, but a CPU filter wins for "
                f"{plural(len(rule.overruled), 'op')}, such as {flow.describe(rule.overruled[0])}"
            )
    return warnings


def _caps(asked: int | Mapping[str, int] | None, devices: list[Hardware]) -> dict[str, int | None]:
    caps = {device.name: device.spec.max_partitions for device in devices}
    by_name = {} if asked is None else dict(asked) if isinstance(asked, Mapping) else {"*": asked}
    for name, cap in sorted(by_name.items(), key=lambda item: item[0] != "*"):
        if not isinstance(cap, int) or cap < 0:
            raise InputError(f"--max-partitions: {cap!r} is not a whole number from 0 up")
        if name.upper() == HOST:
            raise InputError("--max-partitions: the CPU has no cap; name an accelerator")
        chosen = list(caps)[1:] if name == "*" else [find_device(name, caps, "--max-partitions")]
        caps.update(dict.fromkeys(chosen, cap))
    return caps
