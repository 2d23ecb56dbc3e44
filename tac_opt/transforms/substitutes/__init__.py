"""Rewrites for a CPU that lacks a kernel. They are slower than that kernel would be."""

from tac_opt.transforms.rewrite import rewrites_in
from tac_opt.transforms.substitutes import functions, movement, types

SUBSTITUTES = rewrites_in(functions, movement, types)
