"""What a profile proves about the ops that an accelerator's delegate left on the CPU.

A delegate keeps only its largest partitions, so it need not have refused such an op. It has, if
the op would otherwise be in a partition that was kept.
"""

import math
from collections.abc import Container, Hashable

from tac_opt.graph.dataflow import host_only_reason
from tac_opt.graph.op_signature import op_signature
from tac_opt.measure.importer.kernel_names import Engine
from tac_opt.measure.importer.nodes import Node, placed_ops
from tac_opt.measure.importer.trace import Trace
from tac_opt.model import Op
from tac_opt.schemas.costs import Verdict

_LEFT = Verdict(refusal="the delegate left it on the CPU when it was profiled")


def proven_support(trace: Trace) -> dict[Op, Verdict]:
    """Verdicts without times, for the ops that the profile decides and for ops just like them."""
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
