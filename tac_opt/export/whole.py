"""The whole model as the plan runs it: retyped, rewritten and ordered by function."""

from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO

from tac_opt.errors import InputError
from tac_opt.model import Model, Op, Subgraph, Tensor
from tac_opt.outcome import Outcome
from tac_opt.tflite.writer import number_tensors, write_model

# These records address ops and tensors by position, in formats that only their makers can redo.
_POSITIONAL_METADATA = ("OfflineMemoryAllocation", "model_control_dependencies")


def with_weight_ops(ops: Iterable[Op], also: Iterable[Tensor] = ()) -> list[Op]:
    """The ops, each after the weight ops that it needs, and then those that yield `also`."""
    ordered: dict[Op, None] = {}

    def add_sources(tensor: Tensor) -> None:
        chain = []
        while (source := tensor.weight_op) is not None and source not in ordered:
            chain.append(source)
            tensor = source.operands[0]
        ordered.update(dict.fromkeys(reversed(chain)))

    for op in ops:
        for tensor in op.operands:
            add_sources(tensor)
        ordered[op] = None
    for tensor in also:
        add_sources(tensor)
    return list(ordered)


def whole_model(outcome: Outcome) -> Model:
    model = outcome.case.model
    lowered: list[list[Op]] = [[] for _ in model.subgraphs]
    for function in outcome.functions:
        lowered[function.subgraph] += function.ops
    return replace(model, subgraphs=list(map(_with_ops, model.subgraphs, lowered)))


def _with_ops(graph: Subgraph, ops: list[Op]) -> Subgraph:
    if ops == [op for op in graph.ops if not op.is_weight_op]:
        return graph
    changed = replace(graph, ops=with_weight_ops(ops, also=graph.outputs), tensors=[])
    used = number_tensors(changed)
    # Tensors keep their indices, which are the plan's value ids; replaced weights lose their data.
    changed.tensors = [t if t in used else Tensor(t.name, "float32", (0,)) for t in graph.tensors]
    return changed


def write_whole_model(outcome: Outcome, file: BinaryIO) -> None:
    model = whole_model(outcome)
    if model.subgraphs != outcome.case.model.subgraphs:
        for name, _ in model.metadata:
            if name in _POSITIONAL_METADATA:
                raise InputError(
                    f"{outcome.plan.model}: cannot export: the plan reorders or changes ops, which "
                    f"would invalidate the model's {name} record; solve the model as it was "
                    "before that record was added"
                )
    write_model(model, file)
