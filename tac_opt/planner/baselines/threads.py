"""What an app can do without this tool or an accelerator: give the CPU more threads."""

import math
from dataclasses import replace

from tac_opt.backends.runtimes import COMPILED_MODEL, INTERPRETER
from tac_opt.base import plural
from tac_opt.formulation.instance import Instance
from tac_opt.hardwares.hardware import Hardware, estimate, thread_counts, with_threads
from tac_opt.placement import CPU, Score
from tac_opt.placement.scoring import Violation
from tac_opt.schemas.plan import ON_THREADS

_RUNTIMES = {COMPILED_MODEL, INTERPRETER}  # in which the app sets the number


def threads_baseline(stored: Instance, on_cpu: Score) -> dict[str, Score]:
    """`on_cpu` at the best other number of threads, by name, if that is faster."""
    request, cpu = stored.request, stored.devices[CPU]
    listed = request.device_costs.get(cpu.kind)
    is_timed = listed is not None and bool(listed.has_times or listed.tuned)
    is_settled = request.threads_are_fixed or request.throughput is not None or is_timed
    if is_settled or not (on_cpu.feasible and _RUNTIMES.issuperset(request.loaders.planned)):
        return {}
    others = (threads for threads in thread_counts(cpu) if threads != cpu.spec.threads)
    costs = {n: _op_costs(stored, on_cpu, with_threads([cpu], n)[CPU]) for n in others}
    threads = min(costs, key=costs.__getitem__, default=None)
    if threads is None or costs[threads] >= on_cpu.parts["ops"] * (1 - 1e-9):
        return {}
    broken = [Violation("the plan's number of CPU threads")]
    faster = replace(on_cpu, parts=on_cpu.parts | {"ops": costs[threads]}, violations=broken)
    return {ON_THREADS + plural(threads, "thread"): faster}


def threads_of(baseline: str | None) -> int | None:
    """The number in the name of such a baseline; None for any other."""
    if baseline is None or not baseline.startswith(ON_THREADS):
        return None
    count = baseline.removeprefix(ON_THREADS).partition(" ")[0]
    return int(count) if count.isdecimal() else None


def _op_costs(stored: Instance, on_cpu: Score, other: Hardware) -> float:
    """Scaling what each op pays keeps its loops' passes, and prices no accelerator again."""
    ratios: dict[int, float] = {}  # alike ops share their candidates
    for op, offered in stored.offers():
        if id(offered) not in ratios:
            cost = estimate(op, stored.devices[CPU])
            ratios[id(offered)] = estimate(op, other) / cost if cost else 1
    paid = stored.problem.op_costs.paid(on_cpu.sites).tolist()
    pairs = zip(paid, stored.candidates.by_op, strict=True)
    return math.fsum(cost * ratios[id(offered)] for cost, offered in pairs)
