"""What was wrong, what was done and how sure that is, in the words that all reports share."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

from tac_opt.backends.runtimes import RUNTIMES
from tac_opt.base import amount, plural, shorten
from tac_opt.report.comparison import flaw_of
from tac_opt.report.style import unit_name
from tac_opt.schemas.changes import Change, Refused
from tac_opt.schemas.explanation import Place
from tac_opt.schemas.plan import FileCheck, Plan

_IN_STAGES = ("op by op", "layer by layer")  # how a check passes a model that amplifies rounding


class Times(NamedTuple):
    """Of the input at its best, and of the plan."""

    before: str
    after: str
    unit: str
    factor: str

    @classmethod
    def of(cls, before: float | None, after: float, unit: str) -> "Times":
        name, scale = ("ms", 1000) if unit == "us" else (unit_name(unit), 1)
        if before is None:
            return cls("", amount(after / scale), name, "")
        ratio = before / after if after else 1
        return cls(amount(before / scale), amount(after / scale), name, f"{factor(ratio)}×")

    def __str__(self) -> str:
        return f"{self.before} → " * bool(self.before) + f"{self.after} {self.unit}"


def factor(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 9.995 else amount(ratio)


def duration(cost: float, unit: str) -> str:
    return str(Times.of(None, cost, unit))


def plan_times(plan: Plan) -> tuple[Times, str]:
    """The plan's chief figures, and what they compare."""
    if (tuning := plan.tuning) and tuning.best.measured:
        rival = tuning.best_baseline
        against = f"against {rival.name}" if rival else "no baseline is right"
        return Times.of(rival.measured if rival else None, tuning.best.measured, "us"), against
    if plan.fleet:
        first = plan.fleet[0]
        return Times.of(first.input_total, first.total, plan.unit), "against the input at its best"
    if plan.rival is None:
        return Times.of(None, plan.objective_value, plan.unit), "no baseline meets the constraints"
    before = plan.baselines[plan.rival].objective_value
    return Times.of(before, plan.objective_value, plan.unit), f"against {plan.rival}"


def describe_greedy(plan: Plan) -> str:
    """The plan beside greedy, whose cost counts even if it breaks a constraint."""
    greedy = plan.baselines["greedy"]
    own, theirs = (duration(each.objective_value, plan.unit) for each in (plan, greedy))
    name = "Optimal" if plan.status == "optimal" else "Best found"
    where = f" on {shorten(plan.profile, 30)}" * bool(plan.fleet)
    where += ", as a period" * (plan.period is not None) + ", by estimate" * bool(plan.tuning)
    flaw = f", but it {flaw_of(greedy.violations, greedy.wrong)}" * (not greedy.feasible)
    return f"{name}{where}: {own}. Greedy: {theirs}{flaw}."


def describe_refused(plan: Plan, refused: Refused) -> str:
    """With what was done about it, or else what the model's author could do."""
    kinds = [shorten(kind, 30) for kind in refused.types]
    what = plural(len(refused.ops), f"{kinds[0]} op" if len(kinds) == 1 else "op")
    verb = "could not take" if refused.is_removed else "cannot take"
    start = f"The {refused.device} {verb} {what} ({refused.cause})"
    if not refused.is_removed:
        return f"{start}; {refused.hint}." if refused.hint else f"{start}."
    # A fleet's file may have reached the same end in another way.
    named = (c for name in refused.rewrites for c in plan.changes if c.rewrite == name)
    there = (change for change in plan.changes if refused.ops[0] in change.ops)
    done = next((change.summary for change in chain(named, there)), "changed the ops before them")
    return f"{start}: {done}."


def removed_blockers(plan: Plan) -> list[str]:
    """Of the accelerators that the app asks for."""
    return [describe_refused(plan, each) for each in removed(plan) if _is_asked(plan, each)]


def removed(plan: Plan) -> list[Refused]:
    """The largest first, without those that the repair for float16 has lifted."""
    remedies = {tensor.remedy for tensor in plan.float16.tensors} if plan.float16 else set()
    lifted = (each for each in plan.refused if each.is_removed and each.rewrites[0] not in remedies)
    return sorted(lifted, key=lambda each: -len(each.ops))


def remaining_blockers(plan: Plan) -> list[str]:
    """Those that no rewrite lifts, on the accelerators that the app asks for, or else on any."""
    left = [each for each in plan.refused if not each.rewrites]
    shown = [each for each in left if _is_asked(plan, each) or plan.asked_for == ["CPU"]]
    return [describe_refused(plan, each) for each in shown]


def _is_asked(plan: Plan, refused: Refused) -> bool:
    return refused.device in plan.asked_for


def float16_repair(plan: Plan) -> str | None:
    if (report := plan.float16) is None or not (report.tensors and report.devices):
        return None
    summaries = {change.rewrite: change.summary for change in plan.changes}
    remedy = Counter(tensor.remedy for tensor in report.tensors).most_common(1)[0][0]
    done = summaries.get(remedy, "kept them in float32").removesuffix(" for float16")
    return f"Float16 put {plural(len(report.tensors), 'tensor')} at risk: {done}."


def describe_gain(plan: Plan, change: Change) -> str:
    """What a change is for, and what it does to the time of its ops."""
    taken: dict[str, set[Place]] = {}
    for each in (each for each in removed(plan) if each.rewrites[0] == change.rewrite):
        taken.setdefault(each.device, set()).update(each.ops)
    gains = [f"the {name} takes {plural(len(ops), 'more op')}" for name, ops in taken.items()]
    mended = sum(t.remedy == change.rewrite for t in plan.float16.tensors) if plan.float16 else 0
    gains += [f"{plural(mended, 'tensor')} made safe"] * bool(mended)
    return "; ".join([*gains, str(Times.of(change.cost_before, change.cost_after, plan.unit))])


def speed_ups(plan: Plan) -> str | None:
    """The changes that saved the most time, of those that removed no blocker."""
    told = {each.rewrites[0] for each in plan.refused if each.is_removed}
    told |= {tensor.remedy for tensor in plan.float16.tensors} if plan.float16 else set()
    gains = (each for each in plan.changes if each.cost_after < each.cost_before)
    summaries = [change.summary for change in gains if change.rewrite not in told][:2]
    return f"For speed: {'; '.join(summaries)}." if summaries else None


def describe_checked(plan: Plan) -> str:
    """What ran, and what did not."""
    assert plan.deploy is not None
    if (tuning := plan.tuning) is not None:
        if not tuning.checked:
            return f"Only that it runs: {tuning.target} returns no outputs."
        within = "the usual tolerance" if tuning.tolerance is None else f"{tuning.tolerance:g}"
        return f"Its outputs on {tuning.target} are the CPU's, within {within}."
    if not (checks := plan.deploy.checks):
        return "Nothing was run, as --no-check asks."
    if not checks[0].passed:
        return f"Not on the CPU: {checks[0].detail.rstrip('.')}."
    passed = [*dict.fromkeys(_where(check) for check in checks if check.passed)]
    worst = max((check for check in checks if check.passed), key=lambda check: check.error or 0)
    in_stages = ", judged op by op" * any(way in worst.detail for way in _IN_STAGES)
    fed = checks[0].detail.partition(",")[0]
    text = f"{', '.join(passed)}, {fed}; largest error {worst.error or 0:.2g}{in_stages}."
    lacking = [*dict.fromkeys(_where(check) for check in checks if check.passed is None)]
    lacking = ["emulated NPU" if n == "NPU" and "NPU compiler" in passed else n for n in lacking]
    return text + f" Not run: {', '.join(lacking)}." * bool(lacking)


def _where(check: FileCheck) -> str:
    if check.runtime != "compiled-model" and (check.device, check.runtime) != (
        "CPU",
        "interpreter",
    ):
        title = RUNTIMES[check.runtime].short_title
        return f"{title}'s {check.device}"
    if check.passed and check.device == "NPU":
        return "emulated NPU" if check.precision else "NPU compiler"
    if check.passed and check.precision == "float16":
        return f"GPU in {'emulated ' * ('emulated' in check.detail)}float16"
    return check.device
