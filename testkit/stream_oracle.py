"""Periods and capped optima under the tac profile, by trying every placement, order and cut.

It shares no pricing, scoring or scheduling code with the product.
"""

import math
from collections import Counter
from functools import cache
from itertools import groupby, product

from testkit.oracle import Oracle, op_choices


def kind(device):
    return device.rstrip("0123456789")


class StreamOracle(Oracle):
    """`devices` are names as in a plan, with the host first. The rest is by kind of device, and
    `fits` says whether it may run some (op, cost) pairs in one call."""

    def __init__(self, graph, devices, launch_costs, caps, fits=None):
        super().__init__(graph, launch_costs, caps)
        self.devices, self.fits = devices, fits or {}
        self.counts = cache(self._counts)

    def placements(self):
        return product(
            *(
                [
                    (d, *rest)
                    for op_kind, *rest in op_choices(op)
                    for d in self.devices
                    if kind(d) == op_kind
                ]
                for op in self.graph.ops
            )
        )

    def _counts(self, priced):
        """The calls of each device, for every order that is within the caps."""
        found = set()
        for order in self.orders:
            counts = Counter()
            for device, run in groupby(order, lambda n: priced[n][0]):
                counts[device] += self._fewest_calls(device, [(n, priced[n][1]) for n in run])
            others = {device: counts[device] for device in self.devices[1:]}
            is_within = all(n <= self.caps.get(kind(d), math.inf) for d, n in others.items())
            if is_within and counts.total() < math.inf:
                found.add(tuple(others.items()))
        return found

    def _fewest_calls(self, device, run):
        if (fits := self.fits.get(kind(device))) is None or not run:
            return int(bool(run))
        ends = (end for end in range(1, len(run) + 1) if fits(run[:end]))
        return 1 + min((self._fewest_calls(device, run[end:]) for end in ends), default=math.inf)

    def _payments(self, placement):
        """Each price, and the devices that it keeps busy."""
        yield from ((cost, [device]) for device, _, cost in placement)
        host = (self.devices[0], False)
        for tensor, readers in self.readers.items():
            home, widened = (
                placement[self.producer[tensor]][:2] if tensor in self.producer else host
            )
            reads = {placement[n][:2] for n in readers} | {*[host] * (tensor in self.graph.outputs)}
            for device in {device for device, _ in reads} - {home}:
                if ends := [end for end in (home, device) if kind(end) != "CPU"]:
                    yield 5 * tensor.nbytes + 10, ends
            if tensor.dtype == "int8":
                others = reads - {(home, True)} if widened else reads
                converting = [device for device, wide in others if wide] + [home] * bool(
                    widened and others
                )
                yield from ((2 * tensor.elements, [device]) for device in converting)

    def outcomes(self):
        """The period and the total of everything that is feasible."""
        for placement in self.placements():
            priced = tuple((device, cost * bool(self.fits)) for device, _, cost in placement)
            payments = list(self._payments(placement))
            for counts in self.counts(priced):
                launches = [(self.launch_costs.get(kind(d), 0) * n, [d]) for d, n in counts]
                loads = Counter()
                for price, busy in payments + launches:
                    loads.update(dict.fromkeys(busy, price))
                total = sum(price for price, _ in payments + launches)
                yield round(max(loads.values()), 4), round(total, 4)
