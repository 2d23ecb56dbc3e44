"""Finds the runtimes that will load a file, and what they leave of the profile's devices."""

from collections.abc import Iterable
from dataclasses import replace

from tac_opt.backends.registry import mark_kinds, steered_devices
from tac_opt.backends.runtimes import (
    COMPILED_MODEL,
    INTERPRETER,
    LITERT_LM,
    MEDIAPIPE,
    MICRO,
    RUNTIMES,
    Loaders,
    Runtime,
)
from tac_opt.base import InputError, suggest
from tac_opt.base.files import split_at_file
from tac_opt.formulation.constraints.rules import Rule
from tac_opt.hardwares.conditions import Refusal
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.profile import Profile, on_micro
from tac_opt.model import Model
from tac_opt.placement import CPU
from tac_opt.schemas.settings import Settings
from tac_opt.tflite.containers import litertlm
from tac_opt.tflite.containers.opening import Located

_MEDIAPIPE_RECORD = "TFLITE_METADATA"
_LANGUAGE_RECORD = "odml.infra.proto.LlmParameters"
_LANGUAGE_MEMBER = "TF_LITE_"  # how a bundle for language models names its graphs


def find_loaders(
    settings: Settings,
    model: Model,
    found: Located | None,
    devices: list[Hardware],
    rules: list[Rule],
) -> Loaders:
    """Those that the user names, or else those that the container, metadata and profile imply."""
    loaders = Loaders(named_runtimes(settings.get("runtime") or ()))
    if found is None:
        return loaders
    loaders = loaders if loaders.planned else _implied(settings, model, found, devices, rules)
    constraint = found.route[-1].backend_constraint if found.route else ""
    if constraint and LITERT_LM in loaders.planned:
        return replace(loaders, allowed=frozenset(constraint.lower().replace(",", " ").split()))
    return loaders


def _implied(
    settings: Settings, model: Model, found: Located, devices: list[Hardware], rules: list[Rule]
) -> Loaders:
    records, steered = {name for name, _ in model.metadata}, steered_devices(devices)
    # Whoever asks for an NPU, or for certain ops on certain devices, has more in mind than a task.
    compiled = {n: b for n, b in steered.items() if COMPILED_MODEL in b.runtimes}
    npus = {number for number, backend in compiled.items() if backend.accelerator == "NPU"}
    is_held = any(rule.devices == npus for rule in rules)
    wants_npu = bool(npus and (settings.get("compile") or settings.get("devices") or is_held))
    if _is_in_language_bundle(found) or _LANGUAGE_RECORD in records:
        return Loaders((LITERT_LM,), wants_npu=wants_npu)
    if devices[CPU].is_micro or any(MICRO in backend.runtimes for backend in steered.values()):
        return Loaders((MICRO,))
    if wants_npu or len(model.subgraphs) > 1:
        return Loaders((COMPILED_MODEL,))
    is_task = bool(found.route) and split_at_file(found.label)[0].suffix.lower() == ".task"
    if is_task and not (rules or str(settings.get("deploy")).lower().endswith(".tflite")):
        return Loaders((MEDIAPIPE,))
    is_possible = is_task or _MEDIAPIPE_RECORD in records
    return Loaders((COMPILED_MODEL,), (MEDIAPIPE,) * is_possible)


def on_platform(loaders: Loaders, profile: Profile, settings: Settings) -> Loaders:
    """Apps on iOS load a bare model with the Interpreter, unless the user names a runtime."""
    is_implied = profile.platform == "ios" and not settings.get("runtime")
    return interpreted(loaders) if is_implied else loaders


def interpreted(loaders: Loaders) -> Loaders:
    """With the Interpreter in place of CompiledModel."""
    planned = (INTERPRETER if each is COMPILED_MODEL else each for each in loaders.planned)
    return replace(loaders, planned=(*dict.fromkeys(planned),))


def named_runtimes(given: str | Iterable[str]) -> tuple[Runtime, ...]:
    names = [n.strip().lower() for n in (given.split(",") if isinstance(given, str) else given)]
    for name in (name for name in names if name not in RUNTIMES):
        raise InputError(f"--runtime: there is no {name!r}; {suggest(name, RUNTIMES)}")
    return tuple(RUNTIMES[name] for name in dict.fromkeys(names))


def _is_in_language_bundle(found: Located) -> bool:
    if not found.route:
        return False
    is_section = litertlm.matches(bytes(found.containers[-1][:8]))
    return is_section or found.route[-1].name.startswith(_LANGUAGE_MEMBER)


def as_loaded(loaders: Loaders, devices: list[Hardware], model: Model) -> list[Hardware]:
    """The devices, with the rules that they have under these runtimes."""
    devices = [on_micro(d) if d.is_cpu and MICRO in loaders.planned else d for d in devices]
    for number, backend in steered_devices(devices).items():
        devices[number] = backend.as_loaded(devices[number], loaders, model)
    return devices


def unused_accelerators(loaders: Loaders, devices: list[Hardware]) -> dict[int, Refusal]:
    """By device, why none of the runtimes would use it."""
    found, titles = {}, " or ".join(runtime.title for runtime in loaders.planned)
    for number, backend in steered_devices(devices).items() if loaders.planned else ():
        is_wanted = backend.accelerator == "NPU" and loaders.wants_npu
        if not (is_wanted or any(runtime in backend.runtimes for runtime in loaders.planned)):
            reason = f"the file is for {titles}, which does not use it"
            found[number] = Refusal(reason, "name another --runtime")
        elif loaders.allowed is not None and backend.accelerator.lower() not in loaders.allowed:
            allowed = ", ".join(sorted(loaders.allowed))
            found[number] = Refusal(f"the container's backend_constraint is {allowed}")
    return found


def allowed_marks(loaders: Loaders) -> frozenset[str]:
    """The kinds of mark with which all of the runtimes still load the file."""
    return frozenset(
        name
        for name, kind in mark_kinds().items()
        if all(r.takes_marks and (r.takes_subgraphs or not kind.adds_subgraph) for r in loaders.all)
    )
