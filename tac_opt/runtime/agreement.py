"""How closely outputs follow the expected ones, in the terms by which users judge a model."""

import math

import numpy as np

from tac_opt.base import Array
from tac_opt.schemas.precision import Agreement

MAX_ERROR = 1e6  # also stands for a NaN or an infinity where the original has none
_MASK = -1e9  # anything below stands for minus infinity


class AgreementTally:
    """Takes one output of one sample at a time, and keeps none."""

    def __init__(self) -> None:
        self._error, self._cosine = 0.0, 1.0
        self._rows = self._same_choices = 0

    def add(self, expected: Array, actual: Array) -> None:
        """Real values. Where the expected ones are no numbers, any will do."""
        if expected.shape != actual.shape:
            self._error, self._cosine = MAX_ERROR, 0.0
            return
        known = np.isfinite(expected) & (expected > _MASK)
        wanted, got = (values[known].astype(float) for values in (expected, actual))
        if expected.ndim and expected.shape[-1] > 1:
            is_same = (expected.argmax(-1) == actual.argmax(-1)) & ~np.isnan(actual).any(-1)
            self._rows += is_same.size
            self._same_choices += int(is_same.sum())
        if not np.isfinite(got).all():
            self._error, self._cosine = MAX_ERROR, 0.0
            return
        size, other, gap = (float(np.linalg.norm(v)) for v in (wanted, got, wanted - got))
        # An output of zeros has no size to compare with, so its error is absolute.
        error = gap / (size or math.sqrt(max(wanted.size, 1)))
        self._error = max(self._error, min(error, MAX_ERROR))
        if size:
            self._cosine = min(self._cosine, float(wanted @ got) / size / (other or 1))

    @property
    def result(self) -> Agreement:
        top1 = round(self._same_choices / self._rows, 4) if self._rows else None
        return Agreement(float(f"{self._error:.3g}"), round(self._cosine, 6), top1)
