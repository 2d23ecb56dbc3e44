"""How closely outputs follow the expected ones, in the terms by which users judge a model."""

import math
from collections.abc import Hashable

import numpy as np

from tac_opt.base import Array
from tac_opt.schemas.precision import Agreement

MAX_ERROR = 1e6  # also stands for a NaN or an infinity where the original has none
_MASK = -1e9  # anything below stands for minus infinity


class AgreementTally:
    """Takes one output of one sample at a time, and keeps only its size and that of its error."""

    def __init__(self) -> None:
        self._gaps_and_sizes: dict[Hashable, list[tuple[float, float]]] = {}
        self._cosine = 1.0
        self._rows = self._same_choices = 0

    def add(self, expected: Array, actual: Array, output: Hashable = None) -> None:
        """Real values. Where the expected ones are no numbers, any will do."""
        gap, size, cosine = math.inf, 1.0, 0.0
        if expected.shape == actual.shape:
            self._count_choices(expected, actual)
            known = np.isfinite(expected) & (expected > _MASK)
            wanted, got = (values[known].astype(float) for values in (expected, actual))
            if np.isfinite(got).all():
                size, other, gap = (float(np.linalg.norm(v)) for v in (wanted, got, wanted - got))
                cosine = float(wanted @ got) / size / (other or 1) if size else 1.0
                size, gap = (norm / math.sqrt(wanted.size or 1) for norm in (size, gap))
        self._gaps_and_sizes.setdefault(output, []).append((gap, size))
        self._cosine = min(self._cosine, cosine)

    def _count_choices(self, expected: Array, actual: Array) -> None:
        if expected.ndim and expected.shape[-1] > 1:
            is_same = (expected.argmax(-1) == actual.argmax(-1)) & ~np.isnan(actual).any(-1)
            is_known = ~np.isnan(expected).any(-1)
            self._rows += int(is_known.sum())
            self._same_choices += int((is_same & is_known).sum())

    @property
    def result(self) -> Agreement:
        error = 0.0
        for gaps, sizes in (np.array(pairs).T for pairs in self._gaps_and_sizes.values()):
            # A sample whose result happens to be near zero is measured by the usual size.
            sizes = np.maximum(sizes, np.median(sizes))
            error = max(error, float((gaps / np.where(sizes > 0, sizes, 1)).max()))
        top1 = round(self._same_choices / self._rows, 4) if self._rows else None
        return Agreement(float(f"{min(error, MAX_ERROR):.3g}"), round(self._cosine, 6), top1)
