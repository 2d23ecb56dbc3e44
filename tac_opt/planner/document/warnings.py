"""What may make a plan wrong for its user, though it could be made."""

from collections.abc import Iterator

from tac_opt.base import first_few, plural, printable, shorten
from tac_opt.formulation.instance import Instance
from tac_opt.hardwares.compiled import compiled_for
from tac_opt.hardwares.spec import HOST
from tac_opt.placement import CPU
from tac_opt.planner.search import Found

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
    measured = instance.request.measured
    threads = (
        measured.file.devices[HOST].threads if measured and HOST in measured.file.devices else None
    )
    if None in (threads, assumed) or threads == assumed:
        return
    on_cpu = (
        offered.by_site.get(instance.candidates.sites[CPU]) for offered in instance.candidates.by_op
    )
    if estimated := sum(
        1 for candidate in on_cpu if candidate is not None and not candidate.measured
    ):
        yield (
            f"the CPU was measured with {plural(threads or 0, 'thread')}, but the cost file lacks "
            f"{plural(estimated, 'op')}, which the profile prices for {assumed}; "
            f"measure with {plural(assumed or 0, 'thread')}"
        )


def _stopped_early(found: Found) -> Iterator[str]:
    if (precision := found.instance.request.precision) and precision.spans is None:
        yield "calibration was stopped, so no float op is narrowed; allow a longer --time-limit"
