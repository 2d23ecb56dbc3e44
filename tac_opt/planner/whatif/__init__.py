"""`tac-opt explain`: what would help most, and how sure the answer is, by solving again."""

from collections.abc import Sequence

from tac_opt.base import Clock, TimeLimitError
from tac_opt.planner.document.blockers import removed
from tac_opt.planner.search import Found
from tac_opt.planner.whatif.regions import regions
from tac_opt.planner.whatif.sensitivity import sensitivities
from tac_opt.planner.whatif.variations import WhatIf
from tac_opt.schemas.explanation import Explanation


def gather(found: Found, ops: Sequence[int], clock: Clock) -> Explanation:
    """The most asked-for findings first, until time runs out. `ops` are those to try elsewhere."""
    is_sum = found.streams is None  # a period has no parts, and is no line in any price
    what_if = WhatIf(found, clock)
    findings = Explanation(regions=regions(found) if is_sum else [], complete=False)
    findings.removed.extend(removed(found))
    if not found.solution.proved_by:
        return findings  # differences from an unproved total would mean nothing
    try:
        # `extend` keeps what a generator yielded before it raised.
        for op in ops:
            findings.moves.extend(what_if.moves(op))
        findings.prices.extend(what_if.prices())
        findings.causes.extend(what_if.causes())
        findings.blockers.extend(what_if.blockers())
        if is_sum:
            findings.sensitivities.extend(sensitivities(found, clock))
        findings.complete = True
    except (TimeLimitError, KeyboardInterrupt):
        pass
    findings.causes.sort(key=lambda cause: -cause.saving)
    findings.blockers.sort(key=lambda blocker: -blocker.saving)
    return findings
