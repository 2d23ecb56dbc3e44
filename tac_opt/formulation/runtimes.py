"""The runtimes that load a deployed file: which ones will, and what each needs of the file."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import get_args

from tac_opt.backends.claims import steered_devices
from tac_opt.base import InputError, suggest
from tac_opt.base.files import split_at_file
from tac_opt.formulation.constraints.rules import Rule
from tac_opt.formulation.language_models import LanguageModelGpu
from tac_opt.graph.op_signature import op_signature
from tac_opt.hardwares.conditions import Refusal
from tac_opt.hardwares.hardware import Hardware
from tac_opt.hardwares.profile import on_micro, read_rule_set
from tac_opt.hardwares.spec import DeviceSpec, Steering
from tac_opt.model import Model, Op
from tac_opt.placement import CPU
from tac_opt.schemas.plan import MarkKind
from tac_opt.schemas.settings import Settings
from tac_opt.tflite.containers import litertlm
from tac_opt.tflite.containers.opening import Located

ALL_MARKS: frozenset[MarkKind] = frozenset(get_args(MarkKind))
_MEDIAPIPE_RECORD = "TFLITE_METADATA"
_LANGUAGE_RECORD = "odml.infra.proto.LlmParameters"
_LANGUAGE_MEMBER = "TF_LITE_"  # how a bundle for language models names its graphs


@dataclass(frozen=True)
class Runtime:
    name: str  # as `--runtime` spells it
    title: str
    accelerators: frozenset[Steering]
    mark_kinds: frozenset[MarkKind]
    splits: bool = True  # if not, its GPU takes every op or fails
    classic_gpu: bool = False  # its GPU is the classic delegate
    not_run: str = ""  # why the check of a deployed file cannot ask it


_GPU: frozenset[Steering] = frozenset({"gpu"})
COMPILED_MODEL = Runtime(
    "compiled-model", "LiteRT's CompiledModel", frozenset({"gpu", "plugin"}), ALL_MARKS
)
INTERPRETER = Runtime(
    "interpreter",
    "LiteRT's Interpreter",
    _GPU,
    ALL_MARKS,
    classic_gpu=True,
    not_run="no build of its GPU delegate runs here",
)
MEDIAPIPE = Runtime(
    "mediapipe",
    "MediaPipe",
    _GPU,
    ALL_MARKS - {"shield", "cpu_call"},  # it loads exactly one subgraph
    splits=False,
    classic_gpu=True,
    not_run="tac-opt never starts it, since it sends telemetry",
)
LITERT_LM = Runtime("litert-lm", "LiteRT-LM", _GPU, frozenset(), splits=False)
WEB = Runtime("web", "LiteRT.js", _GPU, frozenset(), splits=False, not_run="it needs a browser")
MICRO = Runtime("micro", "TFLite Micro", frozenset({"vela"}), frozenset())
RUNTIMES = {r.name: r for r in (COMPILED_MODEL, INTERPRETER, MEDIAPIPE, LITERT_LM, WEB, MICRO)}


@dataclass(frozen=True)
class Loaders:
    """Who will load the file. A plan for separate files has none, unless the user names them."""

    planned: tuple[Runtime, ...] = ()  # the plan keeps within the limits of each
    possible: tuple[Runtime, ...] = ()  # whatever these could do with the input, they still can
    backends: frozenset[str] | None = None  # the only ones that its container allows
    wants_npu: bool = False  # the call names it, for a runtime that otherwise goes without

    @property
    def all(self) -> tuple[Runtime, ...]:
        return (*self.planned, *self.possible)

    @property
    def mark_kinds(self) -> frozenset[MarkKind]:
        return ALL_MARKS.intersection(*(runtime.mark_kinds for runtime in self.all))

    @property
    def needs_whole_gpu(self) -> Runtime | None:
        return next((runtime for runtime in self.planned if not runtime.splits), None)

    @property
    def rules_out_cpu(self) -> bool:
        return self.backends is not None and "gpu" in self.backends and "cpu" not in self.backends

    def as_loaded(self, devices: list[Hardware], model: Model) -> list[Hardware]:
        """The devices, with the rules that they have under these runtimes."""
        devices = [on_micro(d) if d.is_cpu and MICRO in self.planned else d for d in devices]
        number = steered_devices(devices).get("gpu")
        if number is None or type(gpu := devices[number]) is not Hardware:
            return devices
        if LITERT_LM in self.planned:
            # A composite's body is priced as a subgraph, though it costs no launch of its own.
            gpu = LanguageModelGpu(gpu.name, gpu.spec, gpu.host).with_spec(launch_cost=0)
            if self.rules_out_cpu:  # then its maker knows better than the rules
                gpu = gpu.with_spec(assume_supported=[*{op.type for _, op in model.all_ops()}])
        elif any(runtime.classic_gpu for runtime in self.planned):
            gpu = AlsoClassicGpu(gpu.name, gpu.spec, gpu.host)
        devices[number] = gpu
        return devices

    def obstacles(self, devices: list[Hardware]) -> dict[int, Refusal]:
        """By device, for the accelerators that none of them would use."""
        found, titles = {}, " or ".join(runtime.title for runtime in self.planned)
        for way, number in steered_devices(devices).items() if self.planned else ():
            is_wanted = way == "plugin" and self.wants_npu
            if not (is_wanted or any(way in runtime.accelerators for runtime in self.planned)):
                reason = f"the file is for {titles}, which does not use it"
                found[number] = Refusal(reason, "name another --runtime")
            elif (
                self.backends is not None
                and ("gpu" if way == "gpu" else "npu") not in self.backends
            ):
                allowed = ", ".join(sorted(self.backends))
                found[number] = Refusal(f"the container's backend_constraint is {allowed}")
        return found


def find_loaders(
    settings: Settings,
    model: Model,
    found: Located | None,
    devices: list[Hardware],
    rules: list[Rule],
) -> Loaders:
    """Those that the user names, or else those that the container, metadata and profile imply."""
    names = settings.get("runtime") or ()
    loaders = Loaders(_named(names.split(",") if isinstance(names, str) else names))
    if found is None:
        return loaders
    loaders = loaders if loaders.planned else _implied(settings, model, found, devices, rules)
    constraint = found.route[-1].backend_constraint if found.route else ""
    if constraint and LITERT_LM in loaders.planned:
        return replace(loaders, backends=frozenset(constraint.lower().replace(",", " ").split()))
    return loaders


def _implied(
    settings: Settings, model: Model, found: Located, devices: list[Hardware], rules: list[Rule]
) -> Loaders:
    records, steered = {name for name, _ in model.metadata}, steered_devices(devices)
    # Whoever asks for an NPU, or for certain ops on certain devices, has more in mind than a task.
    wants_npu = "plugin" in steered and (
        settings.get("compile")
        or settings.get("devices")
        or any(rule.devices == {steered["plugin"]} for rule in rules)
    )
    if _is_in_language_bundle(found) or _LANGUAGE_RECORD in records:
        return Loaders((LITERT_LM,), wants_npu=bool(wants_npu))
    if "vela" in steered or devices[CPU].is_micro:
        return Loaders((MICRO,))
    if wants_npu or len(model.subgraphs) > 1:
        return Loaders((COMPILED_MODEL,))
    is_task = bool(found.route) and split_at_file(found.label)[0].suffix.lower() == ".task"
    if is_task and not (rules or str(settings.get("deploy")).lower().endswith(".tflite")):
        return Loaders((MEDIAPIPE,))
    is_possible = is_task or _MEDIAPIPE_RECORD in records
    return Loaders((COMPILED_MODEL,), (MEDIAPIPE,) * is_possible)


def _named(names: Iterable[str]) -> tuple[Runtime, ...]:
    runtimes = []
    for name in (name.strip().lower() for name in names):
        if name not in RUNTIMES:
            raise InputError(f"--runtime: there is no {name!r}; {suggest(name, RUNTIMES)}")
        runtimes.append(RUNTIMES[name])
    return tuple(dict.fromkeys(runtimes))


def _is_in_language_bundle(found: Located) -> bool:
    if not found.route:
        return False
    is_section = litertlm.matches(bytes(found.containers[-1][:8]))
    return is_section or found.route[-1].name.startswith(_LANGUAGE_MEMBER)


def lost_gpu(
    loaders: Loaders, devices: list[Hardware], stored: Model, deployed: Model
) -> Runtime | None:
    """A runtime whose GPU must take every op, and by the rules does so for the input alone. Its
    app may ask for the GPU whatever the plan says."""

    def is_whole(model: Model, gpu: Hardware) -> bool:
        ops = {op_signature(op): op for _, op in model.all_ops() if not op.is_weight_op}
        return not any(gpu.refusal(gpu.as_computed(op)) for op in ops.values())

    number = steered_devices(devices).get("gpu")
    for runtime in (runtime for runtime in loaders.all if not runtime.splits):
        gpu = classic_gpu() if runtime.classic_gpu else None if number is None else devices[number]
        if gpu and is_whole(stored, gpu) and not is_whole(deployed, gpu):
            return runtime
    return None


@cache
def classic_gpu() -> Hardware:
    """The classic GPU delegate, as its source describes it."""
    rules = read_rule_set("gpu-delegate").rules
    return Hardware("GPU", DeviceSpec(rule_set="gpu-delegate", rules=rules), None)


class AlsoClassicGpu(Hardware):
    """A GPU that takes only what the classic delegate takes too."""

    def refusal(self, op: Op) -> Refusal | None:
        return super().refusal(op) or classic_gpu().refusal(op)
