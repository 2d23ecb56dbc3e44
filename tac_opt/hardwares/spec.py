"""The schema of a profile file. docs/profiles.md describes every key."""

from typing import Annotated, Literal

from msgspec import Meta, field

from tac_opt.hardwares.conditions import CHECKS
from tac_opt.hardwares.support_rule import SupportRule, Table, TypeName, check_names
from tac_opt.schemas.costs import MAX_PRICE, Count, Family, Price

PROFILE_FORMAT = 1
HOST = "CPU"
MICRO = "tflite-micro"  # the one rule set for a CPU
Ratio = Annotated[float, Meta(ge=1 / MAX_PRICE, le=MAX_PRICE)]
MAX_DEVICES = 12


class PriceRow(Table):
    """An op's price is `fixed + each * count`."""

    ops: list[str] | None = None  # None: every op that no other row lists
    count: Literal["weight_arithmetic", "input_elements", "output_elements"] = "output_elements"
    each: Price = 0
    fixed: Price = 0
    quantized_factor: Price = 1


class Rates(Table):
    """Operations a microsecond, by family of op; see `work.py`."""

    convolution: Ratio
    depthwise: Ratio
    matmul: Ratio
    recurrent: Ratio
    pooling: Ratio
    resize: Ratio
    reduction: Ratio
    elementwise: Ratio
    transcendental: Ratio
    movement: Ratio
    other: Ratio
    memory: Ratio  # bytes a microsecond
    weights: Ratio | None = None  # the same for constants; None: `memory`
    serial: Ratio | None = None  # of one output's chain of operations; None: they cost no more
    op_overhead: Price = 0
    channel_multiple: Annotated[int, Meta(ge=1, le=65536)] = 1


class DeviceSpec(Table):
    """One device's table."""

    plugin: str | None = None  # an entry point whose class answers for this device
    count: Annotated[int, Meta(ge=1, le=MAX_DEVICES)] = 1  # of identical devices
    # Support
    types: list[TypeName] | None = None  # None: every type
    widens: bool | None = None  # None: as its rules say
    dequantizes: bool | None = None  # None: whether it has a built-in rule set
    narrows: list[Literal["int8", "int16"]] = field(default_factory=lambda: ["int8", "int16"])
    needs_statistics: list[str] | None = None  # None: the built-in list
    value_identity: list[str] | None = None
    holds_floats: bool | None = None  # None: whether `types` allows float32
    rewrites: list[str] = []
    unsupported: list[str] = []
    assume_supported: list[str] = []  # for asking what support would be worth
    rule_set: str | None = None  # built-in rules, which come before `rules`
    rules: list[SupportRule] = []
    chip: str | None = None  # for rules that name chips
    model_checks: list[str] | None = None  # which every op must pass; None: the rule set's
    # Prices
    prices: list[PriceRow] = []
    rates: Rates | None = None
    type_speedup: dict[TypeName, Ratio] = {}
    speedup: Ratio = 1
    op_cost_scale: Price = 1
    family_scale: dict[Family, Price] = {}
    launch_cost: Price = 0
    conversion_per_element: Price = 0
    upload_per_byte: Price = 0
    download_per_byte: Price = 0
    transfer_fixed: Price = 0
    cut_cost: Price = 0
    transfer_scale: Price = 1
    direct_transfers: bool = False
    weight_cache: Count | None = None
    stream_per_byte: Price = 0
    threads: Count | None = None  # with which the CPU's prices hold
    median_error: Price | None = None  # of these prices, on networks that they were not fitted to
    # Limits
    max_partitions: Count | None = None
    weight_memory: Count | None = None
    max_partition_cost: Price | None = None
    max_partition_ops: Count | None = None
    max_partition_bytes: Count | None = None
    steering: str | None = None  # the backend through which one file steers it; None: by its rules
    # The `delegate` baseline
    delegate_partitions: Count = 1
    refuses_dynamic_graphs: bool = False

    def __post_init__(self) -> None:
        check_names("check", self.model_checks or (), CHECKS)


# Changing any of these leaves a device's `median_error` unknown.
PRICE_KEYS = frozenset(
    "prices rates type_speedup speedup op_cost_scale launch_cost conversion_per_element "
    "upload_per_byte download_per_byte transfer_fixed cut_cost transfer_scale "
    "family_scale weight_cache stream_per_byte".split()
)


def size_keys(spec: DeviceSpec) -> list[str]:
    """The caps on one partition that it sets."""
    keys = ("max_partition_cost", "max_partition_ops", "max_partition_bytes")
    return [key for key in keys if getattr(spec, key) is not None]


class Conventions(Table):
    """The ways in which upstream TAC counts otherwise than a real device."""

    free_int16_conversions: bool = False
    clusters_by_type: bool = False  # a function holds ops of one inference type
    compiled_ops_are_custom: bool = False  # they may go wherever a custom op may
    subgraphs_run_once: bool = False
    trusts_stored_shapes: bool = False
    delegates_keep_to_rules: bool = False  # so the baselines take no op that a rule calls a fault


class ProfileSpec(Table):
    format: int = PROFILE_FORMAT
    extends: str | None = None  # a built-in profile
    description: str = ""
    unit: str = "us"
    conventions: dict[str, bool] = {}  # changes to those that the unit implies
    default_devices: list[str] | None = None
    devices: dict[str, dict[str, object]] = {}  # validated one by one, to name the one at fault
