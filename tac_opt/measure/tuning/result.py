"""What tuning leaves: the winner's plan at the corrected prices, those prices, and the faults."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from tac_opt.base import Clock, InfeasibleError, TimeLimitError
from tac_opt.base.files import atomic_file
from tac_opt.formulation.instance import NOTHING_KNOWN, with_devices
from tac_opt.formulation.request import Request
from tac_opt.measure.tuning.prices import OVERHEADS, Factors, corrected
from tac_opt.measure.tuning.tuner import Attempt, Tuner
from tac_opt.placement import score
from tac_opt.planner.baselines import score_baselines
from tac_opt.planner.document.reasons import op_reasons
from tac_opt.planner.lowering.raising import raise_functions
from tac_opt.planner.marking import Marked, with_marks
from tac_opt.planner.pipeline import Outcome, materialize
from tac_opt.planner.resizing import search_resizable
from tac_opt.planner.search import Found, cost_of_one_file
from tac_opt.planner.variants import GraphVariants
from tac_opt.runtime.samples import save_arrays
from tac_opt.schemas.costs import Costs, DeviceCosts, TunedPrices
from tac_opt.schemas.stamp import Stamp, stamped
from tac_opt.schemas.tuning import Fault, Trial, Tuning
from tac_opt.solver.state import Solution
from tac_opt.tflite.writer import write_model

_LAST_SOLVE_SECONDS = 10
_SHOWN_AS = dict.fromkeys(OVERHEADS, "transfers") | {
    "launch": "launches",
    "conversion": "conversions",
}


def winning_outcome(
    tuner: Tuner, winner: Attempt, factors: Factors
) -> tuple[Outcome, float | None]:
    """Also what one file costs over separate ones. The solver only bounds what is still to gain."""
    clock, trial_file = Clock(_LAST_SOLVE_SECONDS), winner.trial_file
    request = replace(tuner.request, devices=corrected(tuner.request.devices, factors))
    best = _best_or_none(request, clock)
    variants = best.variants if best else GraphVariants.of(request, NOTHING_KNOWN)
    baselines = best.baselines if best else score_baselines(variants.stored)
    # A plan may have been found under other factors. A baseline has devices of its own.
    devices = trial_file.found.instance.devices if trial_file.baseline else tuner.request.devices
    instance = with_devices(trial_file.found.instance, corrected(devices, factors))
    placed = score(instance.problem, trial_file.found.best.sites, trial_file.found.best.schedules)
    # The file stays as it was timed. Only the prices of its marks are new.
    repriced = None if trial_file.baseline else with_marks(instance, placed)
    as_timed = replace(winner.outcome.file, marks=repriced.file.marks if repriced else [])
    raised = repriced.raised if repriced else raise_functions(instance, placed)
    marked = Marked(instance, placed := repriced.score if repriced else placed, raised, as_timed)
    bound = min(best.lower_bound if best else 0, placed.total)
    proof = best.solution.proved_by if best and bound >= placed.total else None
    solution, accuracy = Solution(placed, bound, proof), trial_file.found.accuracy
    found = Found(instance, solution, bound, variants, baselines, accuracy, marked=marked)
    outcome = materialize(found, op_reasons(found, clock))
    return outcome, cost_of_one_file(best, clock) if best else None


def _best_or_none(request: Request, clock: Clock) -> Found | None:
    try:
        return search_resizable(request, clock)
    except (InfeasibleError, TimeLimitError):
        return None


def tuned_costs(tuner: Tuner, factors: Factors, blank: Costs) -> Costs:
    """The request's cost file, or else the `blank` one, with what tuning has learnt."""
    request, source = tuner.request, f"tuned on {tuner.checker.target.name}"
    measured = request.measured
    devices = dict(measured.file.devices) if measured else {}
    priced = {price.device for price in factors}
    for device in corrected(request.devices, factors):
        if device.name not in priced and not tuner.bans.get(device.name):
            continue
        costs = devices.get(device.name) or DeviceCosts(source, [])
        costs = msgspec.structs.replace(costs, faults=tuner.bans.get(device.name, []))
        if device.name in priced:
            keys = {key: getattr(device.spec, key) for key in TunedPrices.__struct_fields__[1:]}
            costs.tuned = TunedPrices(request.profile.name, **keys)
        devices[device.name] = costs
    return msgspec.structs.replace(measured.file if measured else blank, devices=devices)


def write_faults(tuner: Tuner, files: Sequence[tuple[Path, Path]]) -> list[Fault]:
    """Each small model names its accelerators, so that `verify --on-devices` shows the fault."""
    faults, written = [], dict[tuple[str, ...], Fault]()
    for diagnosis in (
        diagnosis for attempt in tuner.attempts for diagnosis in attempt.diagnoses or ()
    ):
        faults.append(fault := diagnosis.fault)
        if earlier := written.get(key := (fault.kind, *fault.forms)):
            fault.file, fault.inputs = earlier.file, earlier.inputs
        elif diagnosis.piece and len(written) < len(files):
            written[key] = fault
            (model, feeds), paths = diagnosis.piece, files[len(written) - 1]
            stamp = Stamp(list(diagnosis.accelerators), [0], "us")
            with atomic_file(paths[0]) as file:
                write_model(replace(model, description=stamped("", stamp)), file)
            with atomic_file(paths[1]) as file:
                save_arrays(feeds[0].inputs, file)
            fault.file, fault.inputs = (
                str(path).encode(errors="replace").decode() for path in paths
            )
    return faults


def summarize(tuner: Tuner, winner: Attempt, factors: Factors, faults: list[Fault]) -> Tuning:
    checker, target = tuner.checker, tuner.checker.target
    trials = list(_trials(tuner, factors))
    return Tuning(
        target=target.name,
        target_flags=target.flags,
        system=tuner.system,
        gpu_precision="float16" if checker.float16 else "float32",
        tolerance=checker.tolerance,
        float16_emulated=any("GPU" in trial.accelerators for trial in trials)
        and checker.emulates_float16,
        checked=target.returns_outputs,
        winner=winner.name,
        ended=tuner.ending,
        error=str(tuner.error) if tuner.error else None,
        trials=trials,
        faults=faults,
        corrections=_corrections(tuner, factors),
    )


def _trials(tuner: Tuner, factors: Factors) -> Iterator[Trial]:
    is_checked = tuner.checker.target.returns_outputs
    for attempt, us in zip(tuner.attempts, tuner.measured(), strict=True):
        trial_file, spread = attempt.trial_file, attempt.timing.spread
        yield Trial(
            name=attempt.name,
            predicted=round(attempt.predicted, 3),
            measured=us and round(us, 3),
            correct=False if attempt.finding.fault else is_checked or None,
            corrected=round(sum(x * factors.get(p, 1) for p, x in trial_file.parts.items()), 3),
            spread=spread and round(spread, 4),
            batches=len(attempt.timing.batches),
            accelerators=attempt.outcome.file.asked_for,
            accelerated=attempt.outcome.plan.accelerated or 0,
            is_baseline=trial_file.baseline is not None,
            feasible=attempt.is_eligible,
            fault=attempt.finding.fault,
            problem=attempt.finding.detail or attempt.doubt,
        )


def _corrections(tuner: Tuner, factors: Factors) -> dict[str, dict[str, float]]:
    """Of the prices that the timed files paid, weighted by what they paid."""
    paid: dict[str, dict[str, list[float]]] = {}
    for attempt in (tried for tried in tuner.attempts if tried.timing.batches and factors):
        for price, part in attempt.trial_file.parts.items():
            kind = _SHOWN_AS.get(price.kind, "ops")
            sums = paid.setdefault(price.device, {}).setdefault(kind, [0.0, 0.0])
            sums[0], sums[1] = sums[0] + part * factors.get(price, 1), sums[1] + part
    return {
        device: {kind: float(f"{new / old:.3g}") for kind, (new, old) in by_kind.items()}
        for device, by_kind in paid.items()
    }
