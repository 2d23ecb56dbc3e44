"""Everything that a user can ask of a solve, from Python or the command line."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict, cast

from tac_opt.base import InputError, PathLike, suggest
from tac_opt.schemas.precision import GpuPrecision

DEFAULT_PROFILE = "galaxy-s25"
SOLVERS = ("auto", "cp-sat")
OBJECTIVES = ("latency", "throughput")
IO_TYPES = ("int8", "uint8", "int16")
GPU_PRECISIONS = ("float16", "float32")
# By value of --language, how its keys in `snippets` start.
LANGUAGES = {
    "kotlin": "Kotlin",
    "kotlin-interpreter": "Kotlin (Interpreter)",
    "swift": "Swift",
    "cpp": "C++",
    "python": "Python",
    "javascript": "JavaScript",
}
DEFAULT_MAX_ERROR = 0.05  # of narrowing, on the calibration data
VERIFIED_ERROR = 0.25  # what `verify` allows narrowing, in the worst call and on any inputs
DEFAULT_TRIALS = 12
DEFAULT_RUN_SECONDS = 120
MAX_THREADS = 256
_MOST_FAULT_FILES = 9


class Settings(TypedDict, total=False):
    """The keyword arguments of `solve`. Each is the flag of the same name; all are optional."""

    filters: PathLike | None
    descriptor_set: PathLike | None
    profile: PathLike | None
    fleet: Sequence[PathLike] | Mapping[str, float] | str | None  # each NAME or NAME:WEIGHT
    devices: Sequence[str] | str | None
    threads: int | None
    overrides: Mapping[str, object]  # --set, as in {"GPU.launch_cost": 500}
    costs: PathLike | None
    input_shapes: Mapping[str, Sequence[int]]
    signature: str | None
    pins: Sequence[str]
    max_partitions: int | Mapping[str, int] | None  # the key "*" stands for every accelerator
    objective: str  # one of OBJECTIVES
    max_latency: float | None
    io_device: str
    keep_types: bool
    rewrites: bool
    lossy_rewrites: bool
    calibration: PathLike | None
    max_error: float | None
    io_type: str | None  # one of IO_TYPES
    deploy: PathLike | None
    runtime: Sequence[str] | str | None  # what will load the deployed file
    max_growth: float | None
    max_slowdown: float | None
    check: bool
    inputs: PathLike | None
    gpu_precision: str  # auto, or one of GPU_PRECISIONS
    compile: bool
    solver: str  # one of SOLVERS
    time_limit: float | None
    progress: Callable[[str], None] | None


class TuneSettings(Settings, total=False):
    """The keyword arguments of `tune`, which needs `deploy`."""

    target: str
    remote_python: str | None
    tolerance: float | None
    seed: int
    max_trials: int
    timing: bool
    save_costs: PathLike | None
    run_time_limit: float | None


def tuning_files(settings: TuneSettings) -> tuple[Path, list[tuple[Path, Path]]]:
    """What tuning may write beside the deployed file: costs, and faults' models and inputs."""
    deployed = Path(settings.get("deploy") or "")

    def beside(suffix: str) -> Path:
        return deployed.parent / f"{deployed.stem}.{suffix}"

    numbers = range(1, _MOST_FAULT_FILES + 1)
    faults = [(beside(f"fault{n}.tflite"), beside(f"fault{n}.npz")) for n in numbers]
    return Path(settings.get("save_costs") or beside("costs.json")), faults


def input_files(settings: Settings) -> list[PathLike | None]:
    """The files that these settings read, which no output may replace."""
    keys = ("filters", "descriptor_set", "profile", "costs", "calibration", "inputs")
    profiles = [name for name, _ in fleet_weights(settings) or ()]
    return [*(cast(PathLike | None, settings.get(key)) for key in keys), *profiles]


def is_one_file(settings: Settings) -> bool:
    """Whether the plan is for a file that an app loads, be it written or not."""
    return settings.get("deploy") is not None or settings.get("fleet") is not None


def fleet_weights(settings: Settings) -> list[tuple[str, float]] | None:
    """`fleet` as profiles and their weights, however it was given."""
    if (named := settings.get("fleet")) is None:
        return None
    if isinstance(named, Mapping):
        weights = [*named.items()]
    else:
        entries = named.split(",") if isinstance(named, str) else [str(n) for n in named]
        weights = [_weighted(entry.strip()) for entry in entries if entry.strip()]
    for name, weight in weights:
        if not (isinstance(weight, int | float) and 0 < weight < math.inf):
            raise InputError(f"--fleet: the weight of {name} is {weight}; give a number above 0")
    return weights


def _weighted(entry: str) -> tuple[str, float]:
    name, colon, weight = entry.rpartition(":")
    if not colon or os.path.exists(entry):  # noqa: PTH110 (never raises)
        return entry, 1.0
    try:
        return name.strip(), float(weight)
    except ValueError:
        raise InputError(
            f"--fleet: {entry!r} is neither a file nor NAME:WEIGHT, such as pixel-9:2"
        ) from None


def checked_error(error: float) -> float:
    if not 0 <= error < math.inf:
        raise InputError(f"--max-error: {error} is not a relative error from 0 up, such as 0.05")
    return error


def asked_precision(settings: Settings) -> GpuPrecision | None:
    """None if the choice is left to the tool."""
    names = ("auto", *GPU_PRECISIONS)
    if (name := settings.get("gpu_precision", "auto").lower()) not in names:
        raise InputError(f"--gpu-precision: no {name!r}; {suggest(name, names)}")
    return None if name == "auto" else cast(GpuPrecision, name)


def asked_threads(settings: Settings) -> int | None:
    threads = settings.get("threads")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise InputError(f"--threads: {threads} is not a number from 1 to {MAX_THREADS}")
    return threads


def profile_name(settings: Settings) -> PathLike:
    return DEFAULT_PROFILE if (named := settings.get("profile")) is None else named


def device_names(settings: Settings) -> list[str] | None:
    """`devices` as a list, however it was given."""
    names = settings.get("devices")
    return names.split(",") if isinstance(names, str) else None if names is None else list(names)
