"""Writes the one file of `--deploy`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tac_opt.backends.claims import steered_devices
from tac_opt.base import InputError, PathLike, reporting
from tac_opt.base.files import atomic_file, real_path, spooled
from tac_opt.export.compiling import compile_for_npu, partition_count
from tac_opt.export.snippets import app_snippets, micro_snippets
from tac_opt.export.whole import writable_model
from tac_opt.formulation.instance import custom_options
from tac_opt.formulation.request import Request
from tac_opt.formulation.runtimes import COMPILED_MODEL, MEDIAPIPE, MICRO, lost_gpu
from tac_opt.hardwares.micro_arena import micro_arena_bytes
from tac_opt.hardwares.spec import size_keys
from tac_opt.model import Buffer, Model
from tac_opt.planner.marking import OneFile
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.plan import Compilation, Deployment, is_export_name
from tac_opt.schemas.stamp import Stamp, stamped
from tac_opt.tflite.containers import litertlm
from tac_opt.tflite.containers.member import HEAD_BYTES
from tac_opt.tflite.containers.opening import Located, locate_model
from tac_opt.tflite.containers.repacking import repack
from tac_opt.tflite.releases import oldest_runtime, parse_release, release_name
from tac_opt.tflite.writer import write_model

ACCELERATORS = {"plugin": "NPU", "vela": "NPU", "gpu": "GPU"}
_CONTAINER_SUFFIXES = (".task", ".litertlm", ".zip")
_RELEASE_RECORD = "min_runtime_version"


def check_deployable(
    request: Request, model: PathLike, file: PathLike, folder: PathLike | None
) -> None:
    """Refuses, before the search, what could not be written after it. `folder` is the export's."""
    _check_one_call(request)
    if len(request.devices) > 1 and not steered_devices(request.devices):
        names = ", ".join(device.name for device in request.devices[1:])
        raise InputError(
            f"--deploy: no mark in a file steers the {names}; export separate files with -o, or "
            "set the device's `steering` if it is one of LiteRT's"
        )
    if os.path.isdir(file) or os.fspath(file) in ("", "-"):  # noqa: PTH112 (never raises)
        raise InputError(f"--deploy: {os.fspath(file)!r} is not a file; name one, like a.tflite")
    target, export = real_path(file), None if folder is None else real_path(folder)
    if export and (
        target in export.parents or (target.parent == export and is_export_name(target.name))
    ):
        raise InputError(f"{file} is a part of the export to {folder}; choose another name")
    suffix = Path(file).suffix.lower()
    if suffix in _CONTAINER_SUFFIXES and not _is_inside(locate_model(model), suffix):
        raise InputError(f"--deploy: {model} is not inside a {suffix} file; name a .tflite file")


def _check_one_call(request: Request) -> None:
    """A stock runtime takes one input at a time, knows one device of a kind, and joins calls."""
    asked = ["--objective throughput"] if request.throughput else []
    for device in request.devices:
        asked += [f"{device.kind}.count"] * (device.spec.count > 1)
        asked += [f"{device.kind}.{key}" for key in size_keys(device.spec)]
    if asked:
        raise InputError(
            f"--deploy: no single file makes a stock runtime follow {asked[0]}; export separate "
            "files with `tac-opt solve -o`, and run them with `tac-opt run`"
        )


def _is_inside(found: Located, suffix: str) -> bool:
    """Whether the outermost container is of the kind that `suffix` names."""
    if not found.route:
        return False
    return litertlm.matches(bytes(found.containers[0][:HEAD_BYTES])) == (suffix == ".litertlm")


def accelerators_of(marked: OneFile) -> list[str]:
    """What the app must ask for."""
    return [*(name for way, name in ACCELERATORS.items() if way in marked.devices), "CPU"]


def deployed_model(outcome: Outcome) -> Model:
    """As it is written, unless it is compiled."""
    plan, marked, stored = outcome.plan, outcome.one_file, outcome.instance.request.flow.model
    assert marked is not None
    stamp = Stamp(accelerators_of(marked), [own.total or 0 for own in plan.signatures], plan.unit)
    whole = _with_release(writable_model(outcome, marked.model), stored)
    return replace(whole, description=stamped(whole.description, stamp))


def deploy(
    outcome: Outcome, model: PathLike, file: PathLike, compiled: bool, extra_cost: float | None
) -> Deployment:
    """Also makes the result the plan's `deploy`. `model` is the input's path."""
    plan, marked, request = outcome.plan, outcome.one_file, outcome.instance.request
    assert marked is not None
    compilation = write_deployed(outcome, model, file, compiled)
    accelerators, snippets = accelerators_of(marked), {}
    if "vela" in marked.devices:
        snippets = micro_snippets(compilation.sram_bytes if compilation else None, has_npu=True)
    elif MICRO in request.loaders.planned:
        snippets = micro_snippets(micro_arena_bytes(marked.model), has_npu=False)
    elif COMPILED_MODEL in request.loaders.planned:
        snippets = app_snippets(Path(file).name.encode(errors="replace").decode(), accelerators)
    plan.deploy = Deployment(
        file=os.fspath(file).encode(errors="replace").decode(),
        accelerators=accelerators,
        runtimes=list(request.runtimes),
        cost_of_one_file=extra_cost,
        marks=marked.marks,
        size=Path(file).stat().st_size,
        oldest_runtime=release_name(oldest_runtime(marked.model)),
        input_oldest_runtime=release_name(oldest_runtime(request.flow.model)),
        compilation=compilation,
        snippets={} if _container(model, file) else snippets,
    )
    plan.notes += _notes(outcome, marked, compiled)
    plan.warnings += _warnings(outcome, marked, compiled)
    return plan.deploy


def write_deployed(
    outcome: Outcome, model: PathLike, file: PathLike, compiled: bool = False
) -> Compilation | None:
    """Atomically, and inside the input's container unless `file` is named as a bare model."""
    assert outcome.one_file is not None
    whole, container, compilation = deployed_model(outcome), _container(model, file), None
    with reporting(file, "write"), tempfile.TemporaryDirectory() as folder:
        real_path(file).parent.mkdir(parents=True, exist_ok=True)
        bare = Path(folder, "deployed.tflite")
        if compiled and "NPU" in accelerators_of(outcome.one_file):
            compilation = compile_for_npu(outcome, whole, bare)

        def write_bare(target: BinaryIO) -> None:
            if compilation is None:
                write_model(whole, target)
            else:
                with bare.open("rb") as source:
                    shutil.copyfileobj(source, target)

        with atomic_file(file) as target:
            if container is None:
                write_bare(target)
            else:
                repack(container, spooled(write_bare), target)
    return compilation


def _container(model: PathLike, file: PathLike) -> Located | None:
    found = None if Path(file).suffix.lower() == ".tflite" else locate_model(model)
    return found if found and found.route else None


def _with_release(model: Model, stored: Model) -> Model:
    """Raises the converter's record of the oldest runtime, if the changes call for that."""
    needed = oldest_runtime(model)

    def renewed(name: str, data: Buffer | None) -> Buffer | None:
        if name != _RELEASE_RECORD or data is None or needed <= oldest_runtime(stored):
            return data
        if parse_release(bytes(data.load()[:64]).rstrip(b"\0").decode(errors="replace")) >= needed:
            return data
        return Buffer.of(str(release_name(needed)).encode().ljust(16, b"\0"))

    return replace(model, metadata=[(name, renewed(name, data)) for name, data in model.metadata])


def _notes(outcome: Outcome, marked: OneFile, compiled: bool) -> Iterator[str]:
    instance = outcome.instance
    loaders, stored = instance.request.loaders, instance.request.flow.model
    if MEDIAPIPE in loaders.possible:
        yield (
            "MediaPipe may load this model, so the file keeps one subgraph; "
            "--runtime compiled-model lifts that limit."
        )
    elif len(stored.subgraphs) == 1 < len(marked.model.subgraphs):
        yield (
            "Unlike the input, the file has several subgraphs, which MediaPipe refuses; "
            "--runtime mediapipe keeps one."
        )
    if compiled and not marked.devices.keys() - {"gpu"}:
        yield "The plan uses no NPU, so there was nothing to compile."


def _warnings(outcome: Outcome, marked: OneFile, compiled: bool) -> Iterator[str]:
    instance = outcome.instance
    if custom_options(instance.rules):
        yield "one file cannot carry the filters' custom options; only -o exports them"
    request = instance.request
    if runtime := lost_gpu(request.loaders, request.devices, request.flow.model, marked.model):
        yield f"{runtime.title}'s GPU takes the input whole, but not this file; use its CPU"
    if "vela" in marked.devices and not compiled:
        name = instance.devices[marked.devices["vela"]].name
        if partition_count(marked, name) < sum(map(len, marked.stages)):
            yield "Vela would divide this file afresh; add --compile to make it follow the plan"
