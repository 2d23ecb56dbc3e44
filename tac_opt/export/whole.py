"""The whole model as the plan runs it: retyped, rewritten and ordered by function."""

from dataclasses import replace

from tac_opt.base import InputError
from tac_opt.graph.extraction import with_weight_ops
from tac_opt.model import Model, Op, Subgraph
from tac_opt.planner.lowering.files import with_ops
from tac_opt.planner.lowering.raising import ops_by_subgraph
from tac_opt.planner.pipeline import Outcome

# These records address ops and tensors by position, in formats that only their makers can redo.
_POSITIONAL_METADATA = ("OfflineMemoryAllocation", "model_control_dependencies")


def whole_model(outcome: Outcome) -> Model:
    model = outcome.instance.model
    lowered = ops_by_subgraph(model, outcome.functions)
    return replace(model, subgraphs=list(map(_with_ops, model.subgraphs, lowered)))


def _with_ops(graph: Subgraph, ops: list[Op]) -> Subgraph:
    if ops == [op for op in graph.ops if not op.is_weight_op]:
        return graph
    return with_ops(graph, with_weight_ops(ops, also=graph.outputs))


def writable_model(outcome: Outcome, model: Model | None = None) -> Model:
    """`model`, or else `whole_model`, unless its metadata would go wrong in a file."""
    model = model or whole_model(outcome)
    positional = [name for name, _ in model.metadata if name in _POSITIONAL_METADATA]
    if positional and model.subgraphs != outcome.instance.request.flow.model.subgraphs:
        raise InputError(
            f"{outcome.plan.model}: cannot export: the plan reorders or changes ops, which would "
            f"invalidate the model's {positional[0]} record; solve the model as it was before "
            "that record was added"
        )
    return model
