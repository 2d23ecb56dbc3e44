"""The report of `tac-opt diff`."""

from rich.console import Console
from rich.table import Table

from tac_opt.base import amount, first_few, plural
from tac_opt.base.text import describe_places, percent
from tac_opt.report.comparison import COST_PARTS
from tac_opt.report.style import plain, table, unit_name
from tac_opt.schemas.difference import Difference, OpChange, Summary
from tac_opt.schemas.plan import PlacedOp

_SHOWN = 12


def print_difference(difference: Difference, console: Console) -> None:
    """Prints two plans' figures side by side, and the ops that changed."""
    before, after = difference.before, difference.after
    if before == after and not difference.ops and not difference.repriced:
        console.print(plain("The plans do not differ.", "bold"))
        return
    console.print(plain(_headline(before, after), "bold"), "", _figures(before, after), sep="\n")
    if difference.ops:
        console.print("", _changes(difference.ops), sep="\n")
    else:
        console.print("", plain("Every op runs on the same device, in the same form."), sep="\n")
    if difference.repriced:
        console.print(plain(f"{plural(difference.repriced, 'op')} changed only in cost."))


def _headline(before: Summary, after: Summary) -> str:
    if before.unit != after.unit:
        return "The totals are in different units, and cannot be compared."
    what, old, new, unit = "total", before.cost.total, after.cost.total, unit_name(after.unit)
    if before.period is not None and after.period is not None:
        what, old, new = "period", before.period, after.period
    if old == new:
        return f"The {what} stays at {amount(new)} {unit}."
    way, share = "rises" if new > old else "falls", f" ({new / old - 1:+.1%})" if old else ""
    return f"The {what} {way} from {amount(old)} to {amount(new)} {unit}{share}."


def _gain(gain: float | None) -> str:
    if gain is None:
        return ""
    return percent(gain) if gain >= 0 else f"{gain:.1%}"


def _figures(before: Summary, after: Summary) -> Table:
    devices = dict.fromkeys([*before.partitions, *after.partitions])
    is_stream = (before.period, after.period) != (None, None)

    def column(plan: Summary) -> dict[str, str]:
        return {
            "model": plan.model,
            "profile": plan.profile,
            "status": plan.status,
            **({"period": "" if plan.period is None else amount(plan.period)} if is_stream else {}),
            **{part: amount(getattr(plan.cost, part)) for part in ("total", *COST_PARTS)},
            **{f"{name} partitions": f"{plan.partitions.get(name, 0):,}" for name in devices},
            "accelerated": "unknown" if plan.accelerated is None else percent(plan.accelerated),
            "best baseline": plan.best_baseline or "none",
            "gain over it": _gain(plan.gain),
        }

    rows = table("", "before", "after")
    for (name, old), new in zip(column(before).items(), column(after).values(), strict=True):
        rows.add_row(plain(name), plain(old), plain(new), style="dim" if old == new else "")
    return rows


def _changes(changes: list[OpChange]) -> Table:
    groups: dict[str, list[PlacedOp]] = {}
    for change in changes:
        if op := change.after or change.before:
            groups.setdefault(_describe(change), []).append(op)
    rows = table("change", ">count", "ops", "types")
    for what, ops in sorted(groups.items(), key=lambda group: -len(group[1]))[:_SHOWN]:
        places = describe_places([(op.subgraph, op.index) for op in ops], 3)
        kinds = first_few(list(dict.fromkeys(op.kind for op in ops)), 2)
        rows.add_row(plain(what), f"{len(ops):,}", places, plain(kinds))
    if len(groups) > _SHOWN:
        rows.caption = f"and {len(groups) - _SHOWN:,} smaller; --json lists all"
    return rows


def _describe(change: OpChange) -> str:
    old, new = change.before, change.after
    if old is None or new is None:
        return f"added, on the {new.device}" if new else "removed"
    parts = [
        (old.device, new.device),
        (old.inference_type, new.inference_type),
        (old.rewrite or "as stored", new.rewrite or "as stored"),
    ]
    return ", ".join(f"{was} to {now}" for was, now in parts if was != now)
