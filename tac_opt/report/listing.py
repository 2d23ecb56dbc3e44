"""The report of `tac-opt ops`: what there is for filters and pins to select."""

from collections.abc import Iterator

from tac_opt.base import plural, printable
from tac_opt.formulation.constraints.loading import selections
from tac_opt.formulation.constraints.rules import Rule
from tac_opt.graph.dataflow import Dataflow
from tac_opt.report.summary import describe_selection


def op_lines(flow: Dataflow, rules: list[Rule]) -> Iterator[str]:
    """One unbroken line for each op, with its whole name, so that grep works on it."""
    selecting: dict[int, list[str]] = {}
    for rule in rules:
        for number in rule.selected:
            selecting.setdefault(number, []).append(rule.label)
    type_width = max((len(op.kind) for op in flow.ops), default=0)
    for subgraph, numbers in enumerate(flow.subgraphs):
        names = ", ".join(flow.model.subgraph_names(subgraph))
        weight_ops = len(flow.model.subgraphs[subgraph].ops) - len(numbers)
        unplaced = f", and {plural(weight_ops, 'weight op')} not placed" if weight_ops else ""
        yield printable(f"subgraph {subgraph} ({names}): {plural(len(numbers), 'op')}{unplaced}")
        for number in numbers:
            op = flow.ops[number]
            inputs = " ".join(t.describe() for t in op.operands if not t.is_constant)
            outputs = " ".join(tensor.describe() for tensor in op.outputs)
            held = f"  <- {'; '.join(selecting[number])}" if number in selecting else ""
            place, kind = f"{subgraph}:{op.index}", op.kind.ljust(type_width)
            yield printable(f"{place:>7}  {kind}  {op.name}  {inputs} -> {outputs}{held}")
    yield from map(printable, map(describe_selection, selections(rules, flow)))
