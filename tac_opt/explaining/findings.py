"""Gathers the findings, the most asked-for first, until they or the time run out."""

from collections.abc import Sequence

from tac_opt.errors import TimeLimitError
from tac_opt.explaining.regions import regions
from tac_opt.explaining.sensitivity import sensitivities
from tac_opt.explaining.what_if import WhatIf
from tac_opt.explanation import Explanation, Place


def gather(what_if: WhatIf, ops: Sequence[Place]) -> Explanation:
    outcome = what_if.outcome
    found = Explanation(regions=regions(outcome), complete=False)
    if outcome.plan.status != "optimal":
        return found  # differences from an unproved total would mean nothing
    try:
        # `extend` keeps what a generator yielded before it raised.
        for place in ops:
            found.moves.extend(what_if.moves(place))
        found.prices.extend(what_if.prices())
        found.blockers.extend(what_if.blockers())
        found.sensitivities.extend(sensitivities(outcome.case, outcome.placed, what_if.clock))
        found.complete = True
    except (TimeLimitError, KeyboardInterrupt):
        pass
    found.blockers.sort(key=lambda blocker: -blocker.saving)
    return found
