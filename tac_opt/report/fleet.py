"""What the terminal and the page say of the phones that share a file."""

from typing import NamedTuple

from rich.console import Console

from tac_opt.base import plural, shorten
from tac_opt.base.text import percent
from tac_opt.report.story import Times, factor
from tac_opt.report.style import plain, table
from tac_opt.schemas.fleet import Member
from tac_opt.schemas.plan import Plan


class Row(NamedTuple):
    phone: str
    runtime: str
    share: str
    ask: str
    brief_ask: str  # for a narrow column
    input_ask: str
    before: str
    after: str
    factor: str
    alone: str


class FleetView(NamedTuple):
    rows: list[Row]
    unit: str
    sentences: list[str]


def fleet_view(plan: Plan) -> FleetView | None:
    """None for a plan that describes one phone."""
    if not plan.fleet:
        return None
    # Four columns of microseconds would not fit a terminal.
    unit = Times.of(None, 0, plan.unit).unit
    precise = plan.deploy or plan.float16  # a fleet's file need not be written
    in_float32 = precise is not None and precise.gpu_precision == "float32"
    weight = sum(member.weight for member in plan.fleet) or 1

    def row(member: Member) -> Row:
        asked = [f"{kind}{' f32' * (kind == 'GPU' and in_float32)}" for kind in member.accelerators]
        times = Times.of(member.input_total, member.total, plan.unit)
        return Row(
            phone=member.profile,
            runtime=member.runtime,
            share=percent(member.weight / weight),
            ask=_ask(member.accelerators, member.threads, in_float32),
            brief_ask="+".join(asked) + (f"×{member.threads}" if member.threads else ""),
            input_ask=_ask(member.input_accelerators, member.threads, False),
            before=times.before,
            after=times.after,
            factor=times.factor,
            alone=Times.of(None, member.best_total, plan.unit).after,
        )

    first = plan.fleet[0]
    sentences = [
        f"Times are estimates, in {unit}: the best with the input, with this file, and with a "
        "file made for that row alone.",
        *_score(plan),
        f"The rest of the report describes the first row: {first.profile}, {first.runtime}.",
    ]
    return FleetView(list(map(row, plan.fleet)), unit, sentences)


def print_fleet(plan: Plan, console: Console) -> None:
    if (view := fleet_view(plan)) is None:
        return
    rows = table("phone", "runtime", "ask for", ">before", ">after", ">faster", ">alone")
    rows.columns[1].no_wrap = True
    for row in view.rows:
        names = shorten(row.phone, 30), row.runtime, row.brief_ask
        rows.add_row(*map(plain, (*names, row.before, row.after, row.factor, row.alone)))
    signs = {"×": "×N: the CPU's threads", "f32": "f32: float32"}
    used = [text for sign, text in signs.items() if any(sign in r.brief_ask for r in view.rows)]
    rows.caption = "; ".join(used) or None
    console.print("", rows, plain(" ".join(view.sentences)), sep="\n")


def _ask(accelerators: list[str], threads: int | None, in_float32: bool) -> str:
    kinds = (kind + " in float32" * (kind == "GPU" and in_float32) for kind in accelerators)
    return " + ".join(kinds) + (f", {plural(threads, 'thread')}" if threads else "")


def _score(plan: Plan) -> list[str]:
    if (score := plan.fleet_score) is None:
        return []
    mean = (
        f"On the weighted mean, a row takes {score.mean:.3f} times as long as with its own file "
        f"(the input: {factor(score.input_mean)})"
    )
    if plan.status == "optimal":
        return [f"{mean}, which is optimal under these prices."]
    # Rounding up would claim more than is proved.
    bound = int(round(score.lower_bound * 1000, 6)) / 1000
    return [f"{mean}; the lower bound is {bound:.3f}."]
