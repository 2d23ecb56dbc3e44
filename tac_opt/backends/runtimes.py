"""The runtimes that load a deployed file: what each needs of it, and the app's lines for it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tac_opt.schemas.json_files import to_json


@dataclass(frozen=True)
class Runtime:
    name: str  # as `--runtime` spells it
    title: str
    takes_marks: bool = True
    takes_subgraphs: bool = True  # that marks add
    splits: bool = True  # if not, its accelerator takes every op or fails
    classic_gpu: bool = False  # its GPU is the classic delegate
    sets_precision: bool = True  # the app can ask its GPU for float32
    not_run: str = ""  # why the check of a deployed file cannot ask it


COMPILED_MODEL = Runtime("compiled-model", "LiteRT's CompiledModel")
INTERPRETER = Runtime(
    "interpreter",
    "LiteRT's Interpreter",
    classic_gpu=True,
    not_run="no build of its GPU delegate runs here",
)
MEDIAPIPE = Runtime(
    "mediapipe",
    "MediaPipe",
    takes_subgraphs=False,
    splits=False,
    classic_gpu=True,
    sets_precision=False,
    not_run="tac-opt never starts it, since it sends telemetry",
)
LITERT_LM = Runtime("litert-lm", "LiteRT-LM", takes_marks=False, splits=False)
WEB = Runtime("web", "LiteRT.js", takes_marks=False, splits=False, not_run="it needs a browser")
MICRO = Runtime("micro", "TFLite Micro", takes_marks=False)
RUNTIMES = {r.name: r for r in (COMPILED_MODEL, INTERPRETER, MEDIAPIPE, LITERT_LM, WEB, MICRO)}


@dataclass(frozen=True)
class Loaders:
    """Who will load the file. A plan for separate files has none, unless the user names them."""

    planned: tuple[Runtime, ...] = ()  # the plan keeps within the limits of each
    possible: tuple[Runtime, ...] = ()  # whatever these could do with the input, they still can
    allowed: frozenset[str] | None = None  # the container's `backend_constraint`: cpu, gpu, npu
    wants_npu: bool = False  # the call names it, for a runtime that otherwise goes without

    @property
    def all(self) -> tuple[Runtime, ...]:
        return (*self.planned, *self.possible)

    def unsplit(self, among: Collection[Runtime]) -> Runtime | None:
        """A planned one of those runtimes, whose accelerator must take every op or none."""
        return next((r for r in self.planned if r in among and not r.splits), None)

    @property
    def rules_out_cpu(self) -> bool:
        return self.allowed is not None and "gpu" in self.allowed and "cpu" not in self.allowed


def app_snippets(file: str, accelerators: Sequence[str], in_float32: bool) -> dict[str, str]:
    """For LiteRT's `CompiledModel`. The CPU alone needs none."""
    if len(accelerators) == 1:
        return {}
    name, has_npu = to_json(file).strip(), "NPU" in accelerators
    return {
        "Kotlin": _kotlin(name.replace("$", r"\$"), accelerators, has_npu, in_float32),
        "C++": _cpp(name, accelerators, has_npu, in_float32),
        "Python": _python(name, accelerators, in_float32),
    }


def micro_lines(arena_size: str) -> str:
    """For TFLite Micro, in C++."""
    return (
        f"// kArenaSize: {arena_size}\n"
        "tflite::MicroInterpreter interpreter(model, resolver, arena, kArenaSize);"
    )


def _kotlin(name: str, accelerators: Sequence[str], has_npu: bool, in_float32: bool) -> str:
    wanted = ", ".join(f"Accelerator.{kind}" for kind in accelerators)
    environment = "val env = Environment.create(context, BuiltinNpuAcceleratorProvider(context))"
    precision = "CompiledModel.GpuOptions(precision = CompiledModel.GpuOptions.Precision.FP32)"
    lines = [
        *[environment] * has_npu,
        f"val options = CompiledModel.Options({wanted})",
        *[f"options.gpuOptions = {precision}"] * in_float32,
        f"val model = CompiledModel.create(context.assets, {name}, options{', env' * has_npu})",
    ]
    return "\n".join(lines)


def _cpp(name: str, accelerators: Sequence[str], has_npu: bool, in_float32: bool) -> str:
    wanted = " | ".join(f"HwAccelerators::k{kind.capitalize()}" for kind in accelerators)
    lines = [
        *["// env: an Environment that names the folder of the NPU's libraries"] * has_npu,
        "LITERT_ASSIGN_OR_RETURN(auto options, Options::Create());",
        f"options.SetHardwareAccelerators({wanted});",
        *["LITERT_ASSIGN_OR_RETURN(auto& gpu, options.GetGpuOptions());"] * in_float32,
        *["gpu.SetPrecision(GpuOptions::Precision::kFp32);"] * in_float32,
        f"LITERT_ASSIGN_OR_RETURN(auto model, CompiledModel::Create(env, {name}, options));",
    ]
    return "\n".join(lines)


def _python(name: str, accelerators: Sequence[str], in_float32: bool) -> str:
    lines = [
        "from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator",
        f"wanted = {' | '.join(f'HardwareAccelerator.{kind}' for kind in accelerators)}",
        f"model = CompiledModel.from_file({name}, wanted)",
    ]
    if in_float32:
        lines.insert(1, "from ai_edge_litert.options import GpuOptions, Options")
        options = "Options(wanted, gpu_options=GpuOptions(enforce_f32=True))"
        lines[-1:] = [
            f"options = {options}",
            f"model = CompiledModel.from_file({name}, options=options)",
        ]
    return "\n".join(lines)
