"""What a plan says of the phones that share its file. See docs/reference/reports.md."""

from msgspec import Struct


class Ask(Struct, kw_only=True):
    """What an app asks of one runtime on one kind of phone."""

    profile: str
    runtime: str  # as `--runtime` spells it
    accelerators: list[str]  # in the order in which LiteRT applies them, the CPU last
    threads: int | None = None  # of the CPU; None if the profile does not say
    weight: float = 1.0  # its share of the fleet
    platform: str = "android"  # or ios, or linux
    socs: list[str] = []  # the names under which the system reports that phone's chip
    without_npu: list[str] = []  # where the NPU fails, or the app lacks its libraries


class Member(Ask, kw_only=True):
    """One phone under one runtime. Its totals are estimates, in the plan's unit."""

    total: float
    input_total: float  # the best that it reaches with the input
    best_total: float  # and with a file of its own
    input_accelerators: list[str]  # what to ask for to reach `input_total`
    total_without_npu: float | None = None
    partitions: dict[str, int] = {}
    accelerated: float | None = None  # the share of the arithmetic


class FleetScore(Struct):
    """The weighted mean of each member's `total` over its `best_total`."""

    mean: float
    lower_bound: float  # on the mean of any file; equal to it when the plan is optimal
    input_mean: float  # the same of `input_total`


class Growth(Struct):
    """The limit on the deployed file's size, in bytes."""

    input_size: int
    most: int
    # If the limit held the plan back: the size of the best file without it, and the share of the
    # total, or of a fleet's mean, that such a file would save.
    unlimited_size: int | None = None
    unlimited_saving: float | None = None
