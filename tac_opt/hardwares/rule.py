"""The schema of support rules. docs/support.md describes every key."""

from typing import Literal

from msgspec import Struct

TypeName = Literal["float32", "float16", "int8", "uint8", "int16", "hybrid", "mixed"]


class Table(Struct, forbid_unknown_fields=True, kw_only=True):
    """A table of a profile, in which a misspelt key is an error."""


class Rule(Table):
    """Conditions under which a device runs some ops. Later rules override earlier ones."""

    ops: list[str] | None = None  # None: every op
    types: list[TypeName] | None = None
    widen: bool | None = None


class RuleSet(Table):
    """A built-in file of rules, which a device names with `rule_set`."""

    description: str
    rules: list[Rule]
