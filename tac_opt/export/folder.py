"""Writes the exported folder."""

from pathlib import Path

import numpy as np

from tac_opt.base import PathLike
from tac_opt.export.handoff import handoff_json
from tac_opt.export.pieces import check_separable, function_model
from tac_opt.export.rtmeta import runtime_metadata
from tac_opt.export.staging import staged_folder
from tac_opt.export.values import constant_value, initial_values
from tac_opt.export.whole import whole_model, writable_model
from tac_opt.model import Model
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.plan import HANDOFF_FILE, MODEL_FILE, PLAN_FILE, RTMETA_FILE, Sizes
from tac_opt.tflite.writer import number_tensors, write_model


def export(outcome: Outcome, folder: PathLike, inputs: list[PathLike | None]) -> None:
    """Also fills in the plan's `file` fields. `inputs` are files that must stay as they are."""
    whole = whole_model(outcome)
    with staged_folder(Path(folder), inputs) as staging:
        weights = _write_functions(outcome, whole, staging)
        _write_values(outcome, staging)
        with (staging / MODEL_FILE).open("wb") as file:
            write_model(writable_model(outcome), file)
        (staging / RTMETA_FILE).write_bytes(runtime_metadata(outcome))
        (staging / HANDOFF_FILE).write_bytes(handoff_json(outcome, whole))
        outcome.plan.exported = True
        outcome.plan.sizes = Sizes(
            input_weights=_weight_bytes(outcome.instance.request.flow.model),
            function_weights=weights,
            functions=sum(path.stat().st_size for path in staging.glob("func_*")),
            model=(staging / MODEL_FILE).stat().st_size,
        )
        (staging / PLAN_FILE).write_bytes(outcome.plan.to_json().encode())


def _write_functions(outcome: Outcome, whole: Model, folder: Path) -> int:
    """Returns the bytes of weights that they hold."""
    entries = {entry.subgraph for entry in whole.entries()}
    functions = [function for function in outcome.functions if function.subgraph in entries]
    check_separable(outcome, functions)
    activations = outcome.instance.flow.activations
    origins = {t: t for t in activations if t.dtype != "resource"} | outcome.origins
    weights = 0
    for function in functions:
        planned = outcome.plan.functions[function.number]
        planned.file = f"{function.name}.tflite"
        piece = function_model(outcome, whole, function)
        planned.origins = [
            (index, origins[tensor].index)
            for tensor, index in number_tensors(piece.subgraphs[0]).items()
            if tensor in origins and origins[tensor].index >= 0
        ]
        with (folder / planned.file).open("wb") as file:
            write_model(piece, file)
        weights += _weight_bytes(piece)
    return weights


def _weight_bytes(model: Model) -> int:
    tensors = (tensor for graph in model.subgraphs for tensor in number_tensors(graph))
    return sum(buffer.size for buffer in {tensor.data for tensor in tensors} if buffer)


def _write_values(outcome: Outcome, folder: Path) -> None:
    model, plan = outcome.instance.model, outcome.plan
    for stored in plan.constants:
        assert stored.subgraph is not None
        stored.file = f"constant_{stored.subgraph}_{stored.id}.npy"
        tensor = model.subgraphs[stored.subgraph].tensors[stored.id]
        np.save(folder / stored.file, constant_value(model, tensor), allow_pickle=False)
    for stored, value in zip(plan.state, initial_values(model, outcome.variables), strict=True):
        stored.file = f"state_{stored.id}.npy"
        np.save(folder / stored.file, value, allow_pickle=False)
