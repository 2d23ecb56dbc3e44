"""Deploys a case, and judges the file on the CPU and on the real GPU accelerator."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tac_opt import TacOptError, solve_outcome
from tac_opt.base.isolation import NativeError, Worker
from tac_opt.graph.state import has_variable_tensors
from tac_opt.model import COMPOSITE
from tac_opt.planner.pipeline import Outcome
from tac_opt.tflite.writer import model_bytes
from testkit.deployed_files import planned_on_gpu
from testkit.differential import reference
from testkit.differential.accelerator import run_with_gpu
from testkit.differential.generator import Case
from testkit.differential.reference import Calls

# What can be amiss with a case.
NOT_DEPLOYED, WRONG_ON_CPU = "not deployed", "wrong on the CPU"
WRONG, FAILS, NOT_FOLLOWED = "wrong", "fails", "not followed"
FAULTS = NOT_DEPLOYED, WRONG_ON_CPU, WRONG, FAILS, NOT_FOLLOWED
# The first phone's GPU is judged, on a file that also serves NPUs and the classic delegate.
FLEET = {"fleet": "pixel-9,galaxy-s25,snapdragon-7-gen-4", "devices": None, "max_slowdown": 2}

_SECONDS = 300
_TOLERANCE = 1e-4  # of a float, against its size or 1


class Verdict(NamedTuple):
    fault: str | None = None
    detail: str = ""
    uses_device: bool = False


class Trial(NamedTuple):
    """A deployed case, as a device's judge gets it."""

    source: Path
    file: Path
    outcome: Outcome
    calls: Calls
    expected: Calls
    worker: Worker


Judge = Callable[[Trial], tuple[str, str] | None]  # the fault and its detail


class Bench(ExitStack):
    """Tries one case after another, in one worker."""

    def __init__(self, folder: Path, device="GPU", judge: Judge | None = None, **settings):
        super().__init__()
        self.folder, self.device, self.judge = folder, device, judge or on_the_gpu
        self.settings = {"devices": device, "overrides": {"CPU.op_cost_scale": 1e6}, "check": False}
        self.settings |= settings
        self.worker = self.enter_context(Worker(_SECONDS))

    def verdict(self, case: Case) -> Verdict | None:
        """None if the stock interpreter does not run the case itself."""
        source, file = self.folder / "input.tflite", self.folder / "deployed.tflite"
        try:
            batches = self._batches(case)
            content = model_bytes(case.model)
            stock = self.worker.call(reference.runnable, content) if b"Flex" in content else content
            expected = [self.worker.call(reference.run, stock, calls) for calls in batches]
        except NativeError:
            return None
        if isinstance(expected[0], str) or not _has_stored_shapes(case, expected[0]):
            return None
        source.unlink(missing_ok=True)  # the last one may still be mapped
        source.write_bytes(content)
        # Or else so small a fused op would stay on the CPU.
        named = {"runtime": "compiled-model"} if has_variable_tensors(case.model) else {}
        try:
            outcome = solve_outcome(source, {"deploy": file, **named, **self.settings})
        except Exception as error:
            return Verdict(NOT_DEPLOYED, f"{type(error).__name__}: {error}")
        is_used = self.device in outcome.plan.deploy.accelerators
        trials = [
            Trial(source, file, outcome, calls, outputs, self.worker)
            for calls, outputs in zip(batches, expected, strict=True)
            if not isinstance(outputs, str)
        ]
        found = next(filter(None, map(on_the_cpu, trials)), None)
        found = found or (self.judge(trials[0]) if is_used else None)
        return Verdict(*found or (None, ""), is_used)

    def _batches(self, case: Case) -> list[Calls]:
        """The inputs, and larger ones if the batch is open. This records the open sizes."""
        calls = calls_of(case)
        graphs = case.model.subgraphs
        tensors = [t for graph in graphs for op in graph.ops for t in op.tensors]
        for tensor in tensors:
            tensor.shape_signature = ()
        if not case.opens_batch or len(graphs) > len(calls):
            return [calls]
        batch = graphs[0].inputs[0].shape[:1] if graphs[0].inputs else ()
        larger = {
            key: {
                name: np.concatenate([v, v[..., ::-1], v])
                if v.ndim > 1 and v.shape[:1] == batch
                else v
                for name, v in fed.items()
            }
            for key, fed in calls.items()
        }
        sizes = self.worker.call(reference.open_sizes, model_bytes(case.model), calls, larger)
        for tensor in tensors:
            tensor.shape_signature = sizes.get(tensor.name, ())
        return [calls, larger] if sizes else [calls]


def calls_of(case: Case) -> Calls:
    return {
        signature.key: {name: case.feeds[tensor] for name, tensor in signature.inputs.items()}
        for signature in case.model.signatures
    }


def _has_stored_shapes(case: Case, outputs: Calls) -> bool:
    ports = ((s.key, *port) for s in case.model.signatures for port in s.outputs.items())
    return all(outputs[key][name].shape == tensor.shape for key, name, tensor in ports)


def difference(trial: Trial, actual: Calls) -> str | None:
    """The first output that is further from the input's than rounding explains."""

    @cache
    def leeway() -> dict[str, np.ndarray]:
        try:
            return trial.worker.call(reference.leeway, trial.source.read_bytes(), trial.calls)
        except NativeError:  # an op that does not run alone
            return {}

    for key, outputs in trial.expected.items():
        for name, wanted in outputs.items():
            found = actual[key][name]
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                return f"{name} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
            if wanted.dtype.kind == "c":
                wanted, found = (np.stack([each.real, each.imag]) for each in (wanted, found))
            is_float, (a, b) = wanted.dtype.kind == "f", np.float64([wanted, found])
            # Which of the two a layer makes of an infinity depends on the processor.
            is_equal = (a == b) | (np.isnan(a) & ~np.isfinite(b))
            with np.errstate(invalid="ignore"):
                errors = np.nan_to_num(np.where(is_equal, 0, abs(a - b)), nan=np.inf, posinf=np.inf)
            errors -= is_float * _TOLERANCE * np.maximum(1, np.where(np.isfinite(a), abs(a), 0))
            if (errors > 0).any() and (
                is_off := errors > leeway().get(name.partition("_")[0], 0)
            ).any():
                at = tuple(np.argwhere(is_off)[0].tolist())
                share = f"{is_off.sum()} of {is_off.size}"
                return f"{name}{list(at)} is {found[at]}, not {wanted[at]} ({share} differ)"
    return None


def on_the_cpu(trial: Trial) -> tuple[str, str] | None:
    try:
        actual = trial.worker.call(reference.run, trial.file.read_bytes(), trial.calls)
    except NativeError as error:
        actual = str(error)
    detail = actual if isinstance(actual, str) else difference(trial, actual)
    return (WRONG_ON_CPU, detail) if detail else None


def on_the_gpu(trial: Trial) -> tuple[str, str] | None:
    if any(op.type in ("IF", "WHILE", COMPOSITE) for op in trial.outcome.instance.flow.ops):
        trial.worker.__exit__()  # a process logs the end of delegation only once
    try:
        taken, actual = trial.worker.call(run_with_gpu, trial.file, trial.calls, trial.expected)
    except TacOptError as error:
        trial.worker.__exit__()  # its GPU may be lost
        return FAILS, str(error)
    if taken != (planned := planned_on_gpu(trial.outcome)):
        return NOT_FOLLOWED, f"partitions and their ops: {taken}, not {planned}"
    detail = difference(trial, actual)
    return (WRONG, detail) if detail else None
