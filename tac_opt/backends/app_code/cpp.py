"""For LiteRT's C++ API, on any system."""

from tac_opt.backends.app_code.choices import App, Choice, Route
from tac_opt.backends.app_code.writing import code, quoted


def compiled_model(app: App) -> str:
    precision = f"GpuOptions::Precision::{'kFp32' if app.in_float32 else 'kFp16'}"
    branches = [
        code(
            f"  // {', '.join(map(_text, profiles))}",
            f"  if ({' || '.join(f'soc == {_text(soc)}' for soc in socs)}) {{",
            _tries(route, "    "),
            "  }",
        )
        for socs, profiles, route in app.branches
    ]
    return code(
        app.uses("NPU") and "// has_npu: whether env names a folder with the NPU's libraries",
        bool(branches) and "// soc: a std::string with Android's property ro.soc.model",
        "using Hw = HwAccelerators;",
        "auto load = [&](int threads, auto wanted) -> Expected<CompiledModel> {",
        "  LITERT_ASSIGN_OR_RETURN(auto options, Options::Create());",
        "  options.SetHardwareAccelerators(wanted | Hw::kCpu);",
        "  LITERT_ASSIGN_OR_RETURN(auto& cpu, options.GetCpuOptions());",
        "  cpu.SetNumThreads(threads);",
        app.uses("GPU") and "  LITERT_ASSIGN_OR_RETURN(auto& gpu, options.GetGpuOptions());",
        app.uses("GPU") and f"  gpu.SetPrecision({precision});",
        f"  return CompiledModel::Create(env, {_text(app.file)}, options);",
        "};",
        "auto choose = [&]() -> Expected<CompiledModel> {",
        *branches,
        _tries(app.default, "  "),
        "};",
        "LITERT_ASSIGN_OR_RETURN(auto model, choose());",
    )


def _tries(route: Route, indent: str) -> str:
    lines = [
        f"{'if (has_npu) ' * ('NPU' in choice.accelerators)}"
        f"if (auto made = {_load(choice)}) return made;"
        for choice in route[:-1]
    ]
    return "\n".join(indent + line for line in [*lines, f"return {_load(route[-1])};"])


def _load(choice: Choice) -> str:
    wanted = " | ".join(f"Hw::k{kind.capitalize()}" for kind in choice.accelerators or ["CPU"])
    return f"load({choice.threads}, {wanted})"


def _text(text: str) -> str:
    # Unlike a hexadecimal escape, an octal one ends after three digits.
    return quoted(text, lambda c: "".join(f"\\{b:03o}" for b in c.encode(errors="replace")), "?")
