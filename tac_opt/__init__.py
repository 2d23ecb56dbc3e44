"""Provably cheapest device placement for TensorFlow Lite models.

The names listed here are the whole public API; docs/reference/python.md describes them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tac_opt.api import explain, solve, solve_outcome, tune, tune_outcome, verify
    from tac_opt.base import InfeasibleError, InputError, TacOptError, TimeLimitError
    from tac_opt.base.errors import TargetError
    from tac_opt.export.translate.translation import run_tac
    from tac_opt.hardwares.conditions import Refusal
    from tac_opt.hardwares.hardware import Hardware
    from tac_opt.model import Op, Tensor
    from tac_opt.report.explorer import node_data
    from tac_opt.report.html import render_html
    from tac_opt.runtime.runner import Runner
    from tac_opt.schemas.difference import diff
    from tac_opt.schemas.plan import Plan
    from tac_opt.several import solve_all
    from tac_opt.transforms.rewrite import Rewrite

__all__ = [
    "Hardware",
    "InfeasibleError",
    "InputError",
    "Op",
    "Plan",
    "Refusal",
    "Rewrite",
    "Runner",
    "TacOptError",
    "TargetError",
    "Tensor",
    "TimeLimitError",
    "diff",
    "explain",
    "node_data",
    "render_html",
    "run_tac",
    "solve",
    "solve_all",
    "solve_outcome",
    "tune",
    "tune_outcome",
    "verify",
]

# Names load on first use, lowest layer first, so that `tac-opt --help` waits for no solver.
_HOMES = (
    "base base.errors model schemas.plan schemas.difference transforms.rewrite hardwares.hardware "
    "runtime.runner api several export.translate.translation report.explorer report.html"
)


def __getattr__(name: str) -> Any:
    for home in _HOMES.split() if name in __all__ else ():
        if hasattr(module := import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
