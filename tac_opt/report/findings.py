"""The report of `tac-opt explain`."""

from collections.abc import Iterator
from itertools import groupby

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from tac_opt.base import amount, first_few, plural, shorten
from tac_opt.base.text import describe_places
from tac_opt.report.story import describe_greedy
from tac_opt.report.style import plain, table
from tac_opt.schemas.explanation import Explanation, Margin, Place
from tac_opt.schemas.plan import PlacedOp, Plan

_SHOWN = 6
_Section = Iterator[RenderableType]


def print_findings(plan: Plan, found: Explanation, console: Console) -> None:
    """Prints each section of an explanation that has something to say."""
    console.print(plain(describe_greedy(plan)))
    ops = {(op.subgraph, op.index): op for op in plan.ops}
    sections = [
        _moves(plan, found, ops),
        _removed(found, ops),
        _causes(plan, found, ops),
        _blockers(plan, found, ops),
        _prices(plan, found),
        _sensitivities(found),
        _regions(plan, found),
    ]
    for section in map(list, sections):
        if section:
            console.print("", *section, sep="\n")
    if not found.complete:
        console.print("", plain("Stopped early: some findings are missing.", "yellow"), sep="\n")


def _share(value: float, plan: Plan) -> str:
    whole = plan.objective_value
    return f"{amount(value)} ({value / whole:.1%})" if value and whole else "0"


def _objective(plan: Plan) -> str:
    return "total" if plan.period is None else "period"


def _indented(text: str, style: str = "") -> Padding:
    return Padding(plain(text, style), (0, 0, 0, 2), expand=False)


def _which(places: list[Place], ops: dict[Place, PlacedOp]) -> str:
    if len(places) == 1:
        return f"op {describe_places(places)} {shorten(ops[places[0]].name, 40)!r}"
    return f"{plural(len(places), 'op')} ({describe_places(places, 3)})"


def _moves(plan: Plan, found: Explanation, ops: dict[Place, PlacedOp]) -> _Section:
    for place, moves in groupby(found.moves, lambda move: move.op):
        op = ops[place]
        yield plain(f"{op.kind}, {_which([place], ops)}, is on the {op.device}", "bold")
        yield _indented(op.reason)
        for move in moves:
            if move.extra is None:
                yield _indented(f"It cannot go to the {move.device}: {move.obstacle}")
                continue
            rest = _which(move.moved_with_it, ops)
            also = f"{rest} would move with it" if move.moved_with_it else "no other op would move"
            extra = f"the {_objective(plan)} is {amount(move.extra)} more"
            yield _indented(f"On the {move.device}, {extra}; {also}")


def _removed(found: Explanation, ops: dict[Place, PlacedOp]) -> _Section:
    if found.removed:
        yield plain("Removed: what a device refuses as stored, and takes once rewritten", "bold")
    for removal in found.removed[:_SHOWN]:
        yield plain(f"{removal.device}: {removal.cause}")
        what = f"{_which(removal.ops, ops)}: {first_few(removal.types)}"
        yield _indented(f"{what}; by {first_few(removal.rewrites)}", "dim")
    yield from _rest(len(found.removed))


def _causes(plan: Plan, found: Explanation, ops: dict[Place, PlacedOp]) -> _Section:
    if found.causes:
        yield plain("Left for the model's author: what removing each cause would save", "bold")
    for cause in found.causes[:_SHOWN]:
        saving = (_share(cause.saving, plan), "green" * (cause.saving > 0))
        yield Text.assemble(saving, plain(f"  {cause.device}: {cause.cause}"))
        hint = f". Hint: {cause.hint}" if cause.hint else ""
        yield _indented(f"{_which(cause.ops, ops)}: {first_few(cause.types)}{hint}", "dim")
    yield from _rest(len(found.causes))


def _rest(count: int) -> _Section:
    if count > _SHOWN:
        yield plain(f"and {count - _SHOWN:,} smaller; --json lists all")


def _blockers(plan: Plan, found: Explanation, ops: dict[Place, PlacedOp]) -> _Section:
    if not found.blockers:
        return
    yield plain("Blockers: what the optimum would save if a device ran what it refuses", "bold")
    costly = [blocker for blocker in found.blockers if blocker.saving > 0]
    for blocker in costly[:_SHOWN]:
        what = f"  {blocker.type} on the {blocker.device}: {_which(blocker.ops, ops)}"
        yield Text.assemble((_share(blocker.saving, plan), "green"), plain(what))
        yield _indented(blocker.reason + (f". Hint: {blocker.hint}" if blocker.hint else ""), "dim")
    yield from _rest(len(costly))
    if harmless := sorted({b.type for b in found.blockers} - {b.type for b in costly}):
        listed = ", ".join(harmless[:8]) + (", …" if len(harmless) > 8 else "")
        yield plain(f"Refused, but no one of these alone would save anything: {listed}")


def _prices(plan: Plan, found: Explanation) -> _Section:
    if found.prices:
        rows = table("constraint", ">price", f">{_objective(plan)} without it")
        for price in sorted(found.prices, key=lambda price: -price.price):
            rows.add_row(plain(price.constraint), _share(price.price, plan), amount(price.total))
        yield plain("The price of each constraint", "bold")
        yield rows


def _margin(margin: Margin) -> tuple[str, str]:
    if margin.factor is None:
        return f"{'<' if margin.probe < 1 else '>'} x{margin.probe:.2g}", ""
    loss = margin.loss / margin.optimum if margin.optimum else 0
    return f"x{margin.factor:.3g}", f"{loss:.1%} at x{margin.probe:g}"


def _sensitivities(found: Explanation) -> _Section:
    if found.sensitivities:
        rows = table("if wrong", ">holds from", ">then loses", ">holds to", ">then loses")
        for entry in found.sensitivities:
            rows.add_row(entry.quantity, *_margin(entry.lower), *_margin(entry.higher))
        title = "Sensitivity: the factors on a price within which this plan stays optimal"
        yield plain(title, "bold")
        yield rows


def _regions(plan: Plan, found: Explanation) -> _Section:
    if plan.period is not None:
        return
    if not found.regions:
        yield plain("Greedy finds the same plan.")
        return
    rows = table("change", "ops", ">saving")
    largest = sorted(found.regions, key=lambda region: -abs(region.saving))
    for region in sorted(largest[:_SHOWN], key=lambda region: -region.saving):
        rows.add_row(plain(region.change), describe_places(region.ops, 3), amount(region.saving))
    if rest := largest[_SHOWN:]:
        rows.add_row(f"{len(rest):,} smaller", "", amount(sum(region.saving for region in rest)))
    infeasible = "" if plan.baselines["greedy"].feasible else ", which is infeasible,"
    yield plain(f"Where the saving over greedy{infeasible} comes from", "bold")
    yield rows
