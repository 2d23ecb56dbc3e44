"""The CP-SAT steps for a stream, and for devices that are identical."""

from itertools import pairwise

from tac_opt.encode import Encoding, Expression, encode_term, sum_of
from tac_opt.placement import LatencyCap, Period, PeriodCap, Together
from tac_opt.placement.periods import loads


@encode_term.register
def _pay_for_the_period(term: Period, encoding: Encoding) -> None:
    """12. The period is at least every device's load."""
    hinted = int(loads(term.ledger, encoding.hint).max())
    period = encoding.variable("period", hinted, term.longest)
    for device in range(encoding.problem.device_count):
        encoding.model.add(period >= encoding.account(term.ledger).load(device))
    encoding.pay(term.prices[0], period)


@encode_term.register
def _cap_the_period(term: PeriodCap, encoding: Encoding) -> None:
    """13. Every device's load is at most the period that was found."""
    for device in range(encoding.problem.device_count):
        encoding.model.add(encoding.account(term.ledger).load(device) <= term.most)


@encode_term.register
def _cap_the_latency(term: LatencyCap, encoding: Encoding) -> None:
    """13. The total is at most the limit."""
    encoding.model.add(encoding.account(term.ledger).total <= term.most)


@encode_term.register
def _keep_together(term: Together, encoding: Encoding) -> None:
    """14. An op is on a device if and only if the next one with its state is."""
    for device in range(encoding.problem.device_count):
        for op, other in pairwise(term.ops):
            encoding.model.add(encoding.on_device(op, device) == encoding.on_device(other, device))


def use_identical_devices_in_order(encoding: Encoding) -> None:
    """15. A device has an op only if the one before it has an earlier op."""
    problem = encoding.problem
    hinted_devices = problem.site_devices[encoding.hint.sites].tolist()
    for earlier, later in (
        pair for devices in problem.interchangeable for pair in pairwise(devices)
    ):
        has_any: Expression = 0
        hinted = False
        for op in range(problem.op_count):
            if not isinstance(is_later := encoding.on_device(op, later), int):
                encoding.model.add(is_later <= has_any)
                hinted |= hinted_devices[op] == earlier
                had_any, has_any = has_any, encoding.variable(f"op{op}_used{earlier}", hinted)
                encoding.model.add(has_any <= sum_of([had_any, encoding.on_device(op, earlier)]))
