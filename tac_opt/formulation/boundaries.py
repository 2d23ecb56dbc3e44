"""What happens to an activation between its producer and a reader, and what that costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tac_opt.forms.narrow import NARROW_FORMS
from tac_opt.forms.widen import is_eight_bit
from tac_opt.hardwares.hardware import Hardware
from tac_opt.model import DTYPE_BITS, Array, Tensor
from tac_opt.problem import CPU, Charge
from tac_opt.solver.scaling import round_price

STORED = ""
WIDENED = "float32"


class Site(NamedTuple):
    device: int
    form: str = STORED  # the dtype to which ops there convert their tensors


class Move(NamedTuple):
    source: int
    device: int
    form: str


class Convert(NamedTuple):
    device: int
    source_form: str
    form: str


def other_forms(tensor: Tensor) -> tuple[str, ...]:
    """The forms that a tensor can take besides its stored one."""
    return NARROW_FORMS if tensor.dtype == "float32" else (WIDENED,) if is_eight_bit(tensor) else ()


@cache
def route(
    forms: tuple[str, ...], producer: Site, reader: Site, floatless: frozenset[int]
) -> tuple[Move | Convert, ...]:
    """The steps that bring a tensor with those other forms from one site to another.

    For the `floatless` devices the CPU converts, and the integer tensor is what moves.
    """
    made = producer.form if producer.form in forms else STORED
    wanted = reader.form if reader.form in forms else STORED
    source, target = producer.device, reader.device
    if (source, made) == (target, wanted):
        return ()
    if made in NARROW_FORMS and wanted in NARROW_FORMS and floatless & {source, target}:
        if made == wanted:
            return (Move(source, target, made),)
        if source == target:
            return (Convert(source, made, wanted),)
    first = CPU if made in NARROW_FORMS and source in floatless else source
    last = CPU if wanted in NARROW_FORMS and target in floatless else target
    steps: list[tuple[Move | Convert, bool]] = [
        (Move(source, first, made), source != first),
        (Convert(first, made, STORED), made != STORED),
        (Move(first, last, STORED), first != last),
        (Convert(last, STORED, wanted), wanted != STORED),
        (Move(last, target, wanted), last != target),
    ]
    return tuple(step for step, is_needed in steps if is_needed)


def floatless_devices(devices: Sequence[Hardware]) -> frozenset[int]:
    return frozenset(number for number, device in enumerate(devices) if not device.holds_floats)


@dataclass(frozen=True)
class Tariffs:
    charges: tuple[Charge, ...]
    rows: Array  # by tensor
    prices: Array  # [row, charge, producer's site]


def price_boundaries(
    tensors: Sequence[Tensor], sites: Sequence[Site], devices: Sequence[Hardware]
) -> Tariffs:
    """Tensors of one size and kind share a row of prices."""
    distinct: dict[tuple[tuple[str, ...], str, int], int] = {}
    rows = [
        distinct.setdefault((other_forms(t), t.dtype, t.elements), len(distinct)) for t in tensors
    ]
    # A step is paid once for each tensor, wherever it starts and however many readers need it.
    columns: dict[tuple[object, ...], int] = {}
    charges: list[Charge] = []
    floatless = floatless_devices(devices)
    steps_by_forms: dict[tuple[str, ...], list[tuple[int, int, Move | Convert]]] = {}
    for forms in dict.fromkeys(key[0] for key in distinct):
        steps_by_forms[forms] = []
        for number, producer in enumerate(sites):
            for step, readers in _readers_by_step(forms, producer, sites, floatless).items():
                key = (type(step), step.device, step.form, readers)
                if key not in columns:
                    columns[key] = len(charges)
                    charges.append(Charge(isinstance(step, Convert), readers))
                steps_by_forms[forms].append((columns[key], number, step))

    prices = np.zeros((len(distinct), len(charges), len(sites)))
    for (forms, dtype, elements), row in distinct.items():
        for column, number, step in steps_by_forms[forms]:
            device = devices[step.device]
            if isinstance(step, Convert):
                price = device.conversion_cost(elements)
            else:
                nbytes = (elements * DTYPE_BITS[step.form or dtype] + 7) // 8
                price = device.transfer_cost(devices[step.source], nbytes)
            prices[row, column, number] = round_price(price)
    return Tariffs(tuple(charges), np.array(rows, np.int64), prices)


def _readers_by_step(
    forms: tuple[str, ...], producer: Site, sites: Sequence[Site], floatless: frozenset[int]
) -> dict[Move | Convert, int]:
    readers: dict[Move | Convert, int] = {}
    for number, reader in enumerate(sites):
        for step in route(forms, producer, reader, floatless):
            readers[step] = readers.get(step, 0) | 1 << number
    return readers
