"""The placement problem and its one scorer. Nothing here knows of TFLite or of a solver."""

from tac_opt.placement.periods import LatencyCap, Period, PeriodCap, Together
from tac_opt.placement.problem import CostTerm, Limit, OpCosts, Problem, Term, round_price
from tac_opt.placement.schedule import CPU, Lane, Schedule
from tac_opt.placement.scoring import Score, score
from tac_opt.placement.sizes import PartitionSize
from tac_opt.placement.terms import Boundaries, Budget, Launches, PartitionCap, launch_costs
from tac_opt.placement.weights import Streaming, WeightMemory, Weights

# The presolve and the beam search know these. A problem with any other term is left to CP-SAT.
_COSTS = (OpCosts, Boundaries, Launches, Streaming, Period)
_LIMITS = (PartitionCap, PartitionSize, Budget, WeightMemory, PeriodCap, LatencyCap, Together)
BUILT_IN_TERMS: set[type[Term]] = {*_COSTS, *_LIMITS}
