"""What the terminal and the page both say of a plan and its baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from tac_opt.base.text import amount, first_few, percent, plural, shorten, size
from tac_opt.placement.problem import Part
from tac_opt.planner.baselines import RIGHT_RESULTS
from tac_opt.planner.baselines.float16 import IN_FLOAT32, SAFE_FLOAT16
from tac_opt.planner.baselines.threads import threads_of
from tac_opt.schemas.plan import Baseline, Cost, Plan

COST_PARTS = get_args(Part)
_RULES = {
    "cpu": "every op on the CPU",
    "greedy": "first device that runs each op",
    "tac": "TAC's whole pipeline",
    "delegate": "the stock runtime with every accelerator",
    "single": "the best device alone",
    "replicas": "the whole model on each device",
    "equal_weights": "parts with equal weights",
}


@dataclass(frozen=True)
class Strategy:
    """The plan or a baseline, as a row of their comparison."""

    name: str
    rule: str
    cost: Cost
    partitions: int
    saving: float | None  # what the plan saves over it, if it is a feasible baseline
    longest: float  # the greatest finite total, or period, of all strategies
    period: float | None
    objective_value: float
    violations: Sequence[str] = ()
    wrong: Sequence[str] = ()

    @property
    def flaw(self) -> str:
        """Why it is infeasible, as what is said of it."""
        return flaw_of(self.violations, self.wrong)

    @property
    def widths(self) -> dict[str, float]:
        """Of each part's bar, as a share of the longest bar."""
        if not math.isfinite(self.objective_value):
            return {}
        if self.period is not None:
            return {"period": self.period / self.longest}
        return {part: getattr(self.cost, part) / self.longest for part in COST_PARTS}


def flaw_of(violations: Sequence[str], wrong: Sequence[str]) -> str:
    """What is said of an infeasible baseline."""
    others = [each for each in violations if each not in (RIGHT_RESULTS, SAFE_FLOAT16)]
    kinds = first_few([shorten(kind, 40) for kind in wrong])
    flaws = [f"may be wrong or fail at {kinds}"] * bool(wrong)
    flaws += ["is not shown to be safe in float16"] * (SAFE_FLOAT16 in violations)
    return ", and ".join(flaws + [f"breaks {' and '.join(others)}"] * bool(others))


def plan_name(plan: Plan) -> str:
    """The plan's label among its baselines."""
    return "optimal" if plan.status == "optimal" else "best found"


def describe_loss(plan: Plan) -> str | None:
    """Says so if replicas beat the plan. They can, since they are no placement."""
    if plan.best_baseline != "replicas" or (gain := plan.gain or 0) > -1e-9:
        return None
    return f"Replicas win: their period is {percent(1 - 1 / (1 - gain))} shorter"


def describe_threads(plan: Plan) -> str | None:
    """Says so if the input beats the plan on a CPU with more threads than the plan assumes."""
    if (threads := threads_of(plan.rival)) is None or (gain := plan.gain or 0) >= 0:
        return None
    return f"The input on {threads} CPU threads beats this plan by {percent(1 - 1 / (1 - gain))}"


def describe_stock(plan: Plan) -> str | None:
    """What the gain leaves out: a stock tool that beats the best baseline but may be wrong, or
    one that beats the plan."""
    values = {name: baseline.objective_value for name, baseline in plan.baselines.items()}
    best = min((values[n] for n in values if plan.baselines[n].feasible), default=math.inf)

    def is_cheaper(name: str) -> bool:
        if (baseline := plan.baselines[name]).wrong:
            return baseline.violations == [RIGHT_RESULTS] and values[name] < best
        is_usable = baseline.violations in ([], [SAFE_FLOAT16])
        return is_usable and values[name] < plan.objective_value * (1 - 1e-9)

    stock = (name for name in reversed(values) if name.startswith("delegate"))
    if (name := min(filter(is_cheaper, stock), key=values.__getitem__, default=None)) is None:
        return None
    ratio = values[name] / (plan.objective_value or 1)
    how = f"{ratio:.3g} times as much as" if ratio >= 2 else "the same as"
    if ratio < 2 and not math.isclose(ratio, 1):
        how = f"{percent(abs(ratio - 1))} {'more' if ratio > 1 else 'less'} than"
    kinds = first_few([shorten(kind, 40) for kind in plan.baselines[name].wrong])
    doubt = f", but may be wrong or fail at {kinds}" * bool(kinds)
    if SAFE_FLOAT16 in plan.baselines[name].violations:
        doubt = ", in float16 that is not shown to be safe"
    return f"The stock tool on the input file ({name}) costs {how} this plan{doubt}."


def describe_loads(plan: Plan) -> str:
    """Each device's load in a stream, and the latency."""
    loads = (f"{name} {amount(plan.loads[name])}" for name in plan.devices)
    latency = f"One input takes {amount(plan.cost.total)}."
    return f"Loads: {', '.join(loads)}. {latency} {describe_bottleneck(plan)}".rstrip()


def describe_bottleneck(plan: Plan) -> str:
    """The stage that sets a stream's period."""
    device = max(plan.loads, key=plan.loads.__getitem__)
    stages = [function.name for function in plan.functions if function.device == device]
    return f"The {device} limits the rate, with {first_few(stages, 2)}." * bool(stages)


def describe_gap(plan: Plan) -> str:
    """What is left to prove of a plan that is not optimal."""
    if plan.period is not None and plan.lower_bound == plan.period:
        return "no period is shorter, but a plan with less latency may exist"
    gap = f"{plan.gap:.2%}" if plan.gap >= 5e-5 or not plan.gap else "under 0.01%"
    return f"lower bound {amount(plan.lower_bound)}, gap {gap}"


def describe_sources(plan: Plan) -> str:
    """What the total rests on."""
    if not (plan.measured or plan.compiler_estimate):
        return "estimated"
    measured, compiled = plan.measured / plan.cost.total, plan.compiler_estimate / plan.cost.total
    if not compiled:
        return f"{measured:.0%} measured, {1 - measured:.0%} estimated"
    shares = {
        "measured": measured,
        "the compiler's estimate": compiled,
        "the profile's estimate": round(1 - measured - compiled, 9),
    }
    return ", ".join(f"{share:.0%} {source}" for source, share in shares.items() if share)


def describe_assumptions(plan: Plan) -> str | None:
    """The hardware that the prices stand for, and how far off they are known to be."""
    if plan.assumed is None or plan.unit != "us" or not plan.assumed.median_errors:
        return None
    errors, threads = plan.assumed.median_errors, plan.assumed.cpu_threads
    hardware = plan.assumed.description or f"profile {plan.profile}"
    hardware += "" if threads is None else f", with {plural(threads, 'CPU thread')}"
    known = [f"{name} {error:.0%}" for name, error in errors.items() if error is not None]
    unknown = [f"{name} unknown" for name, error in errors.items() if error is None]
    median = ", ".join(known + unknown) if known else "unknown"
    is_slight = 0 < (plan.gain or 0) < min(filter(None, errors.values()), default=0)
    doubt = " The gain is smaller than that." * is_slight
    return f"Assumed: {hardware}. Median error of its prices: {median}.{doubt}"


def describe_signatures(plan: Plan) -> str | None:
    """What one call of each signature costs, if there are several."""
    if len(plan.signatures) < 2:
        return None
    totals = [f"{shorten(entry.key, 30)!r} {amount(entry.total or 0)}" for entry in plan.signatures]
    return (
        f"The total covers {len(totals):,} signatures. One call costs: {first_few(totals)}. "
        "--signature plans and exports one alone."
    )


def describe_export(plan: Plan) -> str | None:
    """The count and the sizes of the exported files, if there are any."""
    if plan.sizes is None:
        return None
    count, sizes = sum(function.file is not None for function in plan.functions), plan.sizes
    text = (
        f"Exported {plural(count, 'function')} ({size(sizes.functions)}) "
        f"and the whole model ({size(sizes.model)})."
    )
    if sizes.function_weights - sizes.input_weights > max(sizes.input_weights // 10, 1000):
        text += (
            f" The functions hold {size(sizes.function_weights)} of weights, against the input's "
            f"{size(sizes.input_weights)}: each has its own copy of shared ones, and widened "
            "weights take four times the room."
        )
    return f"{text} No stock runtime reads handoff.json or model.rtmeta."


def strategies(plan: Plan) -> list[Strategy]:
    """The plan comes first. Identical devices have one `delegate:` row, unless they differ."""
    totals = [plan.objective_value, *(each.objective_value for each in plan.baselines.values())]
    longest = max(filter(math.isfinite, totals)) or 1.0

    def row(name: str, rule: str, of: Plan | Baseline, saving: float | None) -> Strategy:
        figures = sum(of.partitions.values()), saving, longest, of.period, of.objective_value
        if isinstance(of, Plan):
            return Strategy(name, rule, of.cost, *figures)
        return Strategy(name, rule, of, *figures, of.violations, of.wrong)

    rows, seen = [row(plan_name(plan), "this plan", plan, None)], set()
    for name, baseline in plan.baselines.items():
        kind = plan.kind_of(name.removeprefix("delegate:"))
        if (key := (kind, baseline.objective_value, baseline.feasible)) in seen:
            continue
        seen.add(key)
        saving = plan.saving_over(name) if baseline.feasible else None
        alone = (
            f"the stock runtime with the {name.removesuffix(IN_FLOAT32).partition(':')[2]} alone"
        )
        rule = _RULES.get(name) or alone + ", in float32" * name.endswith(IN_FLOAT32)
        if threads := threads_of(name):
            rule = f"{_RULES['cpu']}, with {plural(threads, 'thread')}"
        rows.append(row(name, rule, baseline, saving))
    return rows
