"""Ties a cost file to the model on which it was measured."""

import hashlib

from tac_opt.base import InputError, PathLike
from tac_opt.base.files import passing_chunks
from tac_opt.schemas.costs import COSTS_FORMAT, MAX_COSTS_BYTES, Costs
from tac_opt.schemas.json_files import load_json
from tac_opt.tflite.containers.opening import locate_model


def file_sha256(path: PathLike) -> str:
    """Of the model alone, so that its costs hold inside a container and outside it."""
    data, digest = locate_model(path).data, hashlib.sha256()
    for chunk in passing_chunks(data):
        digest.update(chunk)
    return digest.hexdigest()


def load_costs(path: PathLike, model: PathLike) -> Costs:
    """Refuses a file that was measured on another model."""
    remedy = "it is plain JSON, without comments, as tac-opt measure writes it"
    costs = load_json(Costs, path, "cost file", COSTS_FORMAT, MAX_COSTS_BYTES, remedy)
    if costs.model_sha256.lower() != (actual := file_sha256(model)):
        raise InputError(
            f"{path}: measured on another model, {costs.model} (hash {costs.model_sha256[:12]}), "
            f"not on {model} ({actual[:12]}); run tac-opt measure on this one"
        )
    costs.devices = {name.upper(): device for name, device in costs.devices.items()}
    return costs
