"""The lines with which an app loads a deployed file."""

import json
from collections.abc import Sequence


def app_snippets(file: str, accelerators: Sequence[str]) -> dict[str, str]:
    """For LiteRT's `CompiledModel`. The CPU alone needs none."""
    if len(accelerators) == 1:
        return {}
    name, has_npu = json.dumps(file, ensure_ascii=False), "NPU" in accelerators
    return {
        "Kotlin": _kotlin(name.replace("$", r"\$"), accelerators, has_npu),
        "C++": _cpp(name, accelerators, has_npu),
        "Python": _python(name, accelerators),
    }


def micro_lines(arena_size: str) -> str:
    """For TFLite Micro, in C++."""
    return (
        f"// kArenaSize: {arena_size}\n"
        "tflite::MicroInterpreter interpreter(model, resolver, arena, kArenaSize);"
    )


def _kotlin(name: str, accelerators: Sequence[str], has_npu: bool) -> str:
    wanted = ", ".join(f"Accelerator.{kind}" for kind in accelerators)
    lines = [
        *["val env = Environment.create(context, BuiltinNpuAcceleratorProvider(context))"]
        * has_npu,
        f"val options = CompiledModel.Options({wanted})",
        f"val model = CompiledModel.create(context.assets, {name}, options{', env' * has_npu})",
    ]
    return "\n".join(lines)


def _cpp(name: str, accelerators: Sequence[str], has_npu: bool) -> str:
    wanted = " | ".join(f"HwAccelerators::k{kind.capitalize()}" for kind in accelerators)
    lines = [
        *["// env: an Environment that names the folder of the NPU's libraries"] * has_npu,
        "LITERT_ASSIGN_OR_RETURN(auto options, Options::Create());",
        f"options.SetHardwareAccelerators({wanted});",
        f"LITERT_ASSIGN_OR_RETURN(auto model, CompiledModel::Create(env, {name}, options));",
    ]
    return "\n".join(lines)


def _python(name: str, accelerators: Sequence[str]) -> str:
    lines = [
        "from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator",
        f"wanted = {' | '.join(f'HardwareAccelerator.{kind}' for kind in accelerators)}",
        f"model = CompiledModel.from_file({name}, wanted)",
    ]
    return "\n".join(lines)
