"""Rewrites for a CPU that lacks a kernel. They are slower than that kernel would be."""

from tac_opt.transforms.rewrite import rewrites_in

SUBSTITUTES = rewrites_in(__name__)
