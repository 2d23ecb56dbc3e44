"""How far one array is from another, and how far it may be."""

from dataclasses import dataclass

import numpy as np

from tac_opt.base import Array
from tac_opt.model import Tensor
from tac_opt.transforms.precision.widen import dequantized, real_range

FLOAT_TOLERANCE = 1e-5  # of the larger of 1 and the reference's peak
REWRITTEN_FLOAT_TOLERANCE = 1e-4  # another form of an op rounds in another order
STEP_TOLERANCE = 2.0  # one for rounding, and one for integer kernels' own approximations
NARROWED_TOLERANCE = 2.0  # RMS, in 255ths of the range, as rounded weights add noise of their own


@dataclass(frozen=True)
class Difference:
    error: float
    unit: str  # "steps" of quantization, "relative" for floats, or "absolute"
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.ok, self.error / (self.tolerance or 1)


def real_values(tensor: Tensor, stored: Array) -> Array:
    """Dequantized, if the tensor has a scale."""
    is_scaled = tensor.quantization and stored.dtype.kind in "iu"
    return dequantized(tensor, stored) if is_scaled else stored


def is_narrowed(tensor: Tensor, origin: Tensor) -> bool:
    """Whether it is an integer copy of a float tensor."""
    return tensor.quantization is not None and origin.dtype == "float32"


def difference(
    reference: Tensor, expected: Array, tensor: Tensor, actual: Array, changed: bool
) -> Difference:
    """Compares a value in two dtypes. `changed` says that types or forms differ before it."""
    if expected.shape != actual.shape:
        return Difference(np.inf, "absolute", 0)
    if expected.dtype.kind in "SUO" or not expected.size:
        return Difference(float(not np.array_equal(expected, actual)), "absolute", 0)
    # Later ops read stored integers at the original's scale, whatever this file says of it.
    as_read = reference if tensor.dtype == reference.dtype else tensor
    wanted, got = real_values(reference, expected), real_values(as_read, actual)
    if is_narrowed(tensor, reference):
        low, high = real_range(tensor)
        gaps = (np.clip(np.nan_to_num(wanted), low, high) - got) / ((high - low) / 255)
        rms = round(float(np.sqrt(np.mean(gaps**2))), 3)
        return Difference(rms, "steps RMS", NARROWED_TOLERANCE)
    same = (wanted == got) | ((wanted != wanted) & (got != got))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(same, 0, np.abs(wanted.astype(complex) - got))
    error = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())
    if reference.quantization is not None and expected.dtype.kind in "iu":
        steps = round(error / float(reference.quantization.scales.max()), 3)
        return Difference(steps, "steps", STEP_TOLERANCE * changed)
    if expected.dtype.kind in "fc":
        peak = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
        tolerance = REWRITTEN_FLOAT_TOLERANCE if changed else FLOAT_TOLERANCE
        return Difference(error / peak, "relative", tolerance)
    return Difference(error if error or same.all() else 1.0, "absolute", 0)
