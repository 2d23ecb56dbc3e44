"""The lines with which an app loads a deployed file."""

from collections.abc import Sequence

from tac_opt.backends.runtimes import COMPILED_MODEL
from tac_opt.schemas.fleet import Ask
from tac_opt.schemas.json_files import to_json


def app_lines(file: str, asks: Sequence[Ask], in_float32: bool) -> dict[str, str]:
    """By language. `file` is the name under which the app ships it."""
    asks = [ask for ask in asks if ask.runtime == COMPILED_MODEL.name]
    if not asks or len(accelerators := max(asks, key=lambda ask: ask.weight).accelerators) == 1:
        return {}
    name, has_npu = to_json(file).strip(), "NPU" in accelerators
    return {
        "Kotlin": _kotlin(name.replace("$", r"\$"), accelerators, has_npu, in_float32),
        "C++": _cpp(name, accelerators, has_npu, in_float32),
        "Python": _python(name, accelerators, in_float32),
    }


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
