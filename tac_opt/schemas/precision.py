"""What a plan says of float16, and of how close its outputs are to the input's."""

from typing import Literal

from msgspec import Struct

# What an accelerator's outputs may be off by.
FLOAT32_TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.05  # in float16, or with tensors or weights of 8 bits

GpuPrecision = Literal["float16", "float32"]
RiskKind = Literal[
    "overflow", "running sum", "vanishing", "mask", "unbounded", "digits", "rounding"
]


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


class TensorAtRisk(Struct, frozen=True):
    """One that float16 cannot hold as the input has it, or only just."""

    subgraph: int
    index: int  # of the op that makes it, or else of the first that reads it
    name: str
    risk: RiskKind
    value: float | None  # its peak, or if it vanishes, the size that matters; None if infinite
    remedy: str  # a rewrite; or "float32" if it is computed in that, on the GPU or the CPU
    exponent: int = 0  # it is stored times two to this


class Float16Report(Struct, kw_only=True):
    """What is known of the model in float16, and what the plan does about it."""

    gpu_precision: GpuPrecision
    evidence: Literal["samples", "bounds", "generated inputs"] | None
    samples: int  # real ones
    devices: list[str]  # that compute floats in float16 under this plan
    reason: str  # for the precision
    tensors: list[TensorAtRisk] = []
    as_stored: Agreement | None = None  # emulated on the CPU, if the input has a tensor at risk
    as_planned: Agreement | None = None  # likewise, if the plan uses float16
    total_in_float16: float | None = None  # an estimate, if samples might allow that
