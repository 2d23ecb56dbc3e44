"""What `tac-opt tune` tried and found: the plan's `tuning`. See docs/reference/tune.md."""

from typing import Literal

from msgspec import Struct

FaultKind = Literal["wrong", "overflow", "failure", "crash", "timeout"]
Ending = Literal["converged", "trials", "time limit", "interrupted", "lost"]


class Trial(Struct, kw_only=True):
    """One whole file that ran on the target. Times are in microseconds."""

    name: str
    predicted: float  # by the prices when it was chosen
    measured: float | None  # None if it was not timed
    correct: bool | None  # None if the target returns no outputs
    corrected: float  # by the prices at the end
    spread: float | None  # the interquartile range of its batches, as a share of their median
    batches: int
    accelerators: list[str]
    accelerated: float  # the share of the arithmetic
    is_baseline: bool
    feasible: bool  # whether it may win: it meets the constraints, and has no unchecked fault
    fault: FaultKind | None
    problem: str | None  # the fault, in words
    form: str | None = None  # how it differs from the form that the prices choose


class FaultyOp(Struct, frozen=True):
    """An op of the input model."""

    subgraph: int
    index: int
    type: str
    name: str


class Fault(Struct, kw_only=True):
    """Ops that fail on their own, wherever the model has ops of just these forms."""

    trial: str
    kind: FaultKind
    detail: str
    forms: list[str]  # as they ran, after any rewrite; empty if the fault was not narrowed down
    places: list[list[FaultyOp]]
    remedy: str | None  # rewrites, or "CPU"; None if only a baseline has the fault
    file: str | None = None  # a small model that shows it
    inputs: str | None = None


class Tuning(Struct, kw_only=True):
    target: str
    target_flags: list[str]  # that choose it
    system: str
    gpu_precision: str
    tolerance: float | None  # if the user gave one
    float16_emulated: bool
    checked: bool  # whether outputs were compared
    winner: str
    ended: Ending
    error: str | None = None  # why the target was lost
    trials: list[Trial]
    faults: list[Fault]
    corrections: dict[str, dict[str, float]]  # by device and price: new over old
    costs_file: str | None = None

    @property
    def best(self) -> Trial:
        return next(trial for trial in self.trials if trial.name == self.winner)

    @property
    def best_baseline(self) -> Trial | None:
        """The fastest that is right and meets the constraints."""
        usable = (t for t in self.trials if t.is_baseline and t.feasible and t.correct is not False)
        return min((t for t in usable if t.measured), key=lambda t: t.measured or 0, default=None)

    @property
    def gain(self) -> float | None:
        """The measured share of that baseline's time that the winner saves."""
        baseline, measured = self.best_baseline, self.best.measured
        if baseline is None or not (baseline.measured and measured):
            return None
        return 0.0 if self.best.is_baseline else 1 - measured / baseline.measured
