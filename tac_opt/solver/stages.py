"""The CP-SAT step that orders a pipeline: a fixed row of stages, of which each op takes one."""

from itertools import pairwise

from ortools.sat.python import cp_model

from tac_opt.encode import Encoding, is_value, sum_of
from tac_opt.placement import CPU, Lane, Problem
from tac_opt.placement.terms import partition_caps
from tac_opt.solver.calls import Calls

_MOST_SLOTS = 31
_HOST = Lane(CPU)


def slots_for(problem: Problem) -> dict[int, list[Lane]] | None:
    """By subgraph, a sequence that has every order of its launches as a subsequence.

    None if that is too long. In the largest subgraph, identical devices come in their order.
    """
    caps, slots = partition_caps(problem), dict[int, list[Lane]]()
    largest = max(problem.subgraphs, key=len)
    for subgraph, ops in ((n, ops) for n, ops in enumerate(problem.subgraphs) if ops):
        lanes = problem.lanes(ops)
        if not all(lane.device in caps for lane in lanes):
            return None
        chains = {lane: [lane] * min(caps[lane.device], len(ops)) for lane in lanes}
        for alike in problem.interchangeable if ops is largest else ():
            twins = [lane for lane in lanes if lane.device in alike]
            if len(twins) == len(alike) and caps[alike[0]] == 1:
                chains[twins[0]] = [chains.pop(lane)[0] for lane in twins]
        slots[subgraph] = []
        for chain in sorted(chains.values(), key=len, reverse=True):
            slots[subgraph] = chain + [lane for slot in slots[subgraph] for lane in (slot, *chain)]
            if len(slots[subgraph]) > _MOST_SLOTS:
                return None
    return slots


class Stages(Calls):
    """16. An op is in one stage, and in none before those of its predecessors."""

    def __init__(self, encoding: Encoding, subgraph: int, slots: list[Lane]) -> None:
        super().__init__(encoding, [[slot] for slot in slots])
        model, problem, ops = encoding.model, encoding.problem, encoding.problem.subgraphs[subgraph]
        has_host = problem.usable[ops.start : ops.stop, problem.site_devices == CPU].any()
        stages = [_HOST, *(lane for slot in slots for lane in (slot, _HOST))] if has_host else slots
        launches = [stage for stage, lane in enumerate(stages) if lane != _HOST]
        reached: dict[int, list[cp_model.IntVar]] = {}
        for op in ops:
            inside = self._one_stage(op, stages)
            reached[op] = self._reached(inside, len(stages))
            for earlier in encoding.predecessors[op]:
                for earlier_has, has_reached in zip(reached[earlier], reached[op], strict=True):
                    encoding.add_clause([has_reached], [earlier_has])
            for members, stage in zip(self._inside, launches, strict=True):
                members |= {op: inside[stage]} if stage in inside else {}
        used = [model.new_bool_var(f"slot{subgraph}_{k}") for k in range(len(slots))]
        for is_used, members in zip(used, self._inside, strict=True):
            for is_in in members.values():
                encoding.add_clause([is_used], [is_in])
        for lane in dict.fromkeys(slots):
            count = sum_of(used[k] for k, slot in enumerate(slots) if slot == lane)
            model.add(encoding.partitions_of(subgraph, lane) >= count)
        self._cap_sizes()

    def _one_stage(self, op: int, stages: list[Lane]) -> dict[int, cp_model.IntVar]:
        """By stage that it can take, whether it does."""
        encoding, inside = self._encoding, {}
        for device in range(encoding.problem.device_count):
            lane = Lane(device, encoding.problem.groups.get(op, 0) * (device != CPU))
            is_on = encoding.on_device(op, device)
            open_stages = [k for k, stage in enumerate(stages) if stage == lane]
            if len(open_stages) == 1 and isinstance(is_on, cp_model.IntVar):
                inside[open_stages[0]] = is_on
            elif not is_value(is_on, 0):
                inside |= {stage: encoding.model.new_bool_var("") for stage in open_stages}
                encoding.add_one_if([inside[stage] for stage in open_stages], is_on)
        return inside

    def _reached(self, inside: dict[int, cp_model.IntVar], count: int) -> list[cp_model.IntVar]:
        """For each stage but the first, whether the op is in that one or a later one."""
        encoding = self._encoding
        reached = [encoding.model.new_bool_var("") for _ in range(count - 1)]
        for earlier, later in pairwise(reached):
            encoding.add_clause([earlier], [later])
        for stage in range(count):
            this, following = reached[max(stage - 1, 0) : stage], reached[stage : stage + 1]
            is_in = [inside[stage]] if stage in inside else []
            encoding.add_clause([*is_in, *following], this)
            if is_in and this:
                encoding.add_clause(this, is_in)
            if is_in and following:
                encoding.add_clause([], [*is_in, *following])
        return reached
