"""Everything that a user can ask of a solve, from Python or the command line."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict, cast

from tac_opt.base import PathLike

DEFAULT_PROFILE = "phone"
SOLVERS = ("auto", "cp-sat")


class Settings(TypedDict, total=False):
    """The keyword arguments of `solve`. Each is the flag of the same name; all are optional."""

    filters: PathLike | None
    descriptor_set: PathLike | None
    profile: PathLike
    devices: Sequence[str] | str | None
    overrides: Mapping[str, object]  # --set, as in {"GPU.launch_cost": 500}
    costs: PathLike | None
    input_shapes: Mapping[str, Sequence[int]]
    signature: str | None
    pins: Sequence[str]
    max_partitions: int | Mapping[str, int] | None  # the key "*" stands for every accelerator
    io_device: str
    keep_types: bool
    rewrites: bool
    lossy_rewrites: bool
    calibration: PathLike | None
    max_error: float | None
    solver: str  # one of SOLVERS
    time_limit: float | None
    progress: Callable[[str], None] | None


def input_files(settings: Settings) -> list[PathLike | None]:
    """The files that these settings read, which no output may replace."""
    keys = ("filters", "descriptor_set", "profile", "costs", "calibration")
    return [cast(PathLike | None, settings.get(key)) for key in keys]


def device_names(settings: Settings) -> list[str] | None:
    """`devices` as a list, however it was given."""
    names = settings.get("devices")
    return names.split(",") if isinstance(names, str) else None if names is None else list(names)
