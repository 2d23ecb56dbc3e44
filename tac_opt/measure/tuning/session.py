"""`tac-opt tune`, from a request and a target to the files that the user keeps."""

from dataclasses import replace
from pathlib import Path

from tac_opt.backends.registry import steered_devices
from tac_opt.backends.runtimes import COMPILED_MODEL
from tac_opt.base import Clock, InputError, TimeLimitError, printable, write_bytes
from tac_opt.base.errors import MismatchError, TargetError
from tac_opt.base.files import real_path
from tac_opt.base.isolation import Worker
from tac_opt.checking.checker import Checker
from tac_opt.checking.feeds import at_stored_sizes, draw_feeds
from tac_opt.export.deployment import deploy
from tac_opt.formulation.cost_file import file_sha256
from tac_opt.formulation.request import Request
from tac_opt.hardwares.conditions import Refusal
from tac_opt.measure.tuning.prices import corrected
from tac_opt.measure.tuning.result import summarize, tuned_costs, winning_outcome, write_faults
from tac_opt.measure.tuning.tuner import CALLS, Order, Tuner
from tac_opt.planner.pipeline import Outcome
from tac_opt.runtime.targets.target import Target
from tac_opt.schemas.costs import Costs
from tac_opt.schemas.json_files import to_json
from tac_opt.schemas.settings import Settings, device_names
from tac_opt.tflite.writer import model_bytes

_MAY_LOOP = "it may loop forever on these inputs, or need a longer --run-time-limit or --time-limit"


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
        tuning.costs_file = str(order.costs_file).encode(errors="replace").decode()
    outcome.plan.tuning = tuning
    return outcome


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
    cpu, *accelerators = request.devices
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
