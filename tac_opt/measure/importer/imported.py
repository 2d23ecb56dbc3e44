"""Turns a `benchmark_model` profile into one device's costs."""

import math
from collections.abc import Container, Hashable
from pathlib import Path

from tac_opt.base import InputError, PathLike, amount, first_few, plural
from tac_opt.graph.dataflow import host_only_reason
from tac_opt.graph.op_signature import op_signature
from tac_opt.hardwares.pricing import work_of
from tac_opt.measure.importer.kernels import WEIGHTED, Engine
from tac_opt.measure.importer.nodes import Node, placed_ops
from tac_opt.measure.importer.profile_rows import REMEDY, Profile, ProfileError, Row, read_profile
from tac_opt.measure.importer.trace import Trace, trace_of
from tac_opt.measure.measurement import Measurement, op_costs
from tac_opt.model import COMPOSITE, Model, Op
from tac_opt.schemas.costs import DeviceCosts, Verdict
from tac_opt.transforms.precision.widen import can_widen

_ACCELERATORS = ("GPU", "NPU", "NNAPI")
_NOTABLE_SHARE = 0.01
_LEFT = Verdict(refusal="the delegate left it on the CPU when it was profiled")
_Found = tuple[dict[Op, Verdict], list[str]]  # with warnings


def import_profile(model: Model, path: PathLike, device: str) -> Measurement:
    """One device's costs, from a profile of that model."""
    profile = read_profile(path)
    if not profile.rows and any(model.all_ops()):
        raise InputError(f"{path}: no per-op rows of regular runs; {REMEDY}")
    try:
        trace = trace_of(model, profile.rows)
    except ProfileError as error:
        raise InputError(f"{path}: {error}") from None

    threads = None
    if device != "CPU" and Engine.ACCELERATOR in map(trace.engine_of, trace.rows):
        verdicts, warnings = _of_accelerator(model, trace, device)
    else:
        verdicts, warnings = _of_cpu(model, trace, profile, path, device)
        threads = profile.threads
    if device == "GPU":
        verdicts = {op: verdict._replace(widened=can_widen(op)) for op, verdict in verdicts.items()}
    source = f"benchmark_model profile {Path(path).name}"
    costs = DeviceCosts(source, op_costs(model, verdicts), threads=threads)
    return Measurement({device: costs}, warnings)


def _of_cpu(model: Model, trace: Trace, profile: Profile, path: PathLike, device: str) -> _Found:
    warnings = []
    if device != "CPU":
        has_xnnpack = Engine.XNNPACK in map(trace.engine_of, trace.rows)
        if device in _ACCELERATORS and (has_xnnpack or profile.is_undelegated):
            raise InputError(
                f"{path}: every op ran on the CPU, so it says nothing of the {device}; "
                "profile with that device's delegate, or leave --devices out"
            )
        warnings.append(f"{path} shows only CPU kernels; their times are recorded as {device}'s")
    rows = [row for row in trace.rows if trace.engine_of(row) is not Engine.ACCELERATOR]
    times = _times(model, trace, rows, Engine.XNNPACK)
    if trace.rows and not times:
        raise InputError(
            f"{path}: no row gives an op's CPU time ({_some(trace.rows)}); profile "
            "with --use_xnnpack=false, or name the delegate's device with --devices"
        )
    # A subgraph that did not run says nothing of what the device supports.
    verdicts = {op: Verdict(times.get(op)) for op in [*placed_ops(trace.nodes), *times]}
    warnings += _row_warnings(trace, trace.rows, rows)
    blank = {op for _, op in model.all_ops() if not op.is_weight_op} - times.keys()
    return verdicts, warnings + _about(model, blank, f"no {device} figure for")


def _of_accelerator(model: Model, trace: Trace, device: str) -> _Found:
    rows = [row for row in trace.rows if trace.engine_of(row) is Engine.ACCELERATOR]
    verdicts = _proven_support(trace)
    blank = {op for op, verdict in verdicts.items() if verdict.refusal is None}
    for op, us in _times(model, trace, rows, Engine.ACCELERATOR).items():
        if op in blank:
            verdicts[op] = Verdict(us)
            blank.remove(op)
    unknown = set(placed_ops(trace.nodes)) - verdicts.keys()
    why = f"a delegate keeps only its largest partitions, so the {device}'s rules decide on"
    warnings = _row_warnings(trace, rows, rows) + _about(model, unknown, why)
    return verdicts, warnings + _about(model, blank, f"no {device} figure for")


def _about(model: Model, ops: set[Op], lead: str) -> list[str]:
    described = [op.describe(subgraph) for subgraph, op in model.all_ops() if op in ops]
    return [f"{lead} {plural(len(ops), 'op')}: {first_few(described)}"] if ops else []


def _times(model: Model, trace: Trace, rows: list[Row], engine: Engine) -> dict[Op, float]:
    """Ops that share a row share its time in proportion to their work."""
    times = {node: 0.0 for node in trace.folded if trace.engines.get(node) is engine}
    for row in rows:
        calls = trace.calls.get(row, [])
        shares = [share for nodes in calls for share in _shares(nodes)]
        whole = sum(share for _, share in shares)
        for node, share in shares:
            times[node] = times.get(node, 0) + row.us * len(calls) * share / whole

    totals: dict[tuple[Op, ...], float] = {}
    for node, us in times.items():
        for depth in range(len(node.path)):
            totals[node.path[: depth + 1]] = totals.get(node.path[: depth + 1], 0) + us
    least: dict[Op, float] = {}  # over an op's callers, so that none is left less than nothing
    for (*_, op), us in totals.items():
        least[op] = min(us, least.get(op, us))
    fused = [node.op for node in times if node.op.type == COMPOSITE and node in trace.engines]
    inside = {op: 0.0 for index in model.called_by(fused) for op in model.subgraphs[index].ops}
    return {op: us for op, us in (inside | least).items() if not op.is_weight_op}


def _shares(nodes: list[Node]) -> list[tuple[Node, float]]:
    """What is fused into a convolution costs nothing."""
    paying = {node for node in nodes if node.op.type in WEIGHTED} or set(nodes)
    works = [(node, work_of(node.op)) for node in nodes]
    return [(node, (1 + w.operations + w.traffic) * (node in paying)) for node, w in works]


def _row_warnings(trace: Trace, rows: list[Row], timed: list[Row]) -> list[str]:
    """One of each kind, however many of `rows` it is about. Only the `timed` are the device's."""
    warnings = []
    tied = [row for row in timed if row in trace.calls]
    if inferred := [row for row in tied if row not in trace.builtins]:
        shared = sum(sum(map(len, trace.calls[row])) > 1 for row in inferred)
        warnings.append(
            f"{plural(len(inferred), 'row')} of delegate kernels name no op, "
            "and are tied to ops by type and run order"
            + f"; the time of {shared:,} is shared among several ops, by their work"
            * bool(shared)
        )
    unpacking = sum(row.us for row in tied if trace.calls[row][0][0].op.is_weight_op)
    if unpacking > _NOTABLE_SHARE * sum(row.us for row in tied):
        warnings.append(
            f"unpacking weights takes {amount(unpacking)} us on each call, which no plan counts"
        )
    # A partition's row only repeats its kernels' time, and a caller's holds its callee's steps.
    itemized = set(map(trace.engine_of, inferred))
    done = set(tied) - trace.untied.keys()
    done |= {row for row in rows if row.is_partition and trace.engine_of(row) in itemized}
    done |= {row for row in rows if row.subgraph > 0 and row.op_type == "allocatetensors"}
    untied = {row: row.us * trace.untied.get(row, 1) for row in rows if row not in done}
    return warnings + ([_untied_warning(untied)] if untied else [])


def _untied_warning(untied: dict[Row, float]) -> str:
    rows, total = sorted(untied, key=lambda row: -untied[row]), sum(untied.values())
    why = "; a delegate's row stands for a whole partition" * any(r.is_partition for r in rows)
    if len(rows) == 1:
        return f"{rows[0].describe()} ({total:g} us) is not tied to an op{why}"
    return f"{plural(len(rows), 'row')} ({total:g} us) are not tied to an op: {_some(rows)}{why}"


def _some(rows: list[Row]) -> str:
    return first_few([row.describe() for row in rows])


def _proven_support(trace: Trace) -> dict[Op, Verdict]:
    """Verdicts without times, for the ops that the profile decides and for ops just like them.

    A delegate keeps only its largest partitions, so it need not have refused an op that it left on
    the CPU. It has, if the op would otherwise be in a partition that was kept.
    """
    taken = {node for node, engine in trace.engines.items() if engine is Engine.ACCELERATOR}
    cpu_rows = [row for row in trace.calls if trace.engine_of(row) is not Engine.ACCELERATOR]
    on_cpu = {node for row in cpu_rows for nodes in trace.calls[row] for node in nodes}
    if not any(row.is_kernel for row in cpu_rows):  # XNNPACK printed only its partitions
        on_cpu |= trace.engines.keys() - taken
    # With no kernels to go by, a lone op as the largest partition counts as all that it takes.
    is_lone = len(taken) == 1 and not any(row.is_kernel for row in trace.rows)
    left = on_cpu if is_lone else _refused(trace.nodes, taken, on_cpu)
    verdicts = dict.fromkeys(placed_ops(left), _LEFT) | dict.fromkeys(placed_ops(taken), Verdict())
    alike: dict[Hashable, set[Verdict]] = {}
    for op, verdict in verdicts.items():
        alike.setdefault(op_signature(op), set()).add(verdict)
    for op in placed_ops(trace.nodes):
        if reason := host_only_reason(op):
            verdicts[op] = Verdict(refusal=reason)
        elif op not in verdicts and len(found := alike.get(op_signature(op), set())) == 1:
            (verdicts[op],) = found
    return verdicts


def _refused(nodes: list[Node], taken: Container[Node], on_cpu: set[Node]) -> set[Node]:
    """`nodes` are in the file's order. Some may be neither `taken` nor known to be `on_cpu`."""
    # LiteRT puts an op in the earliest partition at which its inputs are ready.
    partition: dict[Node, int] = {}  # an op's own, or the last before it
    for node in nodes:
        opens = node in taken
        earliest = [partition[other] + (opens and other not in taken) for other in node.after]
        partition[node] = max(earliest, default=int(opens))
    needed_by: dict[Node, float] = {}  # the first partition that holds the op or waits for it
    for node in reversed(nodes):
        waiting = min((needed_by[reader] for reader in node.readers), default=math.inf)
        needed_by[node] = partition[node] if node in taken else waiting

    # An op that reads unpacked weights waits for the CPU too, and that may end a partition.
    free = [node for node in nodes if not any(tensor.weight_op for tensor in node.op.operands)]
    starts_at_once = any(node in taken and not node.after for node in free)
    found = {node.after[0] for node in free if node in taken and len(node.after) == 1}
    for node in free:
        if joined := [partition[other] for other in node.after if other in taken]:
            if all(needed_by[other] <= max(joined) for other in node.after):
                found.add(node)
        elif starts_at_once and not node.after:
            found.add(node)
    return found & on_cpu
