"""Gathers the findings, the most asked-for first, until they or the time run out."""

from collections.abc import Sequence

from tac_opt.base.clock import Clock
from tac_opt.base.errors import TimeLimitError
from tac_opt.planner.search import Found
from tac_opt.schemas.explanation import Explanation
from tac_opt.whatif.regions import regions
from tac_opt.whatif.sensitivity import sensitivities
from tac_opt.whatif.variations import WhatIf


def gather(found: Found, ops: Sequence[int], clock: Clock) -> Explanation:
    """`ops` are those of the request whose moves are to be priced."""
    what_if, findings = WhatIf(found, clock), Explanation(regions=regions(found), complete=False)
    if not found.solution.proved_by:
        return findings  # differences from an unproved total would mean nothing
    try:
        # `extend` keeps what a generator yielded before it raised.
        for op in ops:
            findings.moves.extend(what_if.moves(op))
        findings.prices.extend(what_if.prices())
        findings.blockers.extend(what_if.blockers())
        findings.sensitivities.extend(sensitivities(found.instance, found.best, clock))
        findings.complete = True
    except (TimeLimitError, KeyboardInterrupt):
        pass
    findings.blockers.sort(key=lambda blocker: -blocker.saving)
    return findings
