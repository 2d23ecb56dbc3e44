"""The placement problem and its one scorer. Nothing here knows of TFLite or of a solver."""

from tac_opt.placement.problem import CostTerm, Limit, OpCosts, Problem, Term, round_price
from tac_opt.placement.schedule import CPU, Schedule
from tac_opt.placement.scoring import Score, score
from tac_opt.placement.terms import Boundaries, Budget, Launches, PartitionCap, launch_costs
