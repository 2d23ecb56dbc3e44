"""What the terminal and the page say of a tuning."""

import shlex
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from tac_opt.base import amount, first_few, plural, shorten
from tac_opt.base.text import describe_places, percent
from tac_opt.report.story import describe_greedy
from tac_opt.report.style import plain, table, unit_name
from tac_opt.schemas.plan import Plan
from tac_opt.schemas.precision import FLOAT32_TOLERANCE, ROUNDED_TOLERANCE
from tac_opt.schemas.tuning import Fault, Trial, Tuning

_SHOWN_FAULTS = 6
_FEW_OPS = 8
_VERDICTS = {
    "wrong": "wrong",
    "overflow": "overflows",
    "failure": "fails",
    "crash": "crashes",
    "timeout": "hangs",
}
_ENDINGS = {
    "converged": "no other plan is likely to win",
    "trials": "it reached its limit on trials",
    "time limit": "it reached --time-limit",
    "interrupted": "it was interrupted",
    "lost": "the target was lost",
}


class TrialRow(NamedTuple):
    """A trial, with the text of its cells."""

    trial: Trial
    devices: str
    measured: str
    spread: str
    verdict: str
    widths: dict[str, float]  # of its bars, as shares of the longest


class TuningView(NamedTuple):
    """The parts of the report, which the terminal and the page lay out."""

    headline: str
    rows: list[TrialRow]
    method: list[str]
    faults: list[tuple[str, str | None]]  # each with the command that shows it


def tuning_view(tuning: Tuning) -> TuningView:
    """Puts a tuning into words."""
    faults = [(_fault(fault), _reproduction(tuning, fault)) for fault in tuning.faults]
    return TuningView(_winner(tuning), _rows(tuning), _method(tuning), faults)


def _winner(tuning: Tuning) -> str:
    best, baseline = tuning.best, tuning.best_baseline
    if best.measured is None:
        does = "are right" if best.correct else "run"
        return f"{best.name} wins, untimed: by the profile, it is the cheapest of those that {does}"
    took = f"{best.name} wins with {amount(best.measured)} µs"
    if best.is_baseline:
        return f"{took}: no right file that was tried beat this baseline beyond the noise"
    if baseline is None or tuning.gain is None:
        return f"{took}: no baseline is right and meets the constraints"
    return f"{took}: {percent(max(tuning.gain, 0))} below the best baseline, {baseline.name}"


def _rows(tuning: Tuning) -> list[TrialRow]:
    longest = max(max(trial.predicted, trial.measured or 0) for trial in tuning.trials) or 1

    def row(trial: Trial) -> TrialRow:
        devices = "+".join(trial.accelerators[:-1])
        verdict = _VERDICTS.get(trial.fault or "", "right" if trial.correct else "unchecked")
        verdict += ", wins" * (trial.name == tuning.winner) + ", ruled out" * (not trial.feasible)
        runs_on = f"{devices} {percent(trial.accelerated)}" if devices else "CPU"
        measured = "" if trial.measured is None else amount(trial.measured)
        spread = "" if trial.spread is None else f"{trial.spread:.1%}"
        widths = {"predicted": trial.predicted / longest}
        if trial.measured:
            widths["measured"] = trial.measured / longest
        return TrialRow(trial, runs_on, measured, spread, verdict, widths)

    return list(map(row, tuning.trials))


def _fault(fault: Fault) -> str:
    """Says where it is, what it does, and what was done about it."""
    ops = fault.places[0]
    if fault.forms:
        kinds = first_few([form.partition("(")[0] for form in fault.forms], 6)
        where = describe_places([(op.subgraph, op.index) for op in ops])
        name = f" {shorten(ops[-1].name, 40)!r}" if ops[-1].name else ""
        more = len(fault.places) - 1
        text = f"{kinds} (op{'s' * (len(ops) > 1)} {where}{name}"
        text += f", and {plural(more, 'more place')})" if more else ")"
    else:
        text = f"no fewer than all its {plural(len(ops), 'accelerated op')} fail alone; the file"
    remedy = {None: "", "CPU": " Kept on the CPU."}.get(fault.remedy, f" Mended by {fault.remedy}.")
    is_drift = fault.kind == "wrong" and len(fault.forms) > _FEW_OPS
    hint = " That may be rounding that adds up; see --gpu-precision and --tolerance." * is_drift
    return f"In {fault.trial}, {text} {fault.detail}.{remedy}{hint}"


def _reproduction(tuning: Tuning, fault: Fault) -> str | None:
    """The command that shows the fault on its small model."""
    if fault.file is None or fault.inputs is None:
        return None
    words = ["tac-opt", "verify", fault.file, fault.file, "--on-devices", "--inputs", fault.inputs]
    words += ["--gpu-precision", "float32"] * (tuning.gpu_precision == "float32")
    words += ["--tolerance", f"{tuning.tolerance}"] * (tuning.tolerance is not None)
    return shlex.join(words + tuning.target_flags)


def _method(tuning: Tuning) -> list[str]:
    """Sentences on what was checked and corrected, and on why tuning ended."""
    lines = [
        f"{trial.name} is the best plan {trial.form}." for trial in tuning.trials if trial.form
    ]
    lines += [f"{trial.name} {trial.problem}." for trial in tuning.trials if trial.problem]
    lines += [_comparison(tuning) if tuning.checked else not_checked(tuning.target)]
    lines += [describe_emulation(tuning.target, tuning.checked)] * tuning.float16_emulated
    if tuning.gpu_precision == "float32" and "GPU" in tuning.best.accelerators:
        lines.append("The app must set the GPU's precision to float32; its default is float16.")
    if tuning.corrections or tuning.ended != "converged":
        lines.append(f"Tuning ended since {_ENDINGS[tuning.ended]}.")
    if tuning.corrections:
        devices = (
            f"{device} " + ", ".join(f"{kind} ×{factor:,g}" for kind, factor in factors.items())
            for device, factors in tuning.corrections.items()
        )
        lines.append(f"Corrected prices, as estimates: {'; '.join(devices)}.")
    if tuning.costs_file:
        costs = shlex.quote(tuning.costs_file)
        lines.append(f"For later solves, pass --costs {costs} with the same profile.")
    return lines


def _comparison(tuning: Tuning) -> str:
    within = f"{tuning.tolerance or 0:g}"
    if tuning.tolerance is None:
        within = f"{FLOAT32_TOLERANCE:g} in float32, and {ROUNDED_TOLERANCE:g} in float16 or 8 bits"
    return (
        f"Each file's outputs on {tuning.target} were compared with this machine's CPU's, within a "
        f"relative error of {within}."
    )


def not_checked(target: str) -> str:
    """The caveat for a target that can only be timed."""
    remedy = "push LiteRT's run_model, or pass --runtime interpreter"
    return f"Correctness was not checked on {target}, which returns no outputs; {remedy}."


def describe_emulation(target: str, returns_outputs: bool) -> str:
    """The caveat for a GPU whose float16 results could not be checked on it."""
    cause = f"The GPU of {target} lacks float16, so its" if returns_outputs else "Float16's"
    return f"{cause} range and rounding were emulated on the CPU."


def print_tuning(plan: Plan, tuning: Tuning, console: Console) -> None:
    """Prints the winner, every trial, and the ops at fault."""
    view, unit = tuning_view(tuning), unit_name(plan.unit)
    scope = f": tuned on {tuning.target} ({tuning.system}), from profile {plan.profile}"
    title = Text.assemble(plain(plan.model, "bold"), plain(scope))
    rows = table("trial", "runs on", f">predicted, {unit}", ">measured, µs", ">spread", "")
    for trial, devices, measured, spread, verdict, _ in view.rows:
        style = "bold" if trial.name == tuning.winner else "red" if trial.fault else ""
        cells = (trial.name, devices, amount(trial.predicted), measured, spread, verdict)
        rows.add_row(*map(plain, cells), style=style)
    console.print(title, plain(view.headline, "bold"), plain(describe_greedy(plan)), sep="\n")
    console.print("", rows, sep="\n")
    console.print(*[""] * bool(view.method), *map(plain, view.method), sep="\n")
    if view.faults:
        console.print("", plain("Ops at fault", "bold"), sep="\n")
    for text, command in view.faults[:_SHOWN_FAULTS]:
        console.print(plain(text))
        if command:
            console.print(plain(f"  {command}", "dim"), soft_wrap=True)  # to be copied whole
    if hidden := len(view.faults[_SHOWN_FAULTS:]):
        console.print(plain(f"and {hidden:,} more; --json and --html list all", "dim"))
