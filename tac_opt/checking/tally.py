"""The findings of `tac-opt verify`, and the tally that makes them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tac_opt.base import Array
from tac_opt.checking.deviation import Difference, difference
from tac_opt.model import OPEN, Signature, Tensor
from tac_opt.schemas.precision import Agreement


@dataclass(frozen=True)
class Check:
    """The largest error of one thing that was compared."""

    name: str  # of an output, a function or a file
    tensor: str  # where its error is largest, or where nothing could be compared
    error: float
    unit: str
    tolerance: float | None  # None if the error is only reported
    compared: int = 0  # values, in all calls
    skipped: int = 0  # values that were not numbers on either side
    uncompared: str | None = None  # what `tensor` held, if in no call it held a value to compare
    agreement: Agreement | None = None  # of an output of real numbers, on an accelerator
    ok: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ok", not (self.differs or self.uncompared))

    @property
    def differs(self) -> bool:
        return self.tolerance is not None and not self.error <= self.tolerance


@dataclass(frozen=True)
class DeviceVerification:
    """The plan on a target's own devices, against the same files on this machine's CPU."""

    target: str
    system: str
    accelerators: list[str]  # that ran
    gpu_precision: str
    float16_emulated: bool
    checked: bool  # false if the target returns no outputs
    outputs: list[Check]
    problem: str | None
    npu_emulation: str | None = None  # what stood in for the NPU, if the target has none


@dataclass(frozen=True)
class Verification:
    """All that `verify` compared."""

    outputs: list[Check]  # the chained functions against the original
    functions: list[Check]  # each on the original's intermediate tensors, in execution order
    whole: list[Check]  # model.tflite against the chained functions
    notes: list[str] = field(default_factory=list)  # what could not be compared
    on_devices: DeviceVerification | None = None  # None if only the CPU was checked
    # The outputs against the original's as it runs, where weights or ops have other types.
    end_to_end: list[Check] = field(default_factory=list)

    @property
    def fault(self) -> Check | None:
        """The first function that differs, or else any other check that failed."""
        checks = self.functions + self.outputs + self.whole + self.end_to_end
        failed = [check for check in checks if not check.ok]
        if not failed and self.on_devices:
            failed = [check for check in self.on_devices.outputs if not check.ok]
        return min(failed, key=lambda check: not check.differs, default=None)

    @property
    def ok(self) -> bool:
        return self.fault is None


def is_always_empty(tensor: Tensor) -> bool:
    """If so, its shape is all that there is to compare."""
    return not (tensor.elements or tensor.dynamic or OPEN in tensor.sizes)


def named_outputs(entries: Sequence[Signature]) -> Iterator[tuple[str, str, Tensor, list[int]]]:
    """From each call's entry: each output's label, name and tensor, and the calls that make it."""
    by_key = {entry.key: entry for entry in entries}
    for key, entry in by_key.items():
        calls = [number for number, called in enumerate(entries) if called.key == key]
        for name, tensor in entry.outputs.items():
            yield f"{key}: " * (len(by_key) > 1) + name, name, tensor, calls


@dataclass
class _Count:
    name: str
    compared: int = 0
    skipped: int = 0


class Tally:
    """The largest difference seen under each name, and how many values of each tensor it saw."""

    def __init__(self, infinity_counts: bool) -> None:
        self._infinity_counts = infinity_counts
        self._worst: dict[str, tuple[Difference, str]] = {}
        self._counts: dict[str, dict[Tensor, _Count]] = {}

    def add(self, name: str, found: Difference, tensor: Tensor, tensor_name: str) -> None:
        if name not in self._worst or found.severity > self._worst[name][0].severity:
            self._worst[name] = (found, tensor_name)
        count = self._counts.setdefault(name, {}).setdefault(tensor, _Count(tensor_name))
        skipped = found.nans + (0 if self._infinity_counts else found.infinities)
        count.compared += found.size - skipped
        count.skipped += skipped

    def add_in_order(self, name: str, findings: list[tuple[Difference, Tensor]]) -> None:
        """For a row of ops. The first fault is the cause, and the rest may follow from it."""
        is_effect = False
        for found, origin in findings:
            self.add(name, replace(found, error=0) if is_effect else found, origin, origin.name)
            is_effect |= not found.ok

    def checks(self, judged: bool = True) -> list[Check]:
        return [self._check(name, judged) for name in self._worst]

    def _check(self, name: str, judged: bool) -> Check:
        (found, where), counts = self._worst[name], self._counts[name]
        blanks = [c for tensor, c in counts.items() if not (c.compared or is_always_empty(tensor))]
        uncompared = None
        if blanks and (found.ok or not judged):
            where = blanks[0].name
            uncompared = "only NaN or infinity" if blanks[0].skipped else "no value"
        tolerance = found.tolerance if judged else None
        compared = sum(count.compared for count in counts.values())
        skipped = sum(count.skipped for count in counts.values())
        return Check(name, where, found.error, found.unit, tolerance, compared, skipped, uncompared)


def tally_outputs(
    entries: Sequence[Signature],
    expected: Sequence[Mapping[str, Array]],
    actual: Sequence[Mapping[str, Array]],
    changed: bool = False,
    file: str | None = None,
) -> Tally:
    """Compares the outputs of each call: under their own names, or all under that of a `file`."""
    tally, has_several = Tally(infinity_counts=False), len({entry.key for entry in entries}) > 1
    for entry, wanted, got in zip(entries, expected, actual, strict=True):
        for name, tensor in entry.outputs.items():
            found = difference(tensor, wanted[name], tensor, got[name], changed)
            tally.add(file or f"{entry.key}: " * has_several + name, found, tensor, name)
    return tally
