"""Decides which solver works when, with a result that timing cannot change.

The presolve goes first, and CP-SAT takes what it leaves. Where the LP is weak, CP-SAT has only a
short first turn, and then runs beside the beam search, on a core each. They go in rounds, which are
measured in work and not in seconds, and hear of each other only between rounds. One stops the other
early only if that cannot change the round's outcome.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from tac_opt.placement import BUILT_IN_TERMS, Period, PeriodCap, Streaming, WeightMemory
from tac_opt.placement.periods import ledger_of
from tac_opt.placement.scoring import search_picks_order
from tac_opt.solver.presolve import run_presolve
from tac_opt.solver.state import SearchState

if TYPE_CHECKING:
    from tac_opt.solver.beam import BeamSearch

_WEAK_LP = {WeightMemory, Streaming, Period, PeriodCap}  # the terms on which the LP stalls
_SMALL = 60  # ops; one narrow beam often settles so few, before CP-SAT has even loaded
_LARGE = 200  # ops; beyond that, a short turn goes on building the model and its first LP
_MANY_DEVICES = 4  # in a stream over so many, CP-SAT has its whole first round alone
# Efforts are in the deterministic seconds of CP-SAT.
_DEFAULT_EFFORT = 20.0
_FIRST_TURN, _FIRST_TURN_OF_A_STREAM = 0.1, 0.04
# CP-SAT starts afresh in each round. For a period it is often the one that finds the optimum, and
# must then wait for the beam search, so those rounds start short.
_FIRST_ROUND, _FIRST_ROUND_OF_A_STREAM, _GROWTH = 8.0, 1.5, 4
_ROWS_A_SECOND = 1_500_000  # what the beam search makes in one of those seconds


def search(state: SearchState, presolve: bool, effort: float = math.inf) -> None:
    """Works on `state` until it is proved or cut off, or the time or CP-SAT's `effort` runs out.

    Without `presolve`, CP-SAT works alone.
    """
    state.on_bound(state.lower_bound)
    if presolve:
        run_presolve(state)
    if not state.is_open:
        return
    kinds = {type(term) for term in state.problem.terms}
    # Balanced loads and full partitions can take for ever to prove to the last digit.
    if math.isinf(state.clock.remaining) and search_picks_order(state.problem):
        effort = min(effort, _DEFAULT_EFFORT)
    if presolve and kinds <= BUILT_IN_TERMS and kinds & _WEAK_LP:
        _run_both(state, effort)
    else:
        _run_cp_sat(state, effort, presolve)


def _run_cp_sat(state: SearchState, effort: float, presolve: bool = True) -> None:
    from tac_opt.solver.cp_sat import run_cp_sat

    run_cp_sat(state, effort, partial(search, presolve=presolve))


def _first_turn(state: SearchState, effort: float) -> None:
    """A turn that settles nothing is forgotten, so it can only delay the rest, and not steer it."""
    from tac_opt.solver.cp_sat import try_cp_sat

    try_cp_sat(forked := state.fork(), effort)
    if not forked.is_open:
        state.join(forked)


def _run_both(state: SearchState, effort: float) -> None:
    problem, is_stream = state.problem, ledger_of(state.problem) is not None
    is_small = problem.op_count <= _SMALL
    beam_waits = is_stream and problem.device_count >= _MANY_DEVICES
    beam = _start_beam(state) if is_small else None
    if state.is_open and problem.op_count <= _LARGE and not beam_waits:
        _first_turn(state, min(effort, _FIRST_TURN_OF_A_STREAM if is_stream else _FIRST_TURN))
    if not state.is_open:
        return
    beam, rows = beam or _start_beam(state), 0.0
    seconds = _FIRST_ROUND_OF_A_STREAM if is_stream and not beam_waits else _FIRST_ROUND
    while state.is_open and effort > 0:
        seconds = effort if beam.is_spent else min(seconds, effort)
        rows += 0 if beam_waits else seconds * _ROWS_A_SECOND
        _round(state, beam, rows, seconds)
        effort = effort - seconds if effort > seconds else 0  # both may be infinite
        seconds, beam_waits = seconds * _GROWTH, False


def _start_beam(state: SearchState) -> BeamSearch:
    """Does the beam search's quick work, which gives CP-SAT a bound and a placement to beat."""
    from tac_opt.solver.beam import BeamSearch

    beam = BeamSearch(state.problem)
    beam.bound_the_period(state)
    if state.problem.op_count <= _SMALL or ledger_of(state.problem) is None:
        beam.run(state, 1, state.clock)
    return beam


def _round(state: SearchState, beam: BeamSearch, rows: float, seconds: float) -> None:
    """Of placements that tie, that of the beam search is kept."""
    from concurrent.futures import ThreadPoolExecutor, wait

    forked, beam_clock = state.fork(), state.clock.share(1)

    def run_forked() -> None:
        _run_cp_sat(forked, seconds)
        if forked.lower_bound >= state.upper_bound:  # the beam search can find no better one
            beam_clock.stop()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_forked)
        try:
            beam.run(state, rows, beam_clock)
            while state.is_open and not running.done():
                wait([running], timeout=0.1)
        except KeyboardInterrupt:
            state.clock.interrupt()
        finally:
            forked.clock.stop()
    running.result()
    if not state.proved:
        state.join(forked)
