"""What a plan says of float16, and of how close its outputs are to the input's."""

from typing import Literal

from msgspec import Struct

GpuPrecision = Literal["float16", "float32"]


class Agreement(Struct, frozen=True):
    """Between two sets of outputs of real numbers, over some samples."""

    error: float  # the relative RMS error of the worst sample's worst output
    cosine: float  # the least of any sample and output
    top1: float | None  # the share of rows whose largest value is at the same place, if it has rows

    def describe(self) -> str:
        top1 = "" if self.top1 is None else f", top-1 agreement {self.top1:.1%}"
        if self.error >= 1e6:
            return f"NaN or infinity in the worst sample{top1}"
        return f"worst sample off by {100 * self.error:.2g}%, cosine {self.cosine:.5f}{top1}"
