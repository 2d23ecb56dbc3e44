"""What may make a plan wrong for its user: absent chips and kernels, and too little memory."""

from collections.abc import Iterator

from tac_opt.base import first_few, plural, printable, shorten
from tac_opt.base.text import size
from tac_opt.formulation.boundaries import Site
from tac_opt.formulation.instance import Instance
from tac_opt.graph.extraction import weight_bytes
from tac_opt.hardwares.compiled import compiled_for
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.scratch import table_bytes
from tac_opt.hardwares.spec import HOST
from tac_opt.model import FLOAT
from tac_opt.placement import CPU
from tac_opt.planner.lowering.footprints import Footprints
from tac_opt.planner.lowering.raising import Function, ops_by_subgraph
from tac_opt.planner.lowering.state import Variable
from tac_opt.planner.search import Found
from tac_opt.schemas.plan import Plan, PlannedFunction

# The custom ops that LiteRT runs on the CPU: its own, and those of XNNPACK.
STOCK_CUSTOM_OPS = frozenset(
    "AudioSpectrogram Mfcc NumericVerify TFLite_Detection_PostProcess aeq.hadamard_rotation "
    "Convolution2DTransposeBias MaxPoolingWithArgmax2D MaxUnpooling2D moe "
    "odml.scaled_dot_product_attention".split()
)
_NAMED_OPS = 10


def plan_warnings(found: Found) -> list[str]:
    missing = [*_missing_chips(found.instance), *_missing_kernels(found)]
    return [*missing, *_mixed_threads(found), *_stopped_early(found)]


def _missing_chips(instance: Instance) -> Iterator[str]:
    by_kind: dict[str, list[int]] = {}
    for number, op in enumerate(instance.flow.ops):
        if compiled_for(op) and not any(device.lists(op) for device in instance.devices):
            by_kind.setdefault(op.kind, []).append(number)
    for first, *others in by_kind.values():
        op, profile = instance.flow.ops[first], instance.request.profile
        chip = compiled_for(op)
        assert chip is not None
        remedy = f"Pass --profile {chip.profile}" if chip.profile else ""
        if homes := [name for name, device in profile.devices.items() if device.lists(op)]:
            remedy = f"Add {homes[0]} to --devices"
        remedy = f"{remedy}, or solve" if remedy else "Solve"
        also = f", like {plural(len(others), 'other op')}," if others else ""
        names = ", ".join(device.name for device in instance.devices)
        yield (
            f"{instance.describe(first)}{also} is compiled for {chip.name} and runs only on "
            f"that chip, which is not among the devices ({names}). The plan cannot run on them, "
            f"and that op's place and price mean nothing. {remedy} the model as it was before it "
            "was compiled"
        )


def _missing_kernels(found: Found) -> Iterator[str]:
    """TFLite Micro has other kernels, and warnings of its own."""
    instance = found.instance
    if instance.devices[CPU].is_micro:
        return
    homes = instance.problem.site_devices[found.best.sites].tolist()
    custom = (
        op.kind
        for op, home in zip(instance.flow.ops, homes, strict=True)
        if op.type == "CUSTOM" and instance.devices[home].is_cpu and not compiled_for(op)
    )
    lacking = [kind for kind in dict.fromkeys(custom) if kind not in STOCK_CUSTOM_OPS]

    def named(noun: str, kinds: list[str]) -> str:
        names = first_few([printable(shorten(kind)) for kind in kinds], _NAMED_OPS)
        noun += "s" * (len(kinds) > 1)
        return f"stock LiteRT cannot run this model, which has the {noun} {names}"

    if flex := [kind for kind in lacking if kind.startswith("Flex")]:
        yield (
            f"{named('Flex op', flex)}. The app needs TensorFlow's Flex delegate (on Android, "
            "tensorflow-lite-select-tf-ops); or convert the model again with builtin ops only"
        )
    if others := [kind for kind in lacking if not kind.startswith("Flex")]:
        yield (
            f"{named('custom op', others)}. The app must register a kernel for each, with "
            "AddCustom, or use a runtime that does, as MediaPipe does for its own"
        )


def _mixed_threads(found: Found) -> Iterator[str]:
    instance, assumed = found.instance, found.instance.devices[CPU].spec.threads
    costs = instance.request.device_costs
    threads = costs[HOST].threads if HOST in costs else None
    if None in (threads, assumed) or threads == assumed:
        return
    on_cpu = (offered.by_site.get(Site(CPU)) for offered in instance.candidates.by_op)
    if estimated := sum(not candidate.measured for candidate in on_cpu if candidate):
        yield (
            f"the CPU was measured with {plural(threads or 0, 'thread')}, but the cost file lacks "
            f"{plural(estimated, 'op')}, which the profile prices for {assumed}; "
            f"measure with {plural(assumed or 0, 'thread')}"
        )


def _stopped_early(found: Found) -> Iterator[str]:
    if (precision := found.instance.request.precision) and precision.spans is None:
        yield "calibration was stopped, so no float op is narrowed; allow a longer --time-limit"


_SHOWN_FUNCTIONS = 3


def record_memory(
    instance: Instance, functions: list[Function], variables: list[Variable], plan: Plan
) -> None:
    """Fills in the bytes of the plan's functions, and adds the warnings."""
    footprints = Footprints(instance, ops_by_subgraph(instance.model, functions))
    devices = {device.name: device for device in instance.devices}
    for function, planned in zip(functions, plan.functions, strict=True):
        found = footprints.of(function, devices[function.device], variables)
        planned.weight_bytes, planned.activation_bytes, planned.scratch_bytes = found
    op_counts = {function.name: len(function.ops) for function in functions}
    for kind, device in {device.kind: device for device in instance.devices}.items():
        there = [function for function in plan.functions if plan.kind_of(function.device) == kind]
        placed = sum(len(function.ops) for function in there)
        calls = f", in {plural(len(there), 'call')}" if there else ""
        outcome = f"The plan runs {placed:,} of {plural(len(plan.ops), 'op')} there{calls}"
        plan.warnings += [f"{misfit}. {outcome}" for misfit in _misfits(instance, device)]
        plan.warnings += _passed_caps(device, there, op_counts)


def _misfits(instance: Instance, device: Hardware) -> Iterator[str]:
    """The ways in which the device has too little memory for the whole model."""
    model, spec = instance.model, device.spec
    if (most := spec.weight_memory) is not None:
        weights = weight_bytes(op for _, op in model.all_ops())
        if weights > most * spec.count:
            yield (
                f"the model does not fit the {device.kind}: it has {size(weights)} of weights, "
                f"and there is room for {size(most * spec.count)}"
            )
    if (most := spec.max_partition_bytes) is not None:
        ops = [instance.flow.ops[span.start : span.stop] for span in instance.flow.subgraphs]
        footprints, found = Footprints(instance, ops), []
        for number in {entry.subgraph for entry in model.entries()}:
            graph = model.subgraphs[number]
            function = Function(number, device.name, FLOAT, ops=ops[number])
            function.inputs, function.outputs = graph.inputs, graph.outputs
            found.append(footprints.of(function, device, []))
        if sum(whole := max(found, key=sum)) > most:
            scratch = f" and {size(whole.scratch)} of scratch space" * bool(whole.scratch)
            yield (
                f"the model does not fit the {device.kind} in one piece: it takes "
                f"{size(whole.weights)} of weights and {size(whole.activations)} of "
                f"activations{scratch}, and the cap is {size(most)}"
            )


def _passed_caps(
    device: Hardware, functions: list[PlannedFunction], op_counts: dict[str, int]
) -> Iterator[str]:
    """For what a cap on bytes leaves out."""
    if (most := device.spec.max_partition_bytes) is None:
        return
    for function in (function for function in functions if function.nbytes > most):
        yield (
            f"{function.name} takes {function.nbytes:,} bytes, above the cap of {most:,}, "
            "with the conversions or state that pass between functions; lower the cap"
        )
    if device.is_cpu and not device.is_micro:
        within = (function for function in functions if function.nbytes <= most)
        totals = {f.name: f.nbytes + table_bytes(op_counts[f.name]) for f in within}
        if near := [name for name, total in totals.items() if total > most]:
            yield (
                f"{first_few(near, _SHOWN_FUNCTIONS)} may not fit the cap of {most:,} bytes: with "
                f"LiteRT's own tables, which no cap counts, the largest may take "
                f"{size(max(totals.values()))}"
            )
