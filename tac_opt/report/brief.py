"""The report of a deploy, which fits one screen with the lines for the app."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tac_opt.backends.app_code import chosen_language, runtime_of
from tac_opt.backends.runtimes import RUNTIMES
from tac_opt.base import plural, shorten
from tac_opt.base.text import size
from tac_opt.report import story
from tac_opt.report.deployment import describe_ask, describe_compilation, describe_npu_libraries
from tac_opt.report.story import Times
from tac_opt.report.style import plain
from tac_opt.report.summary import describe_accuracy
from tac_opt.report.tuning import tuning_view
from tac_opt.schemas.fleet import Member
from tac_opt.schemas.plan import Deployment, Plan

MOST_LINES = 30
_SHOWN_PHONES, _LONGEST_PATH = 4, 28
# Notes with these words say what the app must now do otherwise, or why nothing was gained.
_VITAL_NOTES = ("can no longer resize", "All ops stay", "One file cannot use", "No Flex op is left")
_TOLD_NOTES = ("Rewritten: ", "Without OpenCL")


class _Item(NamedTuple):
    label: str
    text: str
    rank: int = 0  # the highest go first if the screen is full; 0 always stays


def print_brief(plan: Plan, language: str | None, console: Console) -> None:
    """`language` is the flag's value. With it, the app's lines are printed however long."""
    deployed = plan.deploy
    assert deployed is not None
    shown = chosen_language(deployed.snippets, language, plan.platforms)
    code = [plain(line) for line in deployed.snippets[shown].split("\n")] if shown else []
    head: list[Table | Text] = [
        _headline(plan, deployed),
        _times(plan, shown),
        plain(story.describe_greedy(plan)),
    ]
    items, last = [*_items(plan, deployed)], plain(f"Next: {deployed.next_step}", "bold")

    def lines(*parts: Table | Text) -> int:
        return sum(len(console.render_lines(part)) for part in parts)

    room = MOST_LINES - lines(*head, last) - 1
    needed = lines(_grid([item for item in items if not item.rank]))
    if is_too_long := language is None and needed + lines(*code) > room:
        code = []
    kept, room = [*items], room - lines(*code)
    for item in sorted((item for item in items if item.rank), key=lambda item: -item.rank):
        if lines(_grid(kept)) > room:
            kept.remove(item)
    gap = [""] * (room - lines(_grid(kept)) >= 3)
    console.print(*head, *gap, _grid(kept), *gap, sep="\n")
    if is_too_long:
        console.print(plain("The app's lines are too long for here; --verbose has them.", "dim"))
    else:
        choice = f"For the app, in {shown} (see --language); " * bool(shown)
        console.print(plain(f"{choice}--verbose has more{':' if shown else '.'}", "dim"))
    console.print(*code, *gap, last, sep="\n", soft_wrap=True)  # to be copied whole


def _headline(plan: Plan, deployed: Deployment) -> Text:
    is_measured = plan.tuning is not None and plan.tuning.best.measured is not None
    source = "Measured" if is_measured else "Partly measured" if plan.measured else "Estimated"
    text = f"Deployed {shorten(deployed.file, _LONGEST_PATH)} ({size(deployed.size)})."
    return Text.assemble(plain(text, "bold"), f" {source}, before and after:")


def _times(plan: Plan, language: str | None) -> Table:
    rows = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for justify in ("left", "right", "right", "left", "left"):
        rows.add_column(justify=justify, overflow="fold")

    def add(name: str, times: Times, ask: str, remark: str) -> None:
        cells = plain(shorten(name, 20)), str(times), plain(times.factor, "bold"), plain(ask)
        rows.add_row(*cells, plain(remark, "dim"))

    if not plan.fleet:
        assert plan.deploy is not None
        times, against = story.plan_times(plan)
        ask = describe_ask(plan.deploy.accelerators, None, plan.deploy.gpu_precision)
        add(plan.tuning.target if plan.tuning else plan.profile, times, ask, against)
        return rows
    phones: dict[str, list[Member]] = {}
    for member in sorted(plan.fleet, key=lambda each: each.runtime != runtime_of(language)):
        phones.setdefault(member.profile, []).append(member)
    for first, *others in [*phones.values()][:_SHOWN_PHONES]:
        assert plan.deploy is not None
        ask = describe_ask(first.accelerators, first.threads, plan.deploy.gpu_precision)
        remarks = (f"{_title(each)} {_of(each, plan).factor}" for each in others)
        add(first.profile, _of(first, plan), ask, ", ".join(remarks))
    if hidden := [*phones.values()][_SHOWN_PHONES:]:
        ratios = [each.input_total / (each.total or 1) for members in hidden for each in members]
        least = Times("", "", "", f"≥{story.factor(min(ratios))}×")
        add(plural(len(hidden), "other phone"), least, "", "")
    return rows


def _of(member: Member, plan: Plan) -> Times:
    return Times.of(member.input_total, member.total, plan.unit)


def _title(member: Member) -> str:
    return RUNTIMES[member.runtime].short_title


def _items(plan: Plan, deployed: Deployment) -> Iterator[_Item]:
    """The first of each kind is the last to go."""

    def each(label: str, texts: Sequence[str | None], first: int, rest: int) -> list[_Item]:
        said = [*filter(None, texts)]
        return [_Item(label, text, rest + n if n else first) for n, text in enumerate(said)]

    yield from each("Fixed", story.removed_blockers(plan), 0, 10)
    yield from each("Fixed", [story.float16_repair(plan)], 1, 1)
    faults = [text for text, _ in tuning_view(plan.tuning).faults] if plan.tuning else []
    yield from each("Found", [*deployed.repairs, *faults], 2, 8)
    yield from each("Changed", [story.speed_ups(plan)], 5, 5)
    yield from each("Left", story.remaining_blockers(plan), 4, 20)
    yield from each("Error", describe_accuracy(plan), 0, 1)
    yield _Item("Checked", story.describe_checked(plan))
    for check in (check for check in deployed.checks[1:] if check.passed is None):
        if check.detail != RUNTIMES[check.runtime].not_run:
            yield _Item("Checked", f"For the {check.device}, {check.detail.rstrip('.')}.", 6)
    yield from each("Note", [describe_compilation(deployed)], 0, 0)
    yield from each("Note", [describe_npu_libraries(plan, deployed)], 7 if plan.fleet else 3, 0)
    for number, note in enumerate(plan.notes):
        if note != deployed.next_step and not note.startswith(_TOLD_NOTES):
            is_vital = any(words in note for words in _VITAL_NOTES)
            yield _Item("Note", note, 3 if is_vital else 30 + number)


def _grid(items: list[_Item]) -> Table:
    rows = Table.grid(padding=(0, 1, 0, 0))
    rows.add_column(style="bold", no_wrap=True, width=7)
    rows.add_column(overflow="fold")
    for earlier, item in zip([None, *items], items, strict=False):
        rows.add_row(
            "" if earlier and earlier.label == item.label else item.label, plain(item.text)
        )
    return rows
