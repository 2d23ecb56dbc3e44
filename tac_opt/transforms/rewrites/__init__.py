"""Equivalent forms of one op, among which the solver chooses."""

from tac_opt.transforms.rewrite import rewrites_in
from tac_opt.transforms.rewrites import (
    arithmetic,
    broadcasting,
    copies,
    indexing,
    layout,
    padding,
    rows,
    weighted,
    weights,
)

BUILT_IN = rewrites_in(
    arithmetic, broadcasting, copies, indexing, layout, padding, rows, weighted, weights
)
