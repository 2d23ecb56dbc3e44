"""Provably cheapest device placement for TensorFlow Lite models.

The names listed here are the whole public API; docs/python.md describes them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tac_opt.api import explain, solve, verify
    from tac_opt.errors import InfeasibleError, InputError, TacOptError, TimeLimitError
    from tac_opt.hardwares.hardware import Hardware
    from tac_opt.hardwares.support import Refusal
    from tac_opt.model import Op, Tensor
    from tac_opt.plan import Plan
    from tac_opt.rewrites.rewrite import Rewrite
    from tac_opt.runtime.runner import Runner
    from tac_opt.upstream.translate import run_tac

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
    "run_tac",
    "solve",
    "verify",
]

# Names load on first use, so that `tac-opt --help` does not wait for numpy or a solver.
_MODULES = {
    "api": ["explain", "solve", "verify"],
    "errors": ["InfeasibleError", "InputError", "TacOptError", "TimeLimitError"],
    "hardwares.hardware": ["Hardware"],
    "hardwares.support": ["Refusal"],
    "model": ["Op", "Tensor"],
    "plan": ["Plan"],
    "rewrites.rewrite": ["Rewrite"],
    "runtime.runner": ["Runner"],
    "upstream.translate": ["run_tac"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
