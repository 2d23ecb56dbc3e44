"""How far values are from those expected, and how far they may be.

`difference` is the largest error between two runs on the CPU, which should agree closely.
`deviation` is the typical error of other arithmetic, such as an accelerator's.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.model import Tensor
from tac_opt.runtime.agreement import AgreementTally
from tac_opt.runtime.execution import real_values
from tac_opt.schemas.precision import Agreement
from tac_opt.transforms.precision.widen import real_range

FLOAT_TOLERANCE = 1e-5  # of the larger of 1 and the reference's peak
REWRITTEN_FLOAT_TOLERANCE = 1e-4  # another form of an op rounds in another order
STEP_TOLERANCE = 2.0  # one for rounding, and one for integer kernels' own approximations
NARROWED_TOLERANCE = 2.0  # RMS, in 255ths of the range, as rounded weights add noise of their own
_CHUNK = 1 << 18  # values at a time, as comparing takes some 70 bytes for each
FLOAT16_MAX = float(np.finfo(np.float16).max)
_PEAK_WEIGHT = 0.25  # a single value may be four times as far off as all are on average
_MASK = -1e9  # anything below stands for minus infinity, as in attention masks
_FLOAT16_FLOOR = 2.0**-14  # a GPU may flush what is smaller to zero
Calls = Sequence[Array]  # one output's values in each


@dataclass(frozen=True)
class Difference:
    """The largest error in one tensor, and what it may be."""

    error: float
    unit: str  # "steps" of quantization, "relative" for floats, or "absolute"
    tolerance: float
    size: int = 0  # how many values there were
    nans: int = 0  # of those, NaN on both sides, or only in the original of a changed op
    infinities: int = 0  # and the same infinity on both sides

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.ok, self.error / (self.tolerance or 1)


def is_narrowed(tensor: Tensor, origin: Tensor) -> bool:
    """Whether it is an integer copy of a float tensor."""
    return tensor.quantization is not None and origin.dtype == "float32"


def difference(
    reference: Tensor, expected: Array, tensor: Tensor, actual: Array, changed: bool
) -> Difference:
    """Compares a value in two dtypes. `changed` says that types or forms differ before it."""
    size = expected.size
    if expected.shape != actual.shape:
        return Difference(np.inf, "absolute", 0, max(size, 1))
    if expected.dtype.kind in "SUO" or not size:
        return Difference(float(not np.array_equal(expected, actual)), "absolute", 0, size)
    # Later ops read stored integers at the original's scale, whatever this file says of it.
    as_read = reference if tensor.dtype == reference.dtype else tensor
    pairs = _in_chunks(reference, expected, as_read, actual)
    if is_narrowed(tensor, reference):
        return _narrowed_difference(tensor, pairs, size)
    error, peak, nans, infinities, is_equal = 0.0, 1.0, 0, 0, True
    for wanted, got in pairs:
        # Another form may give numbers where the original gives none, as a finite mask does.
        both_nan = (wanted != wanted) & (changed | (got != got))
        same = (wanted == got) | both_nan
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.where(same, 0, np.abs(wanted.astype(np.result_type(wanted, float)) - got))
        error = max(error, float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max()))
        is_equal &= bool(same.all())
        if wanted.dtype.kind in "fc":
            peak = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=peak))
            nans += int(both_nan.sum())
            infinities += int((np.isinf(wanted) & (wanted == got)).sum())
    if reference.quantization is not None and expected.dtype.kind in "iu":
        steps = round(error / float(reference.quantization.scales.max()), 3)
        return Difference(steps, "steps", STEP_TOLERANCE * changed, size, nans, infinities)
    if expected.dtype.kind in "fc":
        tolerance = REWRITTEN_FLOAT_TOLERANCE if changed else FLOAT_TOLERANCE
        return Difference(error / peak, "relative", tolerance, size, nans, infinities)
    return Difference(error if error or is_equal else 1.0, "absolute", 0, size)


def _in_chunks(
    reference: Tensor, expected: Array, tensor: Tensor, actual: Array
) -> Iterator[tuple[Array, Array]]:
    """The real values of both."""
    if any(t.quantization and len(t.quantization.scales) > 1 for t in (reference, tensor)):
        yield real_values(reference, expected).ravel(), real_values(tensor, actual).ravel()
        return
    expected, actual = expected.ravel(), actual.ravel()
    for start in range(0, expected.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        yield real_values(reference, expected[chunk]), real_values(tensor, actual[chunk])


def _narrowed_difference(
    tensor: Tensor, pairs: Iterator[tuple[Array, Array]], size: int
) -> Difference:
    """Integers have no NaN, so nothing is right or wrong where the original has one."""
    low, high = real_range(tensor)
    squares, nans = 0.0, 0
    for wanted, got in pairs:
        known = ~np.isnan(wanted)
        gaps = (np.clip(wanted[known], low, high) - got[known]) / ((high - low) / 255)
        squares, nans = squares + float(np.sum(gaps**2)), nans + int((~known).sum())
    rms = round(math.sqrt(squares / max(size - nans, 1)), 3)
    return Difference(rms, "steps RMS", NARROWED_TOLERANCE, size, nans)


class Deviation(NamedTuple):
    """The typical error in one output, over all calls."""

    error: float  # infinite if a number became NaN or infinity
    compared: int
    skipped: int = 0  # values that are no numbers on the CPU either


def in_words(error: float) -> str:
    """Completes "the file ..."."""
    return "gives NaN or infinity" if error == math.inf else f"is off by {error:.2g}"


def exceeds_float16(values: Array) -> bool:
    """Whether any finite value that is no mask would overflow."""
    if values.dtype != np.float32:
        return False
    return bool(((np.abs(values) > FLOAT16_MAX) & (values > _MASK) & np.isfinite(values)).any())


def deviation(
    tensor: Tensor, expected: Calls, actual: Calls, float16: bool, peak_weight: float = _PEAK_WEIGHT
) -> Deviation:
    """In the worst of several calls. For real numbers it is their relative RMS error, or that
    share of the largest error over the peak if it is more. For others it is the share that differ.
    """
    lengths = [values.size for values in expected]
    if lengths != [values.size for values in actual]:
        return Deviation(1.0, sum(lengths) or 1)
    sides = ([real_values(tensor, v).ravel() for v in side] for side in (expected, actual))
    pairs, count = list(zip(*sides, strict=True)), sum(lengths)
    if not count or pairs[0][0].dtype.kind not in "fc":
        shares = (float(np.mean(wanted != got)) for wanted, got in pairs if wanted.size)
        return Deviation(max(shares, default=0.0), count)
    skipped = sum(int((~np.isfinite(wanted)).sum()) for wanted, _ in pairs)
    # One step is what rounding alone can do.
    step = float(tensor.quantization.scales.max()) if tensor.quantization else 0.0
    slack = max(1.001 * step, _FLOAT16_FLOOR * float16)
    gaps, sizes = np.array([_gaps_and_sizes(a, b, slack) for a, b in pairs]).swapaxes(0, 1)
    # A call whose result happens to be near zero is measured by the usual size.
    sizes = np.maximum(sizes, np.median(sizes, axis=0))
    errors = gaps / np.where(sizes > 0, sizes, 1)
    error = max(errors[:, 0].max(), peak_weight and peak_weight * errors[:, 1].max())
    return Deviation(float(error), count - skipped, skipped)


def agreement(tensor: Tensor, expected: Calls, actual: Calls) -> Agreement | None:
    """None unless the output holds real numbers."""
    if not (tensor.dtype.startswith("float") or tensor.quantization):
        return None
    tally = AgreementTally()
    for wanted, got in zip(expected, actual, strict=True):
        shaped = got.reshape(wanted.shape) if got.size == wanted.size else got
        tally.add(real_values(tensor, wanted), real_values(tensor, shaped))
    return tally.result


def with_infinities(found: Deviation, expected: Calls, actual: Calls) -> Deviation:
    """Also compares where an infinity is expected. A number in its place is off by 1.

    A NaN stays uncompared: the CPU's own kernels differ in whether they pass one on.
    """
    if not found.skipped:
        return found
    error, count = found.error, 0
    for wanted, got in zip(expected, actual, strict=True):
        if wanted.dtype.kind == "f" and wanted.size == got.size:
            count += int((is_infinite := np.isinf(wanted.ravel())).sum())
            if (lost := got.ravel()[is_infinite & (wanted.ravel() != got.ravel())]).size:
                error = max(error, 1.0 if np.isfinite(lost).all() else math.inf)
    return Deviation(error, found.compared + count, found.skipped - count)


def _gaps_and_sizes(wanted: Array, got: Array, slack: float) -> list[tuple[float, float]]:
    """The RMS and the peak of the errors beyond the `slack`, and those of the wanted values."""
    known = np.isfinite(wanted) & ~((wanted.real <= _MASK) & (got.real <= -FLOAT16_MAX))
    wanted, got = wanted[known].astype(np.result_type(wanted, float)), got[known]
    gaps = np.where(np.isfinite(got), np.maximum(np.abs(wanted - got) - slack, 0), np.inf)
    return [
        (math.sqrt(np.sum(values**2) / max(values.size, 1)), values.max(initial=0))
        for values in (gaps, np.abs(wanted))
    ]
