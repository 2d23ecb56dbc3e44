"""Writes the one file of `--deploy`."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tac_opt.base import InputError, PathLike, reporting
from tac_opt.base.containers import litertlm
from tac_opt.base.containers.member import HEAD_BYTES
from tac_opt.base.containers.opening import Located, locate_model
from tac_opt.base.containers.repacking import repack
from tac_opt.base.files import atomic_file, mapped, passing_chunks, real_path
from tac_opt.export.compiling import compile_for_npu, partition_count
from tac_opt.export.snippets import app_snippets, micro_snippets
from tac_opt.export.whole import writable_model
from tac_opt.formulation.instance import custom_options
from tac_opt.formulation.one_file import unusable
from tac_opt.formulation.request import Request
from tac_opt.hardwares.spec import size_keys
from tac_opt.hardwares.steering import steered_devices
from tac_opt.model import Buffer, Model
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.plan import Deployment, is_export_name
from tac_opt.schemas.stamp import Stamp, stamped
from tac_opt.steering.one_file import OneFile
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
) -> None:
    """Also fills in the plan's `deploy`. `model` is the input's path."""
    plan, marked, stored = outcome.plan, outcome.one_file, outcome.instance.request.flow.model
    assert marked is not None
    accelerators, whole = accelerators_of(marked), deployed_model(outcome)
    found = None if Path(file).suffix.lower() == ".tflite" else locate_model(model)
    container, compilation = found if found and found.route else None, None
    with reporting(file, "write"), tempfile.TemporaryDirectory() as folder:
        real_path(file).parent.mkdir(parents=True, exist_ok=True)
        bare = Path(folder, "deployed.tflite")
        if compiled and "NPU" in accelerators:
            compilation = compile_for_npu(outcome, replace(marked, model=whole), bare)
        elif container:
            with bare.open("wb") as scratch:
                write_model(whole, scratch)
        size = _write(whole, bare if bare.exists() else None, container, file)
    name = Path(file).name.encode(errors="replace").decode()
    snippets = app_snippets(name, accelerators)
    if "vela" in marked.devices:
        snippets = micro_snippets(compilation.sram_bytes if compilation else None)
    plan.deploy = Deployment(
        file=os.fspath(file).encode(errors="replace").decode(),
        accelerators=accelerators,
        cost_of_one_file=extra_cost,
        marks=marked.marks,
        size=size,
        oldest_runtime=release_name(oldest_runtime(whole)),
        input_oldest_runtime=release_name(oldest_runtime(stored)),
        compilation=compilation,
        snippets={} if container else snippets,
    )
    plan.notes += _notes(outcome, marked, compiled)
    plan.warnings += _warnings(outcome, marked, compiled)


def _write(model: Model, bare: Path | None, container: Located | None, path: PathLike) -> int:
    """`bare` holds the model, if it was written already. Returns the size."""
    with atomic_file(path) as file:
        if bare is None:
            write_model(model, file)
        elif container is None:
            file.writelines(passing_chunks(mapped(bare)))
        else:
            repack(container, mapped(bare), file)
    return Path(path).stat().st_size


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
    for number, device in enumerate(instance.devices[1:], 1):
        if obstacle := unusable(instance.flow, instance.devices, number):
            yield f"One file cannot use the {device.name}: {obstacle}."
    if compiled and not marked.devices.keys() - {"gpu"}:
        yield "The plan uses no NPU, so there was nothing to compile."


def _warnings(outcome: Outcome, marked: OneFile, compiled: bool) -> Iterator[str]:
    instance = outcome.instance
    if custom_options(instance.rules):
        yield "one file cannot carry the filters' custom options; only -o exports them"
    if "vela" in marked.devices and not compiled:
        name = instance.devices[marked.devices["vela"]].name
        if partition_count(marked, name) < sum(map(len, marked.stages)):
            yield "Vela would divide this file afresh; add --compile to make it follow the plan"
