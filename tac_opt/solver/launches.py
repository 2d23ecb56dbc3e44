"""The path by which `testkit/layouts.py` imports `Layout`."""

from tac_opt.solver.cp_sat.launches import Layout

__all__ = ["Layout"]
