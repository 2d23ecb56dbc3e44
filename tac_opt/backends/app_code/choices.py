"""What an app tries on each chip, and in which order. It is the same in every language."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from tac_opt.backends.runtimes import Runtime
from tac_opt.schemas.fleet import Ask


class Choice(NamedTuple):
    accelerators: tuple[str, ...]  # beside the CPU
    threads: int


Route = tuple[Choice, ...]  # each is tried if the one before fails; the last is the CPU alone


class Branch(NamedTuple):
    socs: list[str]
    profiles: list[str]
    route: Route


@dataclass(frozen=True)
class App:
    file: str
    in_float32: bool
    default: Route
    branches: Sequence[Branch]  # for the chips on which another route is better
    needs_opencl: bool = False  # the classic delegate fails on the file with OpenGL, or is wrong

    @property
    def on_any_chip(self) -> "App":
        """For code that cannot tell one chip from another."""
        return replace(self, branches=())

    @property
    def choices(self) -> set[Choice]:
        return {*self.default, *(choice for branch in self.branches for choice in branch.route)}

    def uses(self, accelerator: str) -> bool:
        return any(accelerator in choice.accelerators for choice in self.choices)


def app_for(file: str, runtime: Runtime, asks: Sequence[Ask], in_float32: bool) -> App:
    """`asks` are that runtime's, and there is at least one."""
    if in_float32 and not runtime.sets_precision:
        asks = [structs.replace(ask, accelerators=["CPU"]) for ask in asks]
    if not runtime.sets_threads:
        asks = [structs.replace(ask, threads=None) for ask in asks]
    routes = [(ask, _route(ask, asks)) for ask in asks]
    default = _default(routes)
    by_soc: dict[str, tuple[Ask, Route]] = {}
    # Of two asks for one chip, that for its NPU comes first: the other is its fallback.
    for ask, route in sorted(routes, key=lambda pair: (not _has_npu(pair[0]), -pair[0].weight)):
        by_soc = dict.fromkeys(ask.socs, (ask, route)) | by_soc
    branches: dict[Route, Branch] = {}
    for soc, (ask, route) in sorted(by_soc.items()):
        if route != default:
            branch = branches.setdefault(route, Branch([], [], route))
            branch.socs.append(soc)
            branch.profiles.extend({ask.profile}.difference(branch.profiles))
    return App(file, in_float32, default, list(branches.values()))


def _route(ask: Ask, asks: Sequence[Ask]) -> Route:
    first = _choice(ask)
    if not first.accelerators:
        return (first,)
    # An ask whose accelerator does all the work may name one thread, which is slow without it.
    cpu = Choice((), max(_choice(each).threads for each in asks))
    if not _has_npu(ask):
        return first, cpu
    if ask.without_npu:
        spare = structs.replace(ask, accelerators=ask.without_npu)
        return first, *([cpu] if _has_npu(spare) else _route(spare, asks))
    if others := [each for each in asks if each.profile == ask.profile and not _has_npu(each)]:
        return first, *_route(max(others, key=lambda each: each.weight), asks)
    # Only such an ask shows that the file is right on the GPU, when no NPU has taken its share.
    has_gpu = any(_choice(each).accelerators == ("GPU",) for each in asks)
    return first, *[Choice(("GPU",), first.threads)] * has_gpu, cpu


def _default(routes: Sequence[tuple[Ask, Route]]) -> Route:
    """The route of all, or else the weightiest that needs no NPU, for chips that no ask names."""
    if len({route for _, route in routes}) == 1:
        return routes[0][1]
    weights: dict[Route, float] = defaultdict(float)
    for ask, route in [pair for pair in routes if not _has_npu(pair[0])] or routes:
        weights[route[_has_npu(ask) :]] += ask.weight
    return max(weights, key=weights.__getitem__)


def _choice(ask: Ask) -> Choice:
    return Choice(tuple(kind for kind in ask.accelerators if kind != "CPU"), ask.threads or 1)


def _has_npu(ask: Ask) -> bool:
    return "NPU" in ask.accelerators
