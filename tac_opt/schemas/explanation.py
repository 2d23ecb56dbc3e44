"""The findings of `explain`, and the schema of their JSON. See docs/reference/reports.md."""

from msgspec import Struct

Place = tuple[int, int]  # an op's subgraph and index


class Blocker(Struct):
    """Ops of one type that an accelerator refuses."""

    device: str
    type: str
    ops: list[Place]
    reason: str
    hint: str
    total: float
    saving: float
    flags: list[str]  # with which `solve` gives that total


class Cause(Struct):
    """Ops of any type that an accelerator refuses for one cause, and that no rewrite helps."""

    device: str
    cause: str
    types: list[str]
    ops: list[Place]
    hint: str
    total: float
    saving: float
    flags: list[str]


class RemovedBlocker(Struct):
    """Ops that an accelerator refuses for one cause as they are stored, but not once rewritten."""

    device: str
    cause: str
    types: list[str]
    ops: list[Place]
    rewrites: list[str]


class ConstraintPrice(Struct):
    """A filter, pin or limit, and the optimum without it."""

    constraint: str
    total: float
    price: float


class Move(Struct):
    """The optimum with one op forced onto another device."""

    op: Place
    device: str
    total: float | None  # None if it cannot go there
    extra: float | None
    moved_with_it: list[Place]
    obstacle: str | None
    flags: list[str]


class Margin(Struct):
    """How far one kind of price can be off in one direction."""

    factor: float | None  # beyond which another plan wins; None if none does within the range
    probe: float  # twice as far off as that, or the end of the range
    optimum: float  # at the probe
    loss: float  # of keeping this plan, at the probe
    flags: list[str]


class Sensitivity(Struct):
    quantity: str
    lower: Margin
    higher: Margin


class Region(Struct):
    """Connected ops that the optimum and greedy run differently, or another part of the saving."""

    change: str
    ops: list[Place]
    saving: float


class Explanation(Struct):
    blockers: list[Blocker] = []
    prices: list[ConstraintPrice] = []
    moves: list[Move] = []
    sensitivities: list[Sensitivity] = []
    regions: list[Region] = []
    complete: bool = True  # false if time ran out; what is listed is still proved
    causes: list[Cause] = []
    removed: list[RemovedBlocker] = []
