"""What a plan says was wrong with the input, and what was done. See docs/reference/reports.md."""

from msgspec import Struct

from tac_opt.schemas.explanation import Place


class Refused(Struct):
    """Ops of the input that an accelerator refuses, or gets wrong, for one cause."""

    device: str
    cause: str
    types: list[str]
    ops: list[Place]
    rewrites: list[str]  # after which it takes them, the telling ones first; empty if none helps
    is_removed: bool  # in this plan
    hint: str = ""  # for the model's author, if no rewrite helps


class OpForm(Struct):
    """An op, with the type and shape of each tensor that is no constant."""

    type: str
    inputs: list[str]
    outputs: list[str]


class Change(Struct):
    """All that one pass or rewrite did. Its costs are estimates, on the devices of the plan."""

    rewrite: str
    summary: str  # in plain words
    ops: list[Place]
    others: list[str]  # that also changed the ops of the example
    before: list[OpForm]  # an example: the start of its first group of connected ops
    after: list[OpForm]
    ops_before: int  # in that whole group
    ops_after: int
    # Of all its ops. Each is shared evenly among its changes, and one that the device refuses as
    # stored has the CPU's price.
    cost_before: float
    cost_after: float
