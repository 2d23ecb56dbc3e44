"""What `tac-translate` and `run_tac` do, with the proved placement in place of upstream's."""

import io
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tac_opt.errors import InputError, TacOptError
from tac_opt.export.rtmeta import runtime_metadata
from tac_opt.export.whole import write_whole_model
from tac_opt.files import PathLike, check_outputs, read_bytes, write_bytes
from tac_opt.formulation.case import Inputs, device_names, prepare
from tac_opt.hardwares.profile import find_device, load_profile
from tac_opt.model import Model
from tac_opt.planning.outcome import Outcome, decide
from tac_opt.runtime.isolation import run_isolated
from tac_opt.settings import Settings
from tac_opt.solver.clock import Clock
from tac_opt.tflite.reader import parse_model, read_model
from tac_opt.tflite.writer import model_bytes
from tac_opt.upstream.dialect import require_converter
from tac_opt.upstream.from_mlir import mlir_to_flatbuffer
from tac_opt.upstream.quirks import check_expressible, restore_wide_biases
from tac_opt.upstream.staging import stage_functions, stage_inlined
from tac_opt.upstream.to_mlir import flatbuffer_to_mlir

STREAM = "-"
PROFILE = "tac"
MAX_INPUT_BYTES = 4 << 30


@dataclass(frozen=True)
class Translation:
    """Each field is the `tac-translate` flag of the same name."""

    input: str = STREAM
    output: str = STREAM
    device_specs: Sequence[str] | str | None = None
    input_mlir: bool = False
    output_mlir: bool = False
    inline_subgraphs: bool = True
    export_runtime_metadata: bool = False
    filters: str | None = None

    @property
    def label(self) -> str:
        return "<stdin>" if self.input == STREAM else self.input


def run_tac(model_path: PathLike, targets: Sequence[str], output_path: PathLike) -> bool:
    """Places a `.tflite` model on `targets`, such as ["GPU", "CPU"], and writes the result.

    Returns whether it succeeded, and logs the reason if not. An empty argument is a ValueError.
    """
    arguments = {"model_path": model_path, "targets": targets, "output_path": output_path}
    for name, value in arguments.items():
        if not value:
            raise InputError(f"run_tac: {name} is empty")
    log = logging.getLogger("tac_opt")
    try:
        outcome = translate(Translation(str(model_path), str(output_path), targets))
    except TacOptError as error:
        log.error("%s", error)
        return False
    for warning in outcome.plan.warnings:
        log.warning("%s", warning)
    return True


def translate(request: Translation) -> Outcome:
    metadata_path = _metadata_path(request)
    source = None if request.input == STREAM else request.input
    check_outputs([request.output, metadata_path], [source, request.filters])
    if request.output == STREAM and not request.output_mlir and sys.stdout.isatty():
        raise InputError("a .tflite model is binary and would garble the terminal; give -o FILE")
    if request.input_mlir or request.output_mlir:
        require_converter()

    settings = Settings(profile=PROFILE, devices=request.device_specs, filters=request.filters)
    for name in device_names(settings) or ():
        find_device(name, load_profile(PROFILE).devices, "-device-specs")
    model = _read(request)
    if request.output_mlir:
        check_expressible(model, request.label)
    outcome = decide(prepare(Inputs(model), settings), Path(request.label).name, Clock())

    # Both are made before either is written, so that a failure leaves neither.
    result = _mlir(outcome, request) if request.output_mlir else _flatbuffer(outcome)
    if metadata_path is not None:
        write_bytes(metadata_path, runtime_metadata(outcome))
    if request.output == STREAM:
        sys.stdout.buffer.write(result)
        sys.stdout.buffer.flush()
    else:
        write_bytes(request.output, result)
    return outcome


def _metadata_path(request: Translation) -> Path | None:
    if not request.export_runtime_metadata:
        return None
    if request.output == STREAM or not Path(request.output).name:
        raise InputError("-export-runtime-metadata names its file after the output; give -o FILE")
    return Path(request.output).with_suffix(".rtmeta")


def _read(request: Translation) -> Model:
    if request.input == STREAM:
        if sys.stdin.isatty():
            raise InputError("no model to read; name a file, or pipe one in")
        data = sys.stdin.buffer.read()
    elif request.input_mlir:
        data = read_bytes(request.input, "model", MAX_INPUT_BYTES)
    else:
        return read_model(request.input)
    if not request.input_mlir:
        return parse_model(memoryview(data), request.label)
    what = f"converting the MLIR in {request.label} to a flatbuffer"
    flatbuffer = run_isolated(mlir_to_flatbuffer, data, request.label, what=what)
    model = parse_model(memoryview(flatbuffer), request.label)
    restore_wide_biases(model)
    return model


def _flatbuffer(outcome: Outcome) -> bytes:
    stream = io.BytesIO()
    write_whole_model(outcome, stream)
    return stream.getvalue()


def _mlir(outcome: Outcome, request: Translation) -> bytes:
    stage = stage_inlined if request.inline_subgraphs else stage_functions
    model, marks = stage(outcome, request.export_runtime_metadata)
    what = f"importing {request.label} into the TFL dialect"
    text: str = run_isolated(
        flatbuffer_to_mlir, model_bytes(model), marks, request.label, what=what
    )
    return text.encode()
