"""Probes launch, transfer and conversion costs, by models that differ in one of them at a time.

In a whole file, the ops would hide them.
"""

from dataclasses import dataclass

import numpy as np

from tac_opt.measure.stopwatch import Stopwatch, Workload, workload_of
from tac_opt.model import Model, Op, Quantization, Tensor
from tac_opt.transforms.precision.widen import conversion

_CORNER, _SMALL = (1, 1, 1, 8), (1, 1, 1, 16)
_LARGE, _HUGE = (1, 128, 128, 16), (1, 256, 256, 16)
_MORE_INPUTS = 8
_MORE_KERNELS = 8
_CPU_SECONDS = 0.02
_GPU_SECONDS = 1.0


@dataclass(frozen=True)
class GpuOverheads:
    """In microseconds, under the names of a profile's keys."""

    launch_cost: float
    transfer_fixed: float
    upload_per_byte: float
    download_per_byte: float
    conversion_per_element: float

    def of_call(self, uploads: list[int], downloads: list[int]) -> float:
        """What a call with tensors of those sizes, in bytes, costs besides its ops."""
        return (
            self.launch_cost
            + self.transfer_fixed * (len(uploads) + len(downloads))
            + self.upload_per_byte * sum(uploads)
            + self.download_per_byte * sum(downloads)
        )


def smallest_workload() -> Workload:
    """A call with next to no work, whose time is that of calling."""
    return _workload(_absolute(_floats(_SMALL)))


def fit_cpu_conversion(stopwatch: Stopwatch) -> float:
    """The microseconds that quantizing or dequantizing takes for each element."""
    large = _floats(_LARGE)
    workloads = [_workload(conversion(_bytes(), large)), _workload(conversion(large, _bytes()))]
    times = stopwatch.on_cpu(workloads, _CPU_SECONDS)
    return _tidy(sum(times) / 2 / large.elements)


def fit_gpu(stopwatch: Stopwatch) -> GpuOverheads:
    """Takes each overhead from the difference between two workloads."""
    small, large = _floats(_SMALL), _floats(_LARGE)
    margins = _integers([[0, outer - inner] for outer, inner in zip(_LARGE, _SMALL, strict=True)])
    absolute = _absolute(large)
    workloads = [
        smallest_workload(),
        _sum_workload([small] * (1 + _MORE_INPUTS)),
        _sum_workload([_floats(_SMALL) for _ in range(1 + _MORE_INPUTS)]),
        _upload_workload(_LARGE, _SMALL),
        _workload(Op("PAD", (small, margins), (large,))),
        _workload(absolute),
        _workload(conversion(_bytes(), large), absolute, conversion(absolute.outputs[0], _bytes())),
        _chain_workload(),
    ]
    *times, many_kernels = stopwatch.on_gpu(workloads, _GPU_SECONDS)
    least, one_input, many_inputs, large_input, large_output, in_floats, in_bytes = times
    # Starting a kernel is paid for each op, so it belongs in op times and not in the launch.
    dispatch = _tidy((many_kernels - least) / _MORE_KERNELS)
    fixed = min(_tidy((many_inputs - one_input) / _MORE_INPUTS), _tidy(least / 2))
    upload = _tidy((large_input - least) / large.nbytes)
    download = _tidy((large_output - least) / large.nbytes)
    saved_by_bytes = (upload + download) * (large.nbytes - large.elements)
    convert = _tidy((in_bytes - in_floats + saved_by_bytes) / 2 / large.elements)
    return GpuOverheads(_tidy(least - 2 * fixed - dispatch), fixed, upload, download, convert)


def launch_and_upload_workloads() -> list[Workload]:
    """For any accelerator: a call that costs only its launch, and one with a large input too."""
    return [_upload_workload(shape, _CORNER) for shape in (_SMALL, _HUGE)]


def _tidy(price: float) -> float:
    """Noise can make a difference negative, and leaves few digits meaningful."""
    return float(f"{max(price, 0):.4g}")


def _floats(shape: tuple[int, ...]) -> Tensor:
    return Tensor("floats", "float32", shape)


def _bytes() -> Tensor:
    return Tensor("bytes", "int8", _LARGE, Quantization.of(1 / 128))


def _integers(values: object) -> Tensor:
    return Tensor.constant("integers", np.array(values, np.int32))


def _absolute(tensor: Tensor) -> Op:
    return Op("ABS", (tensor,), (_floats(tensor.shape),))


def _upload_workload(shape: tuple[int, ...], corner: tuple[int, ...]) -> Workload:
    """Takes one corner of its input."""
    window = _integers([0, 0, 0, 0]), _integers(corner)
    return _workload(Op("SLICE", (_floats(shape), *window), (_floats(corner),)))


def _sum_workload(terms: list[Tensor]) -> Workload:
    ops = [_absolute(terms[0])]
    for term in terms[1:]:
        ops.append(Op("ADD", (*ops[-1].outputs, term), (_floats(term.shape),)))
    return _workload(*ops)


def _chain_workload() -> Workload:
    """The smallest workload, and then kernels with next to no work that cannot be fused."""
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 1, "stride_w": 1}
    ops = [_absolute(_floats(_SMALL))]
    for _ in range(_MORE_KERNELS):
        ops.append(Op("MAX_POOL_2D", ops[-1].outputs, (_floats(_SMALL),), window))
    return _workload(*ops)


def _workload(*ops: Op) -> Workload:
    return workload_of(Model([]), list(ops), ops[-1].outputs, {})
