"""Provably cheapest device placement for TensorFlow Lite models.

The names listed here are the whole public API; docs/python.md describes them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tac_opt.api import solve
    from tac_opt.errors import InfeasibleError, InputError, TacOptError, TimeLimitError
    from tac_opt.plan import Plan

__all__ = [
    "InfeasibleError",
    "InputError",
    "Plan",
    "TacOptError",
    "TimeLimitError",
    "solve",
]

# Names load on first use, so that `tac-opt --help` does not wait for numpy or a solver.
_MODULES = {
    "api": ["solve"],
    "errors": ["InfeasibleError", "InputError", "TacOptError", "TimeLimitError"],
    "plan": ["Plan"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
