"""Writes the one file of `--deploy`, through the NPU's compiler if `--compile` asks for that."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import BinaryIO

from tac_opt.backends.app_code import app_lines
from tac_opt.backends.compiler import CompileError, Compiler, Toolchain
from tac_opt.backends.registry import BACKENDS, backend_of, steered_devices
from tac_opt.backends.runtimes import MEDIAPIPE, MICRO, RUNTIMES, WEB, Loaders, Runtime, micro_lines
from tac_opt.backends.web import web_warnings
from tac_opt.base import InfeasibleError, InputError, PathLike, reporting
from tac_opt.base.errors import MismatchError
from tac_opt.base.files import atomic_file, real_path, spooled
from tac_opt.base.isolation import NativeError
from tac_opt.base.text import encodable
from tac_opt.export.whole import writable_model
from tac_opt.formulation.instance import custom_options
from tac_opt.formulation.loaders import interpreted
from tac_opt.formulation.request import Request
from tac_opt.graph.marks import name_uniquely
from tac_opt.graph.state import has_variable_tensors
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.micro_arena import micro_arena_bytes
from tac_opt.hardwares.spec import size_keys
from tac_opt.model import Buffer, Model
from tac_opt.planner.growth import has_ample_room, is_unchanged
from tac_opt.planner.pipeline import Outcome
from tac_opt.schemas.fleet import Ask
from tac_opt.schemas.plan import Compilation, Deployment, is_export_name
from tac_opt.schemas.stamp import Stamp, stamped
from tac_opt.tflite.containers import litertlm
from tac_opt.tflite.containers.member import HEAD_BYTES
from tac_opt.tflite.containers.opening import Located, repack
from tac_opt.tflite.releases import oldest_runtime, parse_release, release_name
from tac_opt.tflite.writer import write_model

_CONTAINER_SUFFIXES = (".task", ".litertlm", ".zip")
_RELEASE_RECORD = "min_runtime_version"


def check_deployable(request: Request, file: PathLike, folder: PathLike | None) -> None:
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
    output, export = real_path(file), None if folder is None else real_path(folder)
    is_among_its_files = output.parent == export and is_export_name(output.name)
    if export and (output in export.parents or is_among_its_files):
        raise InputError(f"{file} is a part of the export to {folder}; choose another name")
    suffix = Path(file).suffix.lower()
    assert request.source is not None
    if suffix in _CONTAINER_SUFFIXES and not _is_inside(request.source, suffix):
        raise InputError(
            f"--deploy: {request.source.label} is not inside a {suffix} file; name a .tflite file"
        )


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


def deployed_model(outcome: Outcome) -> Model:
    """As it is written, unless it is compiled."""
    plan, file, stored = outcome.plan, outcome.file, outcome.instance.request.flow.model
    # Only now, since the search's other placements share the tensors that passes add.
    for graph, stages in zip(file.model.subgraphs, file.stages, strict=False):
        name_uniquely(graph, (op for stage in stages for op in stage.ops))
    totals = [entry.total or 0 for entry in plan.signatures]
    stamp = Stamp(file.asked_for, totals, plan.unit, outcome.gpu_precision)
    whole = _with_release(writable_model(outcome, file.model), stored)
    return replace(whole, description=stamped(whole.description, stamp))


def deploy(
    outcome: Outcome,
    path: PathLike,
    compiled: bool,
    extra_cost: float | None,
    checked: Path | None = None,
) -> Deployment:
    """Writes the file, and makes the result the plan's `deploy`. `checked` holds the bare model,
    if the check has written it already."""
    plan, file, request = outcome.plan, outcome.file, outcome.instance.request
    with reporting(path, "write"), tempfile.TemporaryDirectory() as folder:
        bare = Path(folder, "deployed.tflite")
        compilation = compile_file(outcome, deployed_model(outcome), bare) if compiled else None
        written = bare if compilation else checked
        if request.most_bytes is not None and (written or not has_ample_room(outcome.found)):
            written = _within_limit(
                outcome, written, Path(folder, "limited.tflite"), bool(compilation)
            )
        write_deployed(outcome, path, written)
    on_opengl = _without_opencl(outcome)
    runtimes = [member.runtime for member in plan.fleet] + [r.name for r in _loaders(outcome).all]
    plan.deploy = Deployment(
        file=encodable(os.fspath(path)),
        accelerators=file.asked_for,
        gpu_precision=outcome.gpu_precision,
        runtimes=[*dict.fromkeys(runtimes)],
        growth=outcome.found.growth,
        cost_of_one_file=extra_cost,
        marks=file.marks,
        size=Path(path).stat().st_size,
        oldest_runtime=release_name(oldest_runtime(file.model)),
        input_oldest_runtime=release_name(oldest_runtime(request.flow.model)),
        compilation=compilation,
        snippets=_snippets(outcome, path, compilation, bool(on_opengl)),
    )
    plan.notes += _notes(outcome)
    if on_opengl:
        plan.notes.append(
            f"Without OpenCL, the classic GPU delegate must not get this file ({on_opengl})."
        )
    if compiled and compilation is None:
        plan.notes.append("The plan uses no NPU, so there was nothing to compile.")
    plan.warnings += _warnings(outcome, compiled)
    return plan.deploy


def _within_limit(outcome: Outcome, written: Path | None, spare: Path, is_compiled: bool) -> Path:
    """The bare model. The search knows neither a compiled file's size, nor that the input's own
    graph may take a few more bytes when it is written again."""
    request = outcome.instance.request
    assert request.source is not None
    assert request.most_bytes is not None
    if written is None:
        write_deployed(outcome, written := spare)
    if (size := written.stat().st_size) <= request.most_bytes:
        return written
    if is_compiled or not is_unchanged(outcome.found):
        raise InfeasibleError(
            f"--max-growth: nothing was written: the file has {size:,} bytes, and the limit is "
            f"{request.most_bytes:,}"
        )
    spare.write_bytes(request.source.data)
    return spare


def write_deployed(outcome: Outcome, path: PathLike, bare: Path | None = None) -> None:
    """Atomically, and inside the input's container unless `path` is named as a bare model. The
    model is the plan's, or else the one that `bare` holds."""
    write = partial(_copy, bare) if bare else partial(write_model, deployed_model(outcome))
    with reporting(path, "write"):
        real_path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as output:
            if container := _container(outcome.instance.request, path):
                repack(container, spooled(write), output)
            else:
                write(output)


def lost_runtime(outcome: Outcome) -> tuple[Runtime, str] | None:
    """A runtime and its accelerator that would run the input, and not the plan's file."""
    request = outcome.instance.request
    devices = {b: request.devices[n] for n, b in steered_devices(request.devices).items()}
    models = request.flow.model, outcome.file.model
    for backend in BACKENDS.values():
        if runtime := backend.lost_runtime(request.loaders, devices.get(backend), *models):
            return runtime, backend.accelerator
    return None


def _copy(path: Path, output: BinaryIO) -> None:
    with path.open("rb") as source:
        shutil.copyfileobj(source, output)


def _container(request: Request, path: PathLike) -> Located | None:
    is_bare = Path(path).suffix.lower() == ".tflite"
    return request.source if request.source and request.source.route and not is_bare else None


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


def _snippets(
    outcome: Outcome, path: PathLike, compilation: Compilation | None, needs_opencl: bool
) -> dict[str, str]:
    file, request = outcome.file, outcome.instance.request
    is_bare = _container(request, path) is None
    for number in file.accelerators if is_bare else ():
        if snippets := backend_of(request.devices[number]).snippets(compilation):
            return snippets
    if MICRO in request.loaders.planned and is_bare:
        arena = f"{micro_arena_bytes(file.model):,} bytes, with the reference kernels"
        return {"C++": micro_lines(arena)}
    asks, name = asks_of(outcome), encodable(Path(path).name)
    if not is_bare:  # only MediaPipe opens a container for the app
        asks = [ask for ask in asks if ask.runtime == MEDIAPIPE.name]
    return app_lines(name, asks, outcome.gpu_precision == "float32", needs_opencl)


def _loaders(outcome: Outcome) -> Loaders:
    """Those of the request, but that CompiledModel loads no file with a variable tensor."""
    loaders = outcome.instance.request.loaders
    return interpreted(loaders) if has_variable_tensors(outcome.file.model) else loaders


def asks_of(outcome: Outcome) -> Sequence[Ask]:
    """For each phone and runtime of its file."""
    request, plan = outcome.instance.request, outcome.plan

    def has(runtime: Runtime, kind: str) -> bool:
        backends = (backend for backend in BACKENDS.values() if backend.accelerator == kind)
        return kind == "CPU" or any(runtime in backend.runtimes for backend in backends)

    return plan.fleet or [
        Ask(
            profile=plan.profile,
            runtime=runtime.name,
            platform=request.profile.platform,
            socs=request.profile.socs,
            accelerators=[kind for kind in outcome.file.asked_for if has(runtime, kind)],
            threads=plan.assumed.cpu_threads if plan.assumed else None,
        )
        for runtime in _loaders(outcome).planned
    ]


def _gpu_runtimes(outcome: Outcome) -> list[Runtime]:
    """Those under which some phone asks for its GPU."""
    asks = (ask for ask in asks_of(outcome) if "GPU" in (*ask.accelerators, *ask.without_npu))
    return [*dict.fromkeys(RUNTIMES[ask.runtime] for ask in asks)]


def _without_opencl(outcome: Outcome) -> str | None:
    """The op that keeps a phone without it from its GPU."""
    pairs = product(BACKENDS.values(), _gpu_runtimes(outcome))
    found = (backend.fallback_obstacle(runtime, outcome.file.model) for backend, runtime in pairs)
    return next(filter(None, found), None)


def _notes(outcome: Outcome) -> Iterator[str]:
    request = outcome.instance.request
    if MEDIAPIPE in request.loaders.possible:
        yield (
            "MediaPipe may load this model, so the file keeps one subgraph; "
            "--runtime compiled-model lifts that limit."
        )
    elif len(request.flow.model.subgraphs) == 1 < len(outcome.file.model.subgraphs):
        yield (
            "Unlike the input, the file has several subgraphs, which MediaPipe refuses; "
            "--runtime mediapipe keeps one."
        )


def _warnings(outcome: Outcome, compiled: bool) -> Iterator[str]:
    instance = outcome.instance
    if custom_options(instance.rules):
        yield "one file cannot carry the filters' custom options; only -o exports them"
    if any(ask.runtime == WEB.name for ask in asks_of(outcome)):
        yield from web_warnings(outcome.file.model, WEB in _gpu_runtimes(outcome))
    if _loaders(outcome) != instance.request.loaders:
        yield instance.request.forms.state.interpreter_only
    if lost := lost_runtime(outcome):
        runtime, accelerator = lost
        whose = f"{runtime.title}'s {accelerator}"
        yield f"{whose} takes the input whole, but not this file; use its CPU"
    for device in (instance.devices[n] for n in outcome.file.accelerators if not compiled):
        if warning := backend_of(device).uncompiled_warning(outcome.file, device):
            yield warning


_SECONDS = 180  # each compiler scales that to its work


def compiled_device(outcome: Outcome) -> tuple[Hardware, Toolchain] | None:
    """The accelerator in the plan's file that has a compiler, if one has."""
    for device in (outcome.instance.devices[number] for number in outcome.file.accelerators):
        if toolchain := backend_of(device).toolchain:
            return device, toolchain
    return None


def open_compiler(
    outcome: Outcome, device: Hardware, toolchain: Toolchain, seconds: float = _SECONDS
) -> Compiler:
    """For the device's chip. Raises InputError if this machine lacks it."""
    if not toolchain.compiles_for(device):
        raise InputError(
            f"tac-opt runs no compiler for the {device.name}; "
            "give the file, without --compile, to that NPU's compiler"
        )
    costs = outcome.instance.request.device_costs.get(device.name)
    chip = device.spec.chip or (costs.chip if costs else None)
    return toolchain.compiler(chip, seconds, "--compile")


def compile_file(outcome: Outcome, model: Model, output: Path) -> Compilation | None:
    """`model` is the plan's deployed one. None if no device of the plan has a compiler."""
    if (found := compiled_device(outcome)) is None:
        return None
    (device, toolchain), compiler = found, open_compiler(outcome, *found)
    remedy = (
        f"solve with the cost file of `tac-opt measure --{toolchain.name}`, "
        "or pin the ops at fault to the CPU"
    )
    try:
        return compiler.compile_plan(replace(outcome.file, model=model), device.name, output)
    except CompileError as error:
        raise NativeError(f"--compile: the compiler fails: {error}; {remedy}") from None
    except MismatchError as error:
        raise MismatchError(f"--compile: {error}; {remedy}") from None
