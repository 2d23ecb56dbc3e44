"""Provably cheapest device placement for TensorFlow Lite models.

The names listed here are the whole public API; docs/python.md describes them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tac_opt.api import explain, solve, solve_outcome, verify
    from tac_opt.base.errors import InfeasibleError, InputError, TacOptError, TimeLimitError
    from tac_opt.hardwares.conditions import Refusal
    from tac_opt.hardwares.hardware import Hardware
    from tac_opt.model import Op, Tensor
    from tac_opt.report.explorer import node_data
    from tac_opt.report.html import render_html
    from tac_opt.runtime.runner import Runner
    from tac_opt.schemas.plan import Plan
    from tac_opt.transforms.rewrites.rewrite import Rewrite
    from tac_opt.translate.translation import run_tac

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
    "Tensor",
    "TimeLimitError",
    "explain",
    "node_data",
    "render_html",
    "run_tac",
    "solve",
    "solve_outcome",
    "verify",
]

# Names load on first use, so that `tac-opt --help` does not wait for numpy or a solver.
_MODULES = {
    "api": ["explain", "solve", "solve_outcome", "verify"],
    "base.errors": ["InfeasibleError", "InputError", "TacOptError", "TimeLimitError"],
    "hardwares.hardware": ["Hardware"],
    "hardwares.conditions": ["Refusal"],
    "model": ["Op", "Tensor"],
    "report.explorer": ["node_data"],
    "report.html": ["render_html"],
    "runtime.runner": ["Runner"],
    "schemas.plan": ["Plan"],
    "transforms.rewrites.rewrite": ["Rewrite"],
    "translate.translation": ["run_tac"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
