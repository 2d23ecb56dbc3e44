"""The look that all reports share."""

from rich import box
from rich.table import Table
from rich.text import Text

from tac_opt.base import printable
from tac_opt.schemas.plan import Plan

# Okabe and Ito's palette, which colour-blind readers can tell apart. The host takes the grey.
_CPU_COLOUR = "#999999"
_ACCELERATOR_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")


def device_colours(plan: Plan) -> dict[str, str]:
    """By device, the colour that every report gives it."""
    host = next(device for device in plan.devices if plan.kind_of(device) == "CPU")
    others = [device for device in plan.devices if device != host]
    palette = _ACCELERATOR_COLOURS * len(plan.devices)
    return {host: _CPU_COLOUR, **dict(zip(others, palette, strict=False))}


def plain(text: str, style: str = "") -> Text:
    """Text that may come from a model, and so must never be read as markup."""
    return Text(printable(text), style)


def table(*columns: str) -> Table:
    """An empty table. A column whose header starts with `>` holds numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    made.collapse_padding, made.caption_justify = True, "left"
    for header in columns:
        is_number, title = header.startswith(">"), plain(header.removeprefix(">"))
        made.add_column(
            title, justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    return made


def prover_name(plan: Plan) -> str:
    """What proved the plan, in words."""
    return "CP-SAT" if plan.proved_by == "cp-sat" else "the presolve"


def unit_name(unit: str) -> str:
    """A profile's unit, as it follows a number."""
    return {"us": "µs", "tac": "TAC units"}.get(unit, unit)
