"""How far an accelerator's values are from the CPU's, and how far they may be."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tac_opt.base import Array
from tac_opt.model import Tensor
from tac_opt.runtime.difference import real_values

FLOAT32_TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.05  # in float16, or with tensors or weights of 8 bits
FLOAT16_MAX = float(np.finfo(np.float16).max)
_PEAK_WEIGHT = 0.25  # a single value may be four times as far off as all are on average
_MASK = -1e9  # anything below stands for minus infinity, as in attention masks
_FLOAT16_FLOOR = 2.0**-14  # a GPU may flush what is smaller to zero


class Deviation(NamedTuple):
    error: float  # infinite if a number became NaN or infinity
    compared: int
    skipped: int = 0  # values that are no numbers on the CPU either


def in_words(error: float) -> str:
    return "gives NaN or infinity" if error == math.inf else f"is off by {error:.2g}"


def exceeds_float16(values: Array) -> bool:
    if values.dtype != np.float32:
        return False
    return bool(((np.abs(values) > FLOAT16_MAX) & (values > _MASK) & np.isfinite(values)).any())


def deviation(
    tensor: Tensor, expected: Sequence[Array], actual: Sequence[Array], float16: bool
) -> Deviation:
    """Over several calls. For real numbers it is their relative RMS error, or a quarter of the
    largest error over the peak if that is more. For others it is the share that differ."""
    if [own.size for own in expected] != [own.size for own in actual]:
        return Deviation(1.0, sum(own.size for own in expected) or 1)
    wanted, got = (
        np.concatenate([real_values(tensor, own).ravel() for own in side])
        for side in (expected, actual)
    )
    if wanted.dtype.kind not in "fc":
        return Deviation(float(np.mean(wanted != got)) if wanted.size else 0.0, wanted.size)
    known = np.isfinite(wanted)
    skipped = int(known.size - known.sum())
    known &= ~((wanted.real <= _MASK) & (got.real <= -FLOAT16_MAX))
    wide = np.result_type(wanted, float)
    wanted, got = wanted[known].astype(wide), got[known]
    if not np.isfinite(got).all():
        return Deviation(math.inf, known.size - skipped, skipped)
    # One step is what rounding alone can do.
    step = float(tensor.quantization.scales.max()) if tensor.quantization else 0.0
    gaps = np.maximum(np.abs(wanted - got) - max(1.001 * step, _FLOAT16_FLOOR * float16), 0)
    if not gaps.any():
        return Deviation(0.0, known.size - skipped, skipped)
    sizes = np.abs(wanted) if wanted.any() else np.ones(wanted.shape)
    error = max(
        np.linalg.norm(gaps) / np.linalg.norm(sizes), _PEAK_WEIGHT * gaps.max() / sizes.max()
    )
    return Deviation(float(error), known.size - skipped, skipped)
