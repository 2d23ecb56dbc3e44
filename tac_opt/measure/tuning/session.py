"""`tac-opt tune`, from a request and a target to the files that the user keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from tac_opt.backends.registry import steered_devices
from tac_opt.backends.runtimes import COMPILED_MODEL
from tac_opt.base import Clock, InfeasibleError, InputError, TimeLimitError, printable, write_bytes
from tac_opt.base.errors import MismatchError, TargetError
from tac_opt.base.files import atomic_file, real_path
from tac_opt.base.isolation import Worker
from tac_opt.base.text import amount, encodable
from tac_opt.checking.feeds import at_stored_sizes, draw_feeds
from tac_opt.checking.target_check import Checker
from tac_opt.export.deployment import deploy
from tac_opt.formulation.cost_file import file_sha256
from tac_opt.formulation.instance import NOTHING_KNOWN, with_devices
from tac_opt.formulation.request import Request
from tac_opt.hardwares.conditions import Refusal
from tac_opt.hardwares.hardware import thread_counts, with_threads
from tac_opt.measure.tuning.prices import OVERHEADS, Factors, corrected
from tac_opt.measure.tuning.tuner import CALLS, Attempt, Order, Tuner
from tac_opt.placement import score
from tac_opt.planner.baselines import score_baselines
from tac_opt.planner.document.notes import why_on_the_cpu
from tac_opt.planner.document.reasons import op_reasons
from tac_opt.planner.lowering.raising import raise_functions
from tac_opt.planner.marking import Marked, with_marks
from tac_opt.planner.pipeline import Outcome, materialize
from tac_opt.planner.precision import search_precisions
from tac_opt.planner.search import Found, cost_of_one_file
from tac_opt.planner.variants import GraphVariants
from tac_opt.runtime.samples import save_arrays
from tac_opt.runtime.targets.target import Target
from tac_opt.schemas.costs import Costs, DeviceCosts, TunedPrices
from tac_opt.schemas.json_files import to_json
from tac_opt.schemas.settings import Settings, device_names
from tac_opt.schemas.stamp import Stamp, stamped
from tac_opt.schemas.tuning import Fault, Trial, Tuning
from tac_opt.solver.state import Solution
from tac_opt.tflite.writer import model_bytes, write_model

_MAY_LOOP = "it may loop forever on these inputs, or need a longer --run-time-limit or --time-limit"
_LAST_SOLVE_SECONDS = 10
_SHOWN_AS = {"launch": "launches", "conversion": "conversions"}  # other overheads are transfers


def tune_on(
    checker: Checker, request: Request, settings: Settings, order: Order, clock: Clock
) -> Outcome:
    """If the target is lost after a file has proved right, that one is written all the same."""
    if order.timing and request.profile.unit != "us":
        raise InputError(
            f"tuning corrects microseconds, but profile {request.profile.name} counts in "
            f"{request.profile.unit}; choose another, or pass --no-timing"
        )
    target, stored = checker.target, request.flow.model
    clock.report(f"Looking at {target.name}")
    request = _on_target(request, target, settings)
    if order.timing:
        request = _to_be_corrected(request, checker.threads)
    asked = (model_bytes(stored), request.name, order.inputs, None, order.seed, CALLS)
    with Worker(target.patience.left, "the model", _MAY_LOOP) as worker:
        feeds = worker.call(draw_feeds, *asked)
    feeds = at_stored_sizes(stored, feeds, order.inputs)
    tuner = Tuner(request, checker, feeds, order, clock)
    try:
        tuner.run()
    finally:
        target.close()
    if (winner := tuner.winner) is None:
        raise _no_winner(tuner)
    clock.report("Deploying")
    factors = tuner.posterior().factors if any(tuner.measured()) else {}
    outcome, extra_cost = winning_outcome(tuner, winner, factors)
    deploy(outcome, order.file, bool(settings.get("compile")), extra_cost)
    tuning = summarize(tuner, winner, factors, write_faults(tuner, order.fault_files))
    shapes = {name: list(shape) for name, shape in settings.get("input_shapes", {}).items()}
    name, digest = printable(Path(order.model).name), file_sha256(order.model)
    blank = Costs(model=name, model_sha256=digest, input_shapes=shapes, devices={})
    if (costs := tuned_costs(tuner, factors, blank)).devices:
        real_path(order.costs_file).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(order.costs_file, to_json(costs).encode())
        tuning.costs_file = encodable(order.costs_file)
    outcome.plan.tuning = tuning
    if measured := _slower_trials(tuning):  # the fit only guesses which price is to blame
        guesses = why_on_the_cpu(outcome.found)
        outcome.plan.notes = [measured, *(n for n in outcome.plan.notes if n not in guesses)]
    return outcome


def _slower_trials(tuning: Tuning) -> str | None:
    """Why the winner uses no accelerator, if the times show that."""
    best, timed = tuning.best, [t for t in tuning.trials if t.measured and t.accelerated]
    if best.accelerated or not (timed and best.measured):
        return None
    rival = min(timed, key=lambda trial: trial.measured or 0)
    if (ratio := (rival.measured or 0) / best.measured) <= 1:
        return None
    return (
        f"All ops stay on the CPU: on {tuning.target}, the fastest file with an accelerator "
        f"({rival.name}) took {amount(ratio)} times as long."
    )


def _on_target(request: Request, target: Target, settings: Settings) -> Request:
    """Without the accelerators that the target lacks, unless the user has asked for them."""
    backends = steered_devices(request.devices)
    failures, warnings = dict(request.failures), list(request.warnings)
    for number, device in list(enumerate(request.devices))[1:]:
        lack: str | None = f"tuning runs only LiteRT's own GPU and NPU, not the {device.name}"
        if number in backends and COMPILED_MODEL in backends[number].runtimes:
            lack = target.lacks(backends[number].accelerator)
        if lack and device_names(settings):
            raise TargetError(f"--devices {device.name}: {lack}; leave it out, or change --target")
        if lack:
            failures[number] = Refusal(lack, "tune on another --target")
            warnings.append(f"the {device.name} is left out: {lack}")
    return replace(request, failures=failures, warnings=warnings)


def _to_be_corrected(request: Request, threads: int) -> Request:
    """A profile that cannot price those threads leaves their gain to the corrections."""
    can_price = len(thread_counts(request.devices[0])) > 1
    cpu, *accelerators = with_threads(request.devices, threads) if can_price else request.devices
    devices = corrected([cpu.with_spec(threads=threads), *accelerators], {})
    return replace(request, devices=devices, profile=request.profile.after_tuning())


def _no_winner(tuner: Tuner) -> BaseException:
    if tuner.ending == "interrupted":
        return KeyboardInterrupt()
    if tuner.ending == "time limit":
        return TimeLimitError(
            "time ran out before any file that meets the constraints had proved right; "
            "allow a longer --time-limit"
        )
    problems = [f"{a.name} {a.finding.detail}" for a in tuner.attempts if a.finding.fault]
    return tuner.error or MismatchError(
        f"no file that meets the constraints is right on {tuner.checker.target.name}: "
        + "; ".join(problems[-1:])
    )


def winning_outcome(
    tuner: Tuner, winner: Attempt, factors: Factors
) -> tuple[Outcome, float | None]:
    """Also what one file costs over separate ones. The solver only bounds what is still to gain."""
    clock, trial_file = Clock(_LAST_SOLVE_SECONDS), winner.trial_file
    request = replace(tuner.request, devices=corrected(tuner.request.devices, factors))
    try:
        best = search_precisions(request, clock)
    except (InfeasibleError, TimeLimitError):
        best = None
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
    found = replace(found, stock=best.stock if best else None)
    outcome = materialize(found, op_reasons(found, clock))
    return outcome, cost_of_one_file(best, clock) if best else None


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
    for diagnosis in (each for attempt in tuner.attempts for each in attempt.diagnoses or ()):
        faults.append(fault := diagnosis.fault)
        if earlier := written.get(key := (fault.kind, *fault.forms)):
            fault.file, fault.inputs = earlier.file, earlier.inputs
        elif diagnosis.piece and len(written) < len(files):
            written[key] = fault
            (model, feeds), paths = diagnosis.piece, files[len(written) - 1]
            stamp = Stamp(
                list(diagnosis.accelerators),
                [0],
                "us",
                "float16" if tuner.checker.float16 else "float32",
            )
            with atomic_file(paths[0]) as file:
                write_model(replace(model, description=stamped("", stamp)), file)
            with atomic_file(paths[1]) as file:
                save_arrays(feeds[0].inputs, file)
            fault.file, fault.inputs = map(encodable, paths)
    return faults


def summarize(tuner: Tuner, winner: Attempt, factors: Factors, faults: list[Fault]) -> Tuning:
    checker, target = tuner.checker, tuner.checker.target
    trials = list(_trials(tuner, factors))
    uses_gpu = any("GPU" in trial.accelerators for trial in trials)
    return Tuning(
        target=target.name,
        target_flags=target.flags,
        system=tuner.system,
        gpu_precision="float16" if checker.float16 else "float32",
        tolerance=checker.tolerance,
        float16_emulated=uses_gpu and checker.emulates_float16,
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
            form=trial_file.form,
        )


def _corrections(tuner: Tuner, factors: Factors) -> dict[str, dict[str, float]]:
    """Of the prices that the timed files paid, weighted by what they paid."""
    paid: dict[str, dict[str, list[float]]] = {}
    for attempt in (tried for tried in tuner.attempts if tried.timing.batches and factors):
        for price, part in attempt.trial_file.parts.items():
            kind = _SHOWN_AS.get(price.kind, "transfers" if price.kind in OVERHEADS else "ops")
            sums = paid.setdefault(price.device, {}).setdefault(kind, [0.0, 0.0])
            sums[0], sums[1] = sums[0] + part * factors.get(price, 1), sums[1] + part
    return {
        device: {kind: float(f"{new / old:.3g}") for kind, (new, old) in by_kind.items()}
        for device, by_kind in paid.items()
    }
