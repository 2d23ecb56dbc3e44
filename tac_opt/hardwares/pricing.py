"""Prices an op from a device's tables."""

import math

from tac_opt.hardwares.spec import DeviceSpec, PriceRow, Rates
from tac_opt.hardwares.work import work_of
from tac_opt.model import INT8, TYPE_NAMES, UINT8, Op


class Pricing:
    def __init__(self, spec: DeviceSpec) -> None:
        self._rows = {name: row for row in spec.prices for name in row.ops or [""]}
        self._spec = spec
        self._speedups = {str(name): factor for name, factor in spec.type_speedup.items()}

    def cost(self, op: Op) -> float | None:
        """None if the device has no price of its own for the op."""
        rows = self._rows
        row = rows.get(op.profile_name) or rows.get(op.type) or rows.get("")
        if row is None:
            return None if self._spec.rates is None else self._from_rates(op, self._spec.rates)
        cost = row.fixed + row.each * _count(row, op)
        return cost * row.quantized_factor if op.inference_type in (INT8, UINT8) else cost

    def _from_rates(self, op: Op, rates: Rates) -> float:
        work = work_of(op, rates.channel_multiple)
        rate: float = getattr(rates, work.family)
        rate *= self._speedups.get(TYPE_NAMES[op.inference_type], 1)
        time = rates.op_overhead + work.operations / rate
        if rates.weights is None:
            time += work.traffic / rates.memory
        else:
            time += (work.traffic - work.weights) / rates.memory + work.weights / rates.weights
        if rates.serial is not None:
            time += work.depth / rates.serial
        return time / self._spec.speedup


def _count(row: PriceRow, op: Op) -> int:
    if row.count == "input_elements":
        return sum(tensor.elements for tensor in op.operands)
    if not op.outputs:
        return 0
    output, weights = op.outputs[0], op.input(1)
    if row.count == "output_elements" or weights is None:
        return output.elements
    bias = output.elements if op.input(2) is not None else 0
    return 2 * weights.elements * math.prod(output.shape[:-1]) + bias
