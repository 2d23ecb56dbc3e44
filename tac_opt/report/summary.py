"""The report of `tac-opt solve`, which fits one screen."""

import math
from collections import Counter
from itertools import pairwise

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tac_opt.base.text import amount, describe_places, plural, ranges
from tac_opt.planner.outcome import Outcome
from tac_opt.report.style import device_colours, plain, prover_name, table, unit_name
from tac_opt.schemas.plan import Accuracy, Cost, Plan

_SHOWN_FUNCTIONS = 8
_SHOWN_RULES = 6
_LABEL_WIDTH = 9


def print_headline(plan: Plan, console: Console) -> None:
    scope = f": {plural(len(plan.ops), 'op')} on {', '.join(plan.devices)}, profile {plan.profile}"
    console.print(Text.assemble(plain(plan.model, "bold"), plain(scope)), _verdict(plan), sep="\n")


def print_summary(outcome: Outcome, console: Console) -> None:
    plan = outcome.plan
    print_headline(plan, console)
    console.print("", _strategies(plan), sep="\n")
    for name, baseline in plan.baselines.items():
        if not baseline.feasible:
            broken = " and ".join(baseline.violations)
            console.print(plain(f"! {name} breaks {broken}", "dim"))
    if plan.ops:
        console.print("", _strips(outcome, console.width), "", _functions(plan), sep="\n")
    if plan.accuracy is not None:
        console.print("", *_accuracy(plan, plan.accuracy), sep="\n")
    if plan.rules:
        console.print()
        print_selections(plan, console)
    if plan.notes:
        console.print("", *map(plain, plan.notes), sep="\n")


def _verdict(plan: Plan) -> Text:
    total = f"{amount(plan.cost.total)} {unit_name(plan.unit)}"
    if plan.measured:
        share = plan.measured / plan.cost.total
        total += f" ({share:.0%} measured, {1 - share:.0%} estimated)"
    else:
        total += " (estimated)"
    if plan.status == "optimal":
        proof = (f", proved by {prover_name(plan)}", "dim")
        return Text.assemble(
            ("Optimal", "bold green"), plain(f" under these prices: {total}"), proof
        )
    return Text.assemble(
        ("Not proved optimal", "bold yellow"),
        plain(f": {total}; lower bound {amount(plan.lower_bound)}, gap {plan.gap:.2%}"),
    )


def _strategies(plan: Plan) -> Table:
    costs: list[Cost] = [plan.cost, *plan.baselines.values()]
    # Long numbers would not fit 80 columns.
    number = _compact if max(cost.total for cost in costs) >= 1e7 else amount
    rows = table("", ">total", ">ops", ">transfer", ">convert", ">launch", ">partitions", ">saving")

    def add(name: str, cost: Cost, partitions: dict[str, int], saving: str, style: str) -> None:
        parts = (cost.total, cost.ops, cost.transfers, cost.conversions, cost.launches)
        rows.add_row(
            name, *map(number, parts), f"{sum(partitions.values()):,}", saving, style=style
        )

    add("optimal" if plan.status == "optimal" else "best", plan.cost, plan.partitions, "", "bold")
    for name, baseline in plan.baselines.items():
        saving = 1 - plan.cost.total / baseline.total if baseline.total else 0.0
        if baseline.feasible:
            add(name, baseline, baseline.partitions, f"{saving:.1%}" if saving else "none", "")
        else:
            add(f"{name} !", baseline, baseline.partitions, "", "dim")
    return rows


def _compact(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if size <= value < 1e15:
            return f"{value / size:.2f}{suffix}"
    return amount(value)


def _strips(outcome: Outcome, width: int) -> Text:
    """One cell for each op in file order, or for each few, lettered for readers without colour."""
    names = [device.name for device in outcome.instance.devices]
    colours = device_colours(outcome.plan.devices)
    initials = [name[0] for name in names[1:]]
    marks = [".", *(c if initials.count(c) == 1 else f"{n:x}" for n, c in enumerate(initials, 1))]
    count = len(outcome.plan.ops)
    cells = max(1, min(count, width - _LABEL_WIDTH))
    bounds = [count * cell // cells for cell in range(cells + 1)]

    def mark(device: int) -> tuple[str, str]:
        return marks[device], f"{'white' if device == 1 else 'black'} on {colours[names[device]]}"

    def strip(label: str, devices: list[int]) -> Text:
        commonest = (Counter(devices[a:b]).most_common(1)[0][0] for a, b in pairwise(bounds))
        return Text.assemble(label.ljust(_LABEL_WIDTH), *map(mark, commonest))

    legend = Text(" " * _LABEL_WIDTH)
    for device, name in enumerate(names):
        legend += Text.assemble(mark(device), f" {name}  ")
    legend.append(
        "ops in file order" if cells == count else f"{count / cells:.3g} ops a cell", "dim"
    )
    best = strip(
        "optimal" if outcome.plan.status == "optimal" else "best",
        [names.index(op.device) for op in outcome.plan.ops],
    )
    return Text("\n").join([best, strip("greedy", outcome.baseline_devices("greedy")), legend])


def _functions(plan: Plan) -> Table:
    colours = device_colours(plan.devices)
    rows = table("function", "ops", ">in", ">out", ">op cost")
    by_cost = sorted(range(len(plan.functions)), key=lambda n: -plan.functions[n].cost)
    for number in sorted(by_cost[:_SHOWN_FUNCTIONS]):
        function = plan.functions[number]
        place = f"subgraph {function.subgraph}: " if function.subgraph else ""
        rows.add_row(
            plain(function.name, colours[function.device]),
            place + (ranges(function.ops, limit=3) or "conversions"),
            str(len(function.inputs)),
            str(len(function.outputs)),
            amount(function.cost),
        )
    if hidden := len(by_cost[_SHOWN_FUNCTIONS:]):
        rows.caption = f"and {hidden:,} cheaper; --json lists all"
        rows.caption_justify = "left"
    return rows


def _accuracy(plan: Plan, accuracy: Accuracy) -> list[Text | Table]:
    text = f"Measured relative RMS error on the calibration data: {accuracy.measured_error:.3g}"
    text += "" if accuracy.max_error is None else f" (budget {accuracy.max_error:g})"
    if not accuracy.binding:
        return [plain(text)]
    rows = table(">a budget of", f">allows, {unit_name(plan.unit)}", ">retyped ops", "")
    least = math.inf
    for trial in accuracy.trials:
        is_chosen = trial.error == accuracy.measured_error
        if trial.error < least or is_chosen:
            cells = (f"{trial.error:.3g}", amount(trial.total), f"{trial.retyped_ops:,}")
            rows.add_row(*cells, "this plan" * is_chosen, style="bold" * is_chosen)
        least = min(least, trial.error)
    return [plain(f"{text}. Optimality is relative to the ops' measured sensitivities."), rows]


def print_selections(plan: Plan, console: Console) -> None:
    for rule in plan.rules[:_SHOWN_RULES]:
        console.print(plain(describe_selection(rule.label, rule.effect, rule.ops, rule.overruled)))
    if hidden := len(plan.rules[_SHOWN_RULES:]):
        console.print(f"and {plural(hidden, 'more rule')}; `tac-opt ops` lists all")


def describe_selection(label: str, effect: str, ops: list[tuple[int, int]], overruled: int) -> str:
    if not ops:
        return f"{label}: selects nothing"
    text = f"{label}: {plural(len(ops), 'op')} {effect} ({describe_places(ops)})"
    return text + (f"; another filter wins for {overruled:,}" if overruled else "")
