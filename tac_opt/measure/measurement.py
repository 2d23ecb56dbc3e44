"""What every source of costs returns, and the steps that the sources share."""

from collections.abc import Mapping
from typing import NamedTuple

from tac_opt.graph.loops import first_calls
from tac_opt.model import Model, Op
from tac_opt.schemas.costs import DeviceCosts, OpCost, Verdict


class Measurement(NamedTuple):
    """What one source found, by device."""

    devices: dict[str, DeviceCosts]
    warnings: list[str]


def op_costs(model: Model, verdicts: Mapping[Op, Verdict]) -> list[OpCost]:
    """One entry for each placed op that has a verdict, in the model's order."""
    net = _net_times(model, verdicts)
    return [
        OpCost(subgraph, op.index, net.get(op), verdict.refusal, verdict.widened)
        for subgraph, op in model.all_ops()
        if not op.is_weight_op and (verdict := verdicts.get(op))
    ]


def _net_times(model: Model, verdicts: Mapping[Op, Verdict]) -> dict[Op, float]:
    """A caller keeps the time that one run of its callees leaves."""
    times = {op: verdict.us for op, verdict in verdicts.items() if verdict.us is not None}
    net = dict(times)
    for caller, callees in first_calls(model, (op for op in times if op.called_subgraphs)).items():
        net[caller] -= sum(times.get(op, 0) for i in callees for op in model.subgraphs[i].ops)
    return {op: round(max(us, 0.0), 3) for op, us in net.items()}
