"""The CP-SAT step that lays launches out in one order, and lets the solver choose their lanes."""

from itertools import pairwise

from ortools.sat.python import cp_model

from tac_opt.encode import Encoding, Expression, is_value, sum_of
from tac_opt.placement import Lane
from tac_opt.solver.calls import Calls


class Layout(Calls):
    """8. Lays out launches of one lane each, and puts every op of those lanes into one."""

    def __init__(self, encoding: Encoding, subgraph: int, most: int) -> None:
        lanes, hint = encoding.counted_lanes(subgraph), encoding.hint.schedules[subgraph]
        super().__init__(encoding, [lanes] * most)
        hinted = [(2 * k + 1, lane) for k, lane in enumerate(hint.lanes) if lane in lanes][:most]
        hinted += [(-1, Lane(-1))] * (most - len(hinted))  # the stage and the lane of each launch
        self._launches = [
            {option: encoding.variable(f"launch{subgraph}_{k}", option == lane) for option in lanes}
            for k, (_, lane) in enumerate(hinted)
        ]
        for earlier, later in pairwise(
            [1, *(sum_of(launch.values()) for launch in self._launches)]
        ):
            encoding.model.add(earlier >= later)
        for lane in lanes:
            count = sum_of(launch[lane] for launch in self._launches)
            encoding.model.add(encoding.partitions_of(subgraph, lane) >= count)
        self._place_ops(subgraph, lanes, [stage for stage, _ in hinted])
        self._cap_sizes()

    def _place_ops(self, subgraph: int, lanes: list[Lane], hinted_stages: list[int]) -> None:
        """By launch, whether an op has reached it, and has passed it. So have its successors."""
        encoding, model = self._encoding, self._encoding.model
        start = encoding.problem.subgraphs[subgraph].start
        reached: dict[int, list[cp_model.IntVar]] = {}
        passed: dict[int, list[Expression]] = {}
        for op, is_on in encoding.on(subgraph, lanes).items():
            stage = encoding.hint.schedules[subgraph].stages[op - start]
            reached[op] = [
                encoding.variable(f"op{op}_reaches", 0 < launch_stage <= stage)
                for launch_stage in hinted_stages
            ]
            passed[op] = [*reached[op]]
            if not is_value(is_on, 0):
                inside = [
                    encoding.variable(f"op{op}_in", launch_stage == stage)
                    for launch_stage in hinted_stages
                ]
                passed[op] = [has - is_in for has, is_in in zip(reached[op], inside, strict=True)]
                model.add(sum_of(inside) == is_on)
                self._match_lanes(op, inside, lanes)
            following: list[Expression] = [*reached[op][1:], 0]
            for has_passed, reaches_next in zip(passed[op], following, strict=False):
                model.add(has_passed >= reaches_next)
            for earlier in (other for other in encoding.predecessors[op] if other in reached):
                for k in range(len(hinted_stages)):
                    model.add_implication(reached[earlier][k], reached[op][k])
                    model.add(passed[op][k] >= passed[earlier][k])

    def _match_lanes(self, op: int, inside: list[cp_model.IntVar], lanes: list[Lane]) -> None:
        encoding = self._encoding
        for members, is_in in zip(self._inside, inside, strict=True):
            members[op] = is_in
        for lane in (lane for lane in lanes if lane.group == encoding.problem.groups.get(op, 0)):
            if not is_value(on := encoding.on_device(op, lane.device), 0):
                for is_in, launch in zip(inside, self._launches, strict=True):
                    encoding.model.add(launch[lane] >= is_in + on - 1)
