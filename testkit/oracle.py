"""The cheapest placement under the tac profile, by trying every placement and every order.

It shares no pricing, scoring or scheduling code with the product.
"""

import math
from collections import Counter
from functools import cache
from itertools import groupby, product


def op_choices(op):
    """(device, widened, cost) for the ops of `random_graph`."""
    size = op.outputs[0].elements
    if op.type in ("QUANTIZE", "DEQUANTIZE"):
        return [(device, False, 2 * size) for device in ("CPU", "GPU", "NNAPI")]
    quantized = op.inputs[0].dtype == "int8"
    priced = op.type in ("ADD", "MUL")
    cpu = size * (0.3 if quantized else 1) if priced else 1e6
    choices = [("CPU", False, cpu), ("NNAPI", False, cpu / 5)]
    if op.type != "SUB":
        choices.append(("GPU", quantized, 0.2 * size if priced else 0))
    return choices


class Oracle:
    def __init__(self, graph, launch_costs, caps, io_device="CPU", per_byte=None):
        self.graph, self.launch_costs, self.caps = graph, launch_costs, caps
        self.io_device = io_device
        self.per_byte = per_byte or (lambda source, target: 5)
        self.producer = {op.outputs[0]: n for n, op in enumerate(graph.ops)}
        self.readers = {
            tensor: [n for n, op in enumerate(graph.ops) if tensor in op.inputs]
            for tensor in [*graph.inputs, *self.producer]
        }
        self.orders = list(self._orders([]))
        self.launches = cache(self._launches)

    def _orders(self, done):
        if len(done) == len(self.graph.ops):
            yield done
        for n, op in enumerate(self.graph.ops):
            needs = [self.producer[t] for t in op.inputs if t in self.producer]
            if n not in done and all(need in done for need in needs):
                yield from self._orders([*done, n])

    def _launches(self, devices):
        """The least launch cost within the caps, and then the fewest partitions."""
        best = (math.inf, math.inf)
        for order in self.orders:
            counts = Counter(d for d, _ in groupby(devices[n] for n in order) if d != "CPU")
            if all(counts[device] <= cap for device, cap in self.caps.items()):
                cost = sum(self.launch_costs[device] * n for device, n in counts.items())
                best = min(best, (cost, counts.total()))
        return best

    def without_launches(self, placement):
        total = sum(cost for _, _, cost in placement)
        outside = [] if self.io_device == "free" else [(self.io_device, False)]
        for tensor, readers in self.readers.items():
            made = [placement[self.producer[tensor]][:2]] if tensor in self.producer else outside
            reads = {placement[n][:2] for n in readers}
            reads |= set(outside if tensor in self.graph.outputs else [])
            for home, widened in made:
                for device in {device for device, _ in reads} - {home}:
                    total += self.per_byte(home, device) * tensor.nbytes + 10
                if tensor.dtype == "int8":
                    others = reads - {(home, True)} if widened else reads
                    conversions = sum(wide for _, wide in others) + bool(widened and others)
                    total += 2 * tensor.elements * conversions
        return total

    def total(self, placement):
        return self.without_launches(placement) + self.launches(tuple(p[0] for p in placement))[0]

    def optimum(self, choices):
        best = math.inf
        for partial, placement in sorted((self.without_launches(p), p) for p in product(*choices)):
            if partial >= best:
                break
            best = min(best, self.total(placement))
        return best
