"""A model in the form that LiteRT takes, wherever the user keeps it."""

from pathlib import Path

from tac_opt.base import PathLike
from tac_opt.tflite.containers.opening import locate_model
from tac_opt.tflite.reader import parse_as_stored
from tac_opt.tflite.signatures import mend_signatures
from tac_opt.tflite.writer import model_bytes


def model_source(path: PathLike) -> Path | bytes:
    """What LiteRT must load to run the model that `read_model` finds: the file, where it can.

    LiteRT opens no container, and keeps the values only of its subgraphs' own outputs.
    """
    found = locate_model(path)
    model = parse_as_stored(found.data, found.label)
    if mend_signatures(model):
        return model_bytes(model)
    return bytes(found.data) if found.route else Path(path)
