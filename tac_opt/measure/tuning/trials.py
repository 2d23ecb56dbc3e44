"""The files that tuning can try: the input as stock runtimes divide it, and the solver's plans."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tac_opt.backends.claims import steered_devices, unwary
from tac_opt.formulation.instance import Instance, formulate_as_stored
from tac_opt.formulation.request import Request
from tac_opt.measure.tuning.prices import Factors, Price, price_parts
from tac_opt.placement import CPU, Score, score
from tac_opt.planner.baselines.delegate import delegate_sites
from tac_opt.planner.lowering.ops import Lowering
from tac_opt.planner.lowering.raising import raise_functions
from tac_opt.planner.marking import one_file, unmarked
from tac_opt.planner.pipeline import Outcome, materialize
from tac_opt.planner.search import Found
from tac_opt.planner.variants import GraphVariants
from tac_opt.solver.state import Solution


@dataclass(frozen=True, eq=False)
class TrialFile:
    found: Found
    parts: dict[Price, float]  # of its total, at the prices with which tuning began
    key: Hashable  # equal for trial_files that are the same file
    baseline: str | None = None
    stock_devices: Sequence[int] = ()  # that a baseline asks for
    feasible: bool = True
    is_as_priced: bool = True  # false if the real runtime may divide it otherwise
    known_faults: Sequence[str] = ()  # kinds of op that a baseline's accelerator may get wrong

    def outcome(self, found: Found, reasons: list[str]) -> Outcome:
        """`found` is its own, at any prices."""
        outcome = materialize(found, reasons)
        if self.baseline is None:
            return outcome
        file = unmarked(found.instance, outcome.functions, self.stock_devices)
        return replace(outcome, one_file=file)


def planned(found: Found, factors: Factors) -> TrialFile:
    """`factors` are those with which it was found."""
    instance, placed = found.instance, found.best
    return TrialFile(found, price_parts(instance, placed, factors), key_of(instance, placed))


def stock_files(request: Request) -> Iterator[TrialFile]:
    """The CPU, each accelerator, and all together. A stock runtime knows of no constraint."""
    cpu, *accelerators = request.devices
    devices = [cpu, *map(unwary, accelerators)]
    bare = replace(
        request, devices=devices, rewrites=None, precision=None, one_file=False, faults={}
    )
    uncapped = [cpu, *(own.with_spec(max_partitions=None) for own in devices[1:])]
    bound, free = map(formulate_as_stored, (bare, replace(bare, rules=[], devices=uncapped)))
    present = sorted({*steered_devices(devices).values()} - request.failures.keys())
    choices = {"cpu": [], **{f"delegate:{devices[n].name}": [n] for n in present}}
    for name, asked in (choices | ({"delegate": present} if present[1:] else {})).items():
        sites = delegate_sites(free, asked)
        placed = score(bound.problem, sites)
        marks, uses_all = _marks_needed(bound, placed), placed.partitions.keys() == set(asked)
        is_exact = uses_all and not marks
        is_bound = bool(request.rules) or any(devices[n].spec.max_partitions == 0 for n in asked)
        yield TrialFile(
            Found(bound, Solution(placed, 0, None), 0, GraphVariants(bound, bound, {}), {}),
            price_parts(bound, placed, {}),
            key_of(bound, placed) if is_exact else name,
            name,
            asked,
            feasible=placed.feasible and (is_exact or not is_bound),
            is_as_priced=uses_all and marks <= {"cpu_call"},
            known_faults=_known_faults(request, bound.problem.site_devices[sites].tolist()),
        )


def _known_faults(request: Request, homes: list[int]) -> list[str]:
    kinds = []
    for number, (op, home) in enumerate(zip(request.flow.ops, homes, strict=True)):
        device = request.devices[home]
        refusal = None if home == CPU else device.refusal(device.as_computed(op))
        if (refusal and refusal.is_fault) or home in request.faults.get(number, ()):
            kinds.append(op.kind)
    return list(dict.fromkeys(kinds))


def key_of(instance: Instance, placed: Score) -> Hashable:
    """A request makes each form of its graph once."""
    chosen = instance.candidates.chosen(placed.sites)
    return id(instance.flow), *((c.site, *(c.recipe.names if c.recipe else ())) for c in chosen)


def _marks_needed(instance: Instance, placed: Score) -> set[str]:
    """To make a runtime follow the placement. Without them, it may take other ops."""
    functions = raise_functions(instance, placed, Lowering(instance, placed.sites))
    marked = one_file(instance, functions)
    return {"none would do"} if marked is None else {mark.kind for mark in marked.marks}
