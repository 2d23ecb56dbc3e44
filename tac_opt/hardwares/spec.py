"""The schema of a profile file. docs/reference/profiles.md describes every key."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tac_opt.base import suggest
from tac_opt.hardwares.conditions import CHECKS
from tac_opt.model import DTYPE_BITS
from tac_opt.schemas.costs import MAX_PRICE, Count, Family, Price
from tac_opt.tflite import schema
from tac_opt.tflite.schema import generated

TypeName = Literal["float32", "float16", "int8", "uint8", "int16", "hybrid", "mixed"]
Whole = Annotated[int, Meta(ge=0)]
Position = Annotated[str, Meta(pattern=r"^(0|[1-9][0-9]{0,3})$")]

# The options that hold an enum, whose values a rule gives by name.
OPTION_ENUMS = {
    "fused_activation_function": schema.enum_values(generated.ActivationFunctionType),
    "kernel_type": schema.enum_values(generated.LSTMKernelType),
    "mode": schema.enum_values(generated.MirrorPadMode),
    "padding": schema.enum_values(generated.Padding),
    "weights_format": schema.enum_values(generated.FullyConnectedOptionsWeightsFormat),
}


class Table(Struct, forbid_unknown_fields=True, kw_only=True):
    """A table of a profile, in which a misspelt key is an error."""


class Range(Table):
    """Both ends are included."""

    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        if self.min is None and self.max is None:
            raise ValueError("a range needs `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`; swap them")


class Operand(Table):
    """Conditions on the input or output at one position."""

    present: bool | None = None
    constant: bool | None = None
    dtypes: list[str] | None = None
    ranks: list[Whole] | None = None
    max_elements: Whole | None = None
    max_channels: Whole | None = None  # the size of the last axis
    values: Range | None = None  # of a small integer constant, such as strides

    def __post_init__(self) -> None:
        check_names("tensor type", self.dtypes or (), DTYPE_BITS)


Allowed = list[bool | float | str] | Range


class SupportRule(Table):
    """Conditions under which a device runs some ops. Later rules override earlier ones."""

    ops: list[str] | None = None  # None: every op
    chips: list[str] | None = None  # None: every chip
    hint: str | None = None  # for refusals by this rule's own keys
    is_fault: bool = False  # beyond its limits, the device takes ops and may get them wrong
    # Types
    types: list[TypeName] | None = None
    widen: bool | None = None
    dtypes: list[str] | None = None  # of tensors that are not constant
    # Shapes
    dynamic_shapes: bool | None = None
    max_rank: Whole | None = None
    max_rank_of: dict[str, Whole] | None = None  # by dtype
    max_batch: Whole | None = None
    max_dimension: Whole | None = None
    # Operands
    max_inputs: Whole | None = None
    max_runtime_inputs: Whole | None = None
    max_constant_inputs: Whole | None = None
    inputs: dict[Position, Operand] = {}
    outputs: dict[Position, Operand] = {}
    # The op itself
    max_version: Whole | None = None
    options: dict[str, Allowed] = {}
    checks: list[str] = []
    skip_checks: list[str] = []

    def __post_init__(self) -> None:
        check_names("tensor type", [*(self.dtypes or ()), *(self.max_rank_of or ())], DTYPE_BITS)
        check_names("check", self.checks + self.skip_checks, CHECKS)
        for option, allowed in self.options.items():
            check_names("op option", [option], _option_names())
            words = [] if isinstance(allowed, Range) else [v for v in allowed if isinstance(v, str)]
            if words and option not in OPTION_ENUMS:
                raise ValueError(f"give the values of {option} as numbers, true or false")
            check_names(f"value of {option}", words, OPTION_ENUMS.get(option, ()))


class RuleSet(Table):
    """A built-in file of rules, which a device names with `rule_set`."""

    description: str
    rules: list[SupportRule]
    extends: str | None = None  # another set, whose rules come first
    caveat: str = ""  # a note for every plan that relies on them
    chips: list[str] = []  # those that it was checked for, if it tells them apart
    model_checks: list[str] = []


def check_names(noun: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"no {noun} is called {name!r}; {suggest(name, known)}")


@cache
def _option_names() -> list[str]:
    tables = [table for codes in schema.OPTION_CODES for table in codes if table != "NONE"]
    fields = {field for table in tables for field in vars(schema.pack_options(table, {}))}
    return sorted(map(schema.snake_case, fields))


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
    """Operations a microsecond, by family of op; see `pricing.py`."""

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


class Stalls(Table):
    """What large tensors cost a device that works from memory on its chip; see `stalls.py`."""

    on_chip: Annotated[int, Meta(ge=1)]  # bytes, where a float takes two
    tile: Annotated[int, Meta(ge=1, le=65536)] = 1  # a matrix's sides should be multiples of it
    untiled: Price = 0  # further passes over one whose sides are not, for each fill of the chip
    lanes: Annotated[int, Meta(ge=1, le=65536)] = 1  # what a short row takes up in a TRANSPOSE
    tanh: Price = 0  # passes over the result of a TANH after arithmetic, in a large hidden layer
    square: Price = 0  # the same for such a tensor times itself


class Threading(Table):
    """How a CPU's op prices change with its threads; see `pricing.py`."""

    serial_share: Annotated[float, Meta(ge=0, le=1)]  # of an op's time, which threads do not divide
    sync_cost: Price = 0  # of waking the threads for one op, and waiting for them
    cores: Count = 4  # more threads than this gain nothing
    median_error: Price | None = None  # with another number of threads than `threads`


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
    stalls: Stalls | None = None  # which add to the prices from `rates`
    type_speedup: dict[TypeName, Ratio] = {}
    speedup: Ratio = 1
    holds_int8_as_uint8: bool = False  # so a QUANTIZE that only shifts between them is free
    op_cost_scale: Price = 1
    float32_slowdown: Ratio = 1.37  # of a GPU's ops; the median of 18 models on a Galaxy A56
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
    threads: Count | None = None  # of the CPU, which a plan assumes
    priced_threads: Count | None = None  # with which its prices hold; None: `threads`
    threading: Threading | None = None  # None: it has prices for no other number
    xnnpack: bool | None = None  # whether a CPU's `rates` are XNNPACK's; None: unless it is Micro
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
        if self.priced_threads not in (None, self.threads) and self.threading is None:
            raise ValueError("`priced_threads` differs from `threads`, which needs `threading`")


# Changing any of these leaves a device's `median_error` unknown.
PRICE_KEYS = frozenset(
    "prices rates stalls type_speedup speedup op_cost_scale launch_cost conversion_per_element "
    "upload_per_byte download_per_byte transfer_fixed cut_cost transfer_scale "
    "family_scale weight_cache stream_per_byte priced_threads threading".split()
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


Platform = Literal["android", "ios", "linux"]


class ProfileSpec(Table):
    format: int = PROFILE_FORMAT
    extends: str | None = None  # a built-in profile
    description: str = ""
    unit: str = "us"
    platform: Platform = "android"
    socs: list[str] = []  # what Android's `Build.SOC_MODEL` says there
    conventions: dict[str, bool] = {}  # changes to those that the unit implies
    default_devices: list[str] | None = None
    devices: dict[str, dict[str, object]] = {}  # validated one by one, to name the one at fault
