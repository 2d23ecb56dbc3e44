"""Equivalent forms of one op, among which the solver chooses."""

from tac_opt.transforms.rewrite import Rewrite
from tac_opt.transforms.rewrites import (
    arithmetic,
    broadcasting,
    indexing,
    layout,
    padding,
    rows,
    weighted,
    weights,
)

BUILT_IN: dict[str, type[Rewrite]] = {
    rewrite.__name__: rewrite
    for module in (arithmetic, broadcasting, indexing, layout, padding, rows, weighted, weights)
    for rewrite in vars(module).values()
    if isinstance(rewrite, type) and issubclass(rewrite, Rewrite) and rewrite.op_types
}
