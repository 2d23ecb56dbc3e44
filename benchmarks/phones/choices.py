"""Whether the planner picks the GPU or four threads, against which of them was faster."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tac_opt
from benchmarks.common import print_table
from benchmarks.phones.apps import GPU_COLUMNS, MANY
from benchmarks.phones.catalogue import Phone
from benchmarks.phones.devices import profile_file
from benchmarks.phones.measurements import model_files
from benchmarks.phones.profile_text import Device


class Choice(NamedTuple):
    model: str
    precision: str
    measured: dict[str, float]  # milliseconds, by device
    picked: str

    def loss(self, device: str) -> float:
        """How much longer it takes there than on the faster device."""
        if self.measured[device] == (least := min(self.measured.values())):
            return 0
        return self.measured[device] / least - 1 if least else float("inf")


def choices(
    phone: Phone, devices: list[Device], rows: list[dict[str, str]], models: Path
) -> Iterator[Choice]:
    """The times are of the files as they are stored, so the plans may not rewrite them. A plan
    that gives the GPU any op counts as picking it."""
    files = model_files(models)
    with profile_file(phone, devices) as profile:
        for row in (row for row in rows if row["model"] in files):
            for precision, column in GPU_COLUMNS.items():
                plan = tac_opt.solve(
                    files[row["model"]], profile=profile, rewrites=False, gpu_precision=precision
                )
                measured = {"CPU": float(row[MANY]), "GPU": float(row[column])}
                picked = "GPU" if plan.partitions["GPU"] else "CPU"
                yield Choice(row["model"], precision, measured, picked)


def print_choices(all_choices: list[Choice]) -> None:
    def cell(choice: Choice) -> str:
        loss = choice.loss(choice.picked)
        return f"**{choice.picked}**, {loss:.0%} slower" if loss else choice.picked

    def summary(picks: list[tuple[Choice, str]]) -> str:
        losses = [choice.loss(device) for choice, device in picks]
        return f"{losses.count(0)} of {len(losses)}; mean loss {sum(losses) / len(losses):.1%}"

    rows: dict[str, list[object]] = {}
    for choice in all_choices:
        row = rows.setdefault(choice.model, [choice.model, f"{choice.measured['CPU']:g}"])
        row += [f"{choice.measured['GPU']:g}", cell(choice)]
    header, plans, trivial = ["Model", "4 threads, ms"], ["**Right**", ""], ["Always the CPU", ""]
    for precision in GPU_COLUMNS:
        own = [choice for choice in all_choices if choice.precision == precision]
        header += [f"GPU in {precision}, ms", "The plan picks"]
        plans += ["", summary([(choice, choice.picked) for choice in own])]
        trivial += ["", summary([(choice, "CPU") for choice in own])]
    print_table(header, [*(rows[model] for model in sorted(rows)), plans, trivial])
