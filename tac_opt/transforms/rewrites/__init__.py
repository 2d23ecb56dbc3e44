"""Equivalent forms of one op, among which the solver chooses."""

from tac_opt.transforms.rewrite import rewrites_in

BUILT_IN = rewrites_in(__name__)
