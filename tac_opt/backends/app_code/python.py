"""For boards and desktops, which name no chip."""

from tac_opt.backends.app_code.choices import App
from tac_opt.backends.app_code.writing import code, quoted


def compiled_model(app: App) -> str:
    tries = ", ".join(
        f"({' | '.join(f'Hw.{kind}' for kind in (*choice.accelerators, 'CPU'))}, {choice.threads})"
        for choice in app.default
    )
    return code(
        "from ai_edge_litert.compiled_model import CompiledModel",
        "from ai_edge_litert.options import HardwareAccelerator as Hw, Options",
        f"for wanted, threads in [{tries}]:",
        "    options = Options(wanted)",
        "    options.cpu_options.num_threads = threads",
        app.on_any_chip.uses("GPU") and f"    options.gpu_options.enforce_f32 = {app.in_float32}",
        "    try:",
        f"        model = CompiledModel.from_file({_text(app.file)}, options=options)",
        "        break",
        "    except RuntimeError:",
        "        if wanted == Hw.CPU:",
        "            raise",
    )


def interpreter(app: App) -> str:
    """The wheel has no GPU delegate."""
    return code(
        "from ai_edge_litert.interpreter import Interpreter",
        f"interpreter = Interpreter({_text(app.file)}, num_threads={app.default[-1].threads})",
        "interpreter.allocate_tensors()",
    )


def _text(text: str) -> str:
    return quoted(text, lambda character: character.encode("unicode_escape").decode())
