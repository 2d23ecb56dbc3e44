"""Lets a time limit stop the selection of ops, however many rules and ops there are."""

from tac_opt.base import Clock, TimeLimitError

# In steps of a pattern over a byte, at their worst. So many are always allowed, so that a time
# limit of 0 still gives a plan for everyday filters.
FREE_STEPS = 250_000_000
STEPS_PER_ITEM = 10  # what Python spends on one entry of a list


class Effort:
    def __init__(self, clock: Clock | None = None) -> None:
        self._clock = clock
        self._steps = 0

    def spend(self, steps: int) -> None:
        """Call it before the work. Raises TimeLimitError once the time is up."""
        self._steps += steps
        if self._steps > FREE_STEPS and self._clock is not None and self._clock.expired:
            raise TimeLimitError(
                "stopped while matching the filters and pins, which every plan must obey; "
                "allow a longer --time-limit, or use fewer or simpler patterns"
            )

    def visit(self, items: int) -> None:
        self.spend(items * STEPS_PER_ITEM)
