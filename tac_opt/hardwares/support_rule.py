"""The schema of support rules. docs/profiles.md describes every key."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tac_opt.base import suggest
from tac_opt.hardwares.conditions import CHECKS
from tac_opt.model import DTYPE_BITS
from tac_opt.tflite import schema

TypeName = Literal["float32", "float16", "int8", "uint8", "int16", "hybrid", "mixed"]
Whole = Annotated[int, Meta(ge=0)]
Position = Annotated[str, Meta(pattern=r"^(0|[1-9][0-9]{0,3})$")]

# The options that hold an enum, whose values a rule gives by name.
OPTION_ENUMS = {
    option: schema.enum_values(enum)
    for option, enum in {
        "fused_activation_function": schema.generated.ActivationFunctionType,
        "kernel_type": schema.generated.LSTMKernelType,
        "mode": schema.generated.MirrorPadMode,
        "padding": schema.generated.Padding,
        "weights_format": schema.generated.FullyConnectedOptionsWeightsFormat,
    }.items()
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
    return sorted("".join(f"_{c.lower()}" if c.isupper() else c for c in f) for f in fields)
