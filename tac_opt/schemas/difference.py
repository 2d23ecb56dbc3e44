"""What changed between two plans. docs/reference/reports.md describes every field."""

from collections import Counter
from collections.abc import Hashable

from msgspec import Struct

from tac_opt.base import PathLike
from tac_opt.schemas.plan import Cost, PlacedOp, Plan, plan_file


class Summary(Struct):
    """One plan's figures."""

    model: str
    profile: str
    unit: str
    status: str
    cost: Cost
    partitions: dict[str, int]
    accelerated: float | None
    best_baseline: str | None
    gain: float | None
    period: float | None = None


class OpChange(Struct):
    """An op that only one plan has, or that runs on another device, in another type or form."""

    before: PlacedOp | None
    after: PlacedOp | None


class Difference(Struct):
    before: Summary
    after: Summary
    ops: list[OpChange]
    repriced: int  # how many of the other ops have another cost


def diff(before: Plan | PathLike, after: Plan | PathLike) -> Difference:
    """Compares two plans, or the files or folders that hold them, as `tac-opt diff` does."""
    old, new = (p if isinstance(p, Plan) else Plan.load(plan_file(p)) for p in (before, after))
    return _compare(old, new)


def _compare(before: Plan, after: Plan) -> Difference:
    """Ops are paired by name and type, since a changed model renumbers them; then by place."""
    pairs: dict[int, PlacedOp] = {}
    unpaired = dict(enumerate(before.ops))
    for field in ("name", "index"):
        old = _by_occurrence(unpaired, field)
        new = _by_occurrence({n: op for n, op in enumerate(after.ops) if n not in pairs}, field)
        pairs |= {new[name]: unpaired.pop(old[name]) for name in new.keys() & old.keys()}
    changes, repriced = [], 0
    for number, op in enumerate(after.ops):
        was = pairs.get(number)
        if was is None or _how(was) != _how(op):
            changes.append(OpChange(was, op))
        else:
            repriced += was.cost != op.cost
    changes += [OpChange(op, None) for op in unpaired.values()]
    return Difference(_summary(before), _summary(after), changes, repriced)


def _by_occurrence(ops: dict[int, PlacedOp], field: str) -> dict[Hashable, int]:
    """Names may repeat, so the second op of a name pairs with the second."""
    seen: Counter[Hashable] = Counter()
    numbers: dict[Hashable, int] = {}
    for number, op in ops.items():
        key = (op.subgraph, op.type, op.custom_code, getattr(op, field))
        seen[key] += 1
        numbers[key, seen[key]] = number
    return numbers


def _how(op: PlacedOp) -> tuple[str, str, str | None]:
    return op.device, op.inference_type, op.rewrite


def _summary(plan: Plan) -> Summary:
    return Summary(*(getattr(plan, name) for name in Summary.__struct_fields__))
