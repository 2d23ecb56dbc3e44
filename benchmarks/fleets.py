"""Deploys networks for the built-in fleet, and gives each file to the real tools.

python -m benchmarks.fleets FOLDER [NAME ...] prints a row for each, and then the totals.
With --estimates it asks no real tool, and with --lenient it passes --max-slowdown 1.01.
With --speed it times a fleet of six against one phone.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import tac_opt
from benchmarks.common import print_table, real_models
from tac_opt.base import TacOptError
from tac_opt.schemas.fleet import Member
from testkit.whole_networks import classic_takes, gpu_takes, npu_takes

SIX = "galaxy-s25,galaxy-s24,pixel-9,galaxy-a56,snapdragon-7-gen-4,iphone-15-pro"
NEAR = 1.1
HEADER = ["Network", "GPU", "NPU", "Classic", "Mean", "Input's", "Worst row", "Growth"]


class Result(NamedTuple):
    whole: dict[str, bool]  # by tool
    mean: float
    input_mean: float
    worst: Member
    growth: float

    @property
    def worst_ratio(self) -> float:
        return self.worst.total / self.worst.best_total


def deployed(path: Path, file: Path, asks_tools: bool, slowdown: float) -> Result:
    plan = tac_opt.solve(path, deploy=file, check=False, max_slowdown=slowdown)
    assert all(member.total <= member.input_total * (slowdown + 1e-6) for member in plan.fleet)
    whole = {"Classic": classic_takes(file)}
    if asks_tools:
        whole |= {"GPU": gpu_takes(file).is_whole, "NPU": npu_takes(file)[0].partitions == 1}
    worst = max(plan.fleet, key=lambda member: member.total / member.best_total)
    growth = file.stat().st_size / path.stat().st_size
    return Result(whole, plan.fleet_score.mean, plan.fleet_score.input_mean, worst, growth)


def row(name: str, result: Result) -> list[object]:
    words = {True: "whole", False: "split", None: ""}
    worst = f"{result.worst_ratio:.2f} ({result.worst.profile}, {result.worst.runtime})"
    means = f"{result.mean:.3f}", f"{result.input_mean:.2f}"
    tools = (words[result.whole.get(tool)] for tool in HEADER[1:4])
    return [name, *tools, *means, worst, f"{result.growth - 1:+.1%}"]


def seconds(path: Path, file: Path, *flags: str) -> float:
    """Of the whole command, as the processor time of it and its children."""
    before = os.times()
    command = [sys.executable, "-m", "tac_opt", "solve", path, "--deploy", file, "--no-check"]
    subprocess.run([*command, *flags], check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def main() -> None:
    flags = {flag for flag in ("--estimates", "--lenient", "--speed") if flag in sys.argv}
    sys.argv = [argument for argument in sys.argv if argument not in flags]
    paths = [path for path in real_models() if path.stem in (sys.argv[2:] or [path.stem])]
    results: dict[str, Result] = {}
    slowdown = 1.01 if "--lenient" in flags else 1
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "fast.tflite")
        for path in paths:
            if "--speed" in flags:
                one = seconds(path, file, "--profile", "galaxy-s25")
                six = seconds(path, file, "--fleet", SIX)
                print(f"{path.stem} | {one:.1f} s | {six:.1f} s | {six / one:.1f}", flush=True)
                continue
            try:
                results[path.stem] = deployed(path, file, "--estimates" not in flags, slowdown)
                print(*row(path.stem, results[path.stem]), sep=" | ", file=sys.stderr, flush=True)
            except TacOptError as error:
                print(f"{path.stem} failed: {error}", flush=True)
    if results:
        print_table(HEADER, [row(name, result) for name, result in results.items()])
        whole = sum(all(result.whole.values()) for result in results.values())
        near = sum(result.worst_ratio <= NEAR for result in results.values())
        print(f"Of {len(paths)}, {whole} are whole everywhere, and {near} within 10% on every row")


if __name__ == "__main__":
    main()
