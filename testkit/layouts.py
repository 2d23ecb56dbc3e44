"""Apart from `problems`, so that benchmarks of memory do not import CP-SAT."""

from tac_opt.encode import encode
from tac_opt.solver.cp_sat.launches import Layout


def laid_out(problem, hint):
    """The CP-SAT model with room for a launch for every op."""
    encoding = encode(problem, hint)
    for subgraph, ops in enumerate(problem.subgraphs):
        Layout(encoding, subgraph, len(ops))
    return encoding
