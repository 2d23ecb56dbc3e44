"""Runs sweeps and CP-SAT side by side, on a core each, with a result that timing cannot change.

They go in rounds, which are measured in work and not in seconds, and hear of each other only
between rounds. One stops the other early only if that cannot change the round's outcome.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from tac_opt.placement.periods import ledger_of
from tac_opt.solver.beam import Sweeps
from tac_opt.solver.state import SearchState

_SMALL = 60  # ops; one narrow sweep often settles so few, before CP-SAT has even loaded
_EFFORT_A_SECOND = 1_500_000  # of sweeps, in one of CP-SAT's deterministic seconds
# CP-SAT starts afresh in each round. For a period it is often the one that finds the optimum, and
# must then wait for the sweeps, so those rounds start short. With many devices it starts alone.
_FIRST_SECONDS, _FIRST_SECONDS_FOR_A_PERIOD, _GROWTH = 8.0, 1.5, 4
_MANY_DEVICES = 4


def race(state: SearchState, run_cp_sat: Callable[[SearchState, float], None], most: float) -> None:
    """`run_cp_sat` takes deterministic seconds, of which it gets `most` in all."""
    problem, sweeps, effort = state.problem, Sweeps(state.problem), 0.0
    is_stream = ledger_of(problem) is not None
    sweeps.bound_the_period(state)
    if problem.op_count <= _SMALL or not is_stream:
        sweeps.run(state, 1, state.clock)
    waits = is_stream and problem.device_count >= _MANY_DEVICES
    seconds = _FIRST_SECONDS_FOR_A_PERIOD if is_stream and not waits else _FIRST_SECONDS
    while state.is_open and most > 0:
        seconds = most if sweeps.are_spent else min(seconds, most)
        effort += 0 if waits else seconds * _EFFORT_A_SECOND
        _round(state, sweeps, effort, run_cp_sat, seconds)
        most, seconds, waits = most - seconds if most > seconds else 0, seconds * _GROWTH, False


def _round(
    state: SearchState,
    sweeps: Sweeps,
    effort: float,
    run_cp_sat: Callable[[SearchState, float], None],
    seconds: float,
) -> None:
    """Of placements that tie, that of the sweeps is kept."""
    theirs, own_clock = state.fork(), state.clock.share(1)

    def search() -> None:
        run_cp_sat(theirs, seconds)
        if theirs.lower_bound >= state.upper_bound:  # no sweep can find a better one
            own_clock.stop()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(search)
        try:
            sweeps.run(state, effort, own_clock)
            while state.is_open and not running.done():
                wait([running], timeout=0.1)
        except KeyboardInterrupt:
            state.clock.interrupt()
        finally:
            theirs.clock.stop()
    running.result()
    if not state.proved:
        state.join(theirs)
