"""The report of `tac-opt solve`, which fits one screen."""

import math
from collections import Counter
from itertools import pairwise

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tac_opt.base import amount, plural, shorten
from tac_opt.base.text import describe_places, percent, ranges, rate, size
from tac_opt.planner.pipeline import Outcome
from tac_opt.report import comparison, story
from tac_opt.report.comparison import COST_PARTS, Strategy, strategies
from tac_opt.report.float16 import describe_float16
from tac_opt.report.style import device_colours, plain, prover_name, table, unit_name
from tac_opt.schemas.plan import Accuracy, Plan, Selection

_SHOWN_FUNCTIONS = 8
_SHOWN_RULES = 6
_SHOWN_BLOCKERS = 3
_COST_HEADERS = (">total", ">ops", ">transfer", ">convert", ">launch")


def print_headline(plan: Plan, console: Console) -> None:
    """Prints the gain, the total, and whether that is proved."""
    scope = f": {plural(len(plan.ops), 'op')} on {', '.join(plan.devices)}, profile {plan.profile}"
    title = Text.assemble(plain(plan.model, "bold"), plain(scope))
    console.print(title, _gain(plan), _verdict(plan), sep="\n")
    if stock := comparison.describe_stock(plan):
        console.print(plain(stock, "yellow"))
    if assumptions := comparison.describe_assumptions(plan):
        console.print(plain(assumptions, "dim"))


def print_summary(outcome: Outcome, console: Console) -> None:
    """Prints the headline, the baselines, the placement and the notes."""
    plan = outcome.plan
    print_headline(plan, console)
    console.print("", _strategies(plan), sep="\n")
    for each in (each for each in strategies(plan) if each.violations):
        console.print(plain(f"! {each.name} {each.flaw}", "dim"))
    if plan.ops:
        console.print("", _strips(outcome, console.width), "", _functions(plan), sep="\n")
    if plan.period is not None:
        console.print(plain(comparison.describe_loads(plan)))
    if plan.accuracy is not None:
        console.print("", *_accuracy(plan, plan.accuracy), sep="\n")
    notes = [*filter(None, [comparison.describe_signatures(plan)]), *plan.notes]
    fixed = story.removed_blockers(plan)[:_SHOWN_BLOCKERS]
    for lines in filter(None, (fixed, describe_float16(plan), _selections(plan), notes)):
        console.print("", *map(plain, lines), sep="\n")


def _gain(plan: Plan) -> Text:
    share = plain(f"; {percent(plan.accelerated or 0)} of arithmetic accelerated")
    if plan.gain is None:
        return Text.assemble(("No baseline meets the constraints", "bold"), share)
    if loss := comparison.describe_loss(plan) or comparison.describe_threads(plan):
        return Text.assemble(plain(loss, "bold yellow"), share)
    saving = f"{percent(plan.gain).capitalize()} below" if plan.gain > 0 else "No gain over"
    return Text.assemble(plain(f"{saving} the best baseline, {plan.rival}", "bold"), share)


def _verdict(plan: Plan) -> Text:
    total = f"{amount(plan.objective_value)} {unit_name(plan.unit)}"
    if plan.period is not None:
        total = f"a period of {total}{rate(plan.period, plan.unit, ', or {}')}"
    total += f" ({comparison.describe_sources(plan)})"
    if plan.status == "optimal":
        prices, proof = f" under these prices: {total}", f", proved by {prover_name(plan)}"
        return Text.assemble(("Optimal", "bold green"), plain(prices), (proof, "dim"))
    bound = f": {total}; {comparison.describe_gap(plan)}"
    return Text.assemble(("Not proved optimal", "bold yellow"), plain(bound))


def _strategies(plan: Plan) -> Table:
    compared = strategies(plan)
    # Long numbers would not fit 80 columns.
    number = _compact if max(each.cost.total for each in compared) >= 1e6 else amount

    def figures(each: Strategy) -> dict[str, str]:
        if plan.period is None:
            costs = (number(getattr(each.cost, part)) for part in ("total", *COST_PARTS))
            return dict(zip(_COST_HEADERS, costs, strict=True))
        period, per_second = number(each.objective_value), each.period and amount(1e6 / each.period)
        rates = {">inputs/s": per_second or ""} if plan.unit == "us" else {}
        return {">period": period, **rates, ">latency": number(each.cost.total)}

    rows = table("", *figures(compared[0]), ">partitions", ">saving")
    for each in compared:
        name, style = (_label(plan), "bold") if each.cost is plan.cost else (each.name, "")
        name, style = (f"{name} !", "dim") if each.violations else (name, style)
        saving = "" if each.saving is None else f"{each.saving:.1%}" if each.saving else "none"
        cells = *figures(each).values(), f"{each.partitions:,}", saving
        rows.add_row(plain(name), *cells, style=style)
    return rows


def _label(plan: Plan) -> str:
    return "optimal" if plan.status == "optimal" else "best"


def _compact(value: float) -> str:
    for unit, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if unit <= value < 1e15:
            return f"{value / unit:.2f}{suffix}"
    return amount(value)


def _strips(outcome: Outcome, width: int) -> Text:
    """One cell for each op in file order, or for each few, lettered for readers without colour."""
    names = [device.name for device in outcome.instance.devices]
    colours = device_colours(outcome.plan)
    initials = [name[-1] if name in outcome.plan.kinds else name[0] for name in names[1:]]
    marks = [".", *(c if initials.count(c) == 1 else f"{n:x}" for n, c in enumerate(initials, 1))]
    marks = marks if len(set(marks)) == len(marks) else [".", *"123456789ab"]
    shown = dict.fromkeys([outcome.plan.best_baseline or "greedy", "greedy"])
    if outcome.plan.period is not None:
        shown = dict.fromkeys(["single", "equal_weights"])
    count, label_width = len(outcome.plan.ops), max(len("optimal"), *map(len, shown)) + 2
    cells = max(1, min(count, width - label_width))
    bounds = [count * cell // cells for cell in range(cells + 1)]

    def mark(device: int) -> tuple[str, str]:
        return marks[device], f"{'white' if device == 1 else 'black'} on {colours[names[device]]}"

    def strip(label: str, devices: list[str]) -> Text:
        commonest = (Counter(devices[a:b]).most_common(1)[0][0] for a, b in pairwise(bounds))
        return Text.assemble(label.ljust(label_width), *map(mark, map(names.index, commonest)))

    legend = Text(" " * label_width)
    for device, name in enumerate(names):
        legend += Text.assemble(mark(device), f" {name}  ")
    scale = "ops in file order" if cells == count else f"{count / cells:.3g} ops a cell"
    legend.append(scale, "dim")
    best = strip(_label(outcome.plan), [op.device for op in outcome.plan.ops])
    others = [strip(name, outcome.plan.baselines[name].devices) for name in shown]
    return Text("\n").join([best, *others, legend])


def _functions(plan: Plan) -> Table:
    colours = device_colours(plan)
    rows = table("function", "ops", ">in", ">out", ">op cost", ">memory")
    rows.columns[0].no_wrap = True
    by_cost = sorted(range(len(plan.functions)), key=lambda n: -plan.functions[n].cost)
    for number in sorted(by_cost[:_SHOWN_FUNCTIONS]):
        function = plan.functions[number]
        place = f"subgraph {function.subgraph}: " if function.subgraph else ""
        rows.add_row(
            plain(function.name, colours[function.device]),
            place + (ranges(function.ops, limit=3) or "added ops"),
            str(len(function.inputs)),
            str(len(function.outputs)),
            _compact(function.cost),
            size(function.nbytes),
        )
    if hidden := len(by_cost[_SHOWN_FUNCTIONS:]):
        rows.caption = f"and {hidden:,} cheaper; --json lists all"
    return rows


def describe_accuracy(plan: Plan) -> list[str]:
    """What narrowing costs, and how the app must now feed the model."""
    if (accuracy := plan.accuracy) is None:
        return []
    text = f"Measured relative RMS error on the calibration data: {accuracy.measured_error:.3g}"
    text += "" if accuracy.max_error is None else f" (budget {accuracy.max_error:g})"
    lines = [text]
    lines += [f"Its outputs: {accuracy.agreement.describe()}."] if accuracy.agreement else []
    lines += [f"Arithmetic: {accuracy.describe_arithmetic()}."] if accuracy.arithmetic else []
    lines += [
        f"The {side} {shorten(port.name)!r} is {port.dtype}, with the scale {port.scale:.9g} and "
        f"the zero point {port.zero_point}."
        for side, port in plan.quantized_ports()
    ]
    return lines


def _accuracy(plan: Plan, accuracy: Accuracy) -> list[Text | Table]:
    lines = describe_accuracy(plan)
    if not accuracy.binding:
        return [*map(plain, lines)]
    rows = table(">a budget of", f">allows, {unit_name(plan.unit)}", ">retyped ops", "")
    least = math.inf
    for trial in accuracy.trials:
        is_chosen = trial.error == accuracy.measured_error
        if trial.error < least or is_chosen:
            cells = (f"{trial.error:.3g}", amount(trial.total), f"{trial.retyped_ops:,}")
            rows.add_row(*cells, "this plan" * is_chosen, style="bold" * is_chosen)
        least = min(least, trial.error)
    doubt = "" if plan.status == "optimal" else " A cheaper one within the budget may exist."
    return [*map(plain, [*lines, f"These plans were run.{doubt}"]), rows]


def _selections(plan: Plan) -> list[str]:
    lines = list(map(describe_selection, plan.rules[:_SHOWN_RULES]))
    if hidden := len(plan.rules[_SHOWN_RULES:]):
        lines.append(f"and {plural(hidden, 'more rule')}; `tac-opt ops` lists all")
    return lines


def describe_selection(rule: Selection) -> str:
    """One line on what a filter or pin selects."""
    if not rule.ops:
        return f"{rule.label}: selects nothing"
    ops = f"{plural(len(rule.ops), 'op')} {rule.effect} ({describe_places(rule.ops)})"
    lost = f"; another filter wins for {rule.overruled:,}" if rule.overruled else ""
    return f"{rule.label}: {ops}{lost}"
