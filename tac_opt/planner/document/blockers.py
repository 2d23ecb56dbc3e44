"""Sorts what each accelerator refuses by cause: what the rewrites remove, and what remains."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import asdict

from tac_opt.formulation.candidates import Candidate
from tac_opt.formulation.cost_sources import cost_sources
from tac_opt.formulation.instance import Instance
from tac_opt.hardwares.conditions import Refusal
from tac_opt.planner.document.changes import rewrite_names
from tac_opt.planner.search import Found
from tac_opt.schemas import changes as schema
from tac_opt.schemas.explanation import Place, RemovedBlocker
from tac_opt.transforms.cleanup import LOWEST_VERSION


class Refused(NamedTuple):
    """An op that no rewrite gets onto a device."""

    device: int
    kind: str  # as profiles spell it
    place: Place
    refusal: Refusal


def refused_as_stored(found: Found, chosen: list[Candidate]) -> list[schema.Refused]:
    """What rewrites can lift, and then what is left. `chosen` is by op of the plan's graph."""
    instance, request = found.instance, found.instance.request
    numbers = {place: number for number, place in enumerate(request.flow.places())}
    kinds = {device.kind: n for n, device in reversed([*enumerate(instance.devices)])}

    def is_taken(place: Place, device: int) -> bool:
        return all(
            instance.devices[chosen[part].site.device].kind == instance.devices[device].kind
            or (not chosen[part].recipe and instance.candidates.by_op[part].runs_plainly_on(device))
            for part in instance.op_map.parts(numbers[place])
        )

    entries = []
    for each in removed(found):
        is_gone = all(is_taken(place, kinds[each.device]) for place in each.ops)
        entries.append(schema.Refused(**asdict(each), is_removed=is_gone))
    for (device, cause), left in grouped(found, cause_of).items():
        types, kind = [*dict.fromkeys(op.kind for op in left)], request.devices[device].kind
        entries.append(
            schema.Refused(kind, cause, types, places_of(left), [], False, commonest(left).hint)
        )
    return entries


def grouped(found: Found, key: Callable[[Refused], str]) -> dict[tuple[int, str], list[Refused]]:
    """What remains, by device and key."""
    groups: dict[tuple[int, str], list[Refused]] = {}
    for refused in _remaining(found):
        groups.setdefault((refused.device, key(refused)), []).append(refused)
    return groups


def cause_of(op: Refused) -> str:
    return op.refusal.cause or op.refusal.reason


def places_of(refused: list[Refused]) -> list[Place]:
    return list(dict.fromkeys(op.place for op in refused))


def commonest(refused: list[Refused]) -> Refusal:
    return Counter(op.refusal for op in refused).most_common(1)[0][0]


def _remaining(found: Found) -> Iterator[Refused]:
    """What each accelerator still refuses of the graph that is fitted to it."""
    for device, instance in found.variants.fitted.items():
        places = instance.places()
        for op, candidates in enumerate(instance.candidates.by_op):
            kind, refusal = instance.flow.ops[op].profile_name, candidates.refusals.get(device)
            if candidates.is_fixed or kind.startswith("BUILTIN_"):
                continue  # no profile can offer these
            if refusal and instance.problem.allowed[op, device]:
                yield Refused(device, kind, places[op], refusal)


def removed(found: Found) -> Iterator[RemovedBlocker]:
    """By accelerator and cause, the refusals that rewrites lift."""
    request = found.instance.request
    places, cleaned = request.flow.places(), found.variants.clean.op_map.changes
    for device, instance in found.variants.fitted.items():
        by_cause: dict[str, list[tuple[int, list[str]]]] = {}
        for op, refusal, names in _lifted(found.variants.stored, instance, device):
            by_cause.setdefault(refusal.cause or refusal.reason, []).append((op, names))
        for cause, lifted in sorted(by_cause.items(), key=lambda item: -len(item[1])):
            kinds = dict.fromkeys(request.flow.ops[op].kind for op, _ in lifted)
            # A version is lowered in passing, unless nothing else was done.
            telling = ([n for n in names if n != LOWEST_VERSION] or names for _, names in lifted)
            rewrites = dict.fromkeys(name for names in telling for name in names)
            # So are the passes that clean the graph up for every device.
            usual = {name for op, _ in lifted for name in cleaned.get(op, ())}
            in_order = sorted(rewrites, key=lambda name: (name in usual, name.startswith("Merge")))
            ops = [places[op] for op, _ in lifted]
            yield RemovedBlocker(request.devices[device].kind, cause, [*kinds], ops, in_order)


def _lifted(
    stored: Instance, fitted: Instance, device: int
) -> Iterator[tuple[int, Refusal, list[str]]]:
    """The input's ops that the device takes only once they are rewritten."""
    source = cost_sources(stored.request)[device]
    offers = [offered.cheapest_on(device) for offered in fitted.candidates.by_op]
    for number, (op, offered) in enumerate(stored.offers()):
        parts = (offers[part] for part in fitted.op_map.parts(number))
        if offered.runs_plainly_on(device) or not all(parts):
            continue
        refusal = offered.refusals.get(device)
        refusal = refusal or source.answer(source.device.as_computed(op)).refusal
        if names := rewrite_names(fitted, number, offers):
            yield number, refusal or Refusal("the cost file lists it as refused"), names
