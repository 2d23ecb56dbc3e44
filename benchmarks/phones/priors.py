"""What each price is believed to be before the fit, and why.

Whole-network times fix only totals. So the priors give the shape of a device's rates, the fit finds
one factor for its speed, and each rate then moves as far as the data demands.
"""

from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from benchmarks.phones.measurements import rows

ASSUMED = "assumed"
KERNELS = "USC kernels"  # Li, Paolieri and Golubchik, qed-usc/mobile-ml-benchmark (MIT)
# These do not follow a device's speed. USC's GPUs differ fourfold, and have the same `serial`.
_UNSCALED = ("op_overhead", "launch_cost", "transfer", "serial", "int8", "hybrid")
_USC_FAMILIES = {
    "CONV_2D": "convolution",
    "DEPTHWISE_CONV_2D": "depthwise",
    "AVERAGE_POOL_2D": "pooling",
    "MAX_POOL_2D": "pooling",
    "MEAN": "reduction",
}


class Prior(NamedTuple):
    value: float
    source: str
    spread: float  # the standard deviation of its logarithm
    follows_speed: bool


def _prior(key: str, value: float, source: str, spread: float = 0.7) -> Prior:
    return Prior(value, source, spread, key not in _UNSCALED)


def _assumed(**values: float) -> dict[str, Prior]:
    return {key: _prior(key, value, ASSUMED) for key, value in values.items()}


def cpu_priors(tables: Path) -> dict[str, Prior]:
    """One large core with XNNPACK."""
    ratios = [
        float(row["pixel4_1large_float_us"]) / float(row["pixel4_1large_quant_us"])
        for row in rows(tables / "usc_models.tsv")
        if row["pixel4_1large_quant_us"]
    ]
    return {
        **_assumed(convolution=1e5, depthwise=3e4, recurrent=2e4, pooling=1e4, resize=5e3),
        **_assumed(reduction=4e3, elementwise=1e4, transcendental=1.5e3, movement=4e3, other=400),
        **_assumed(memory=4e4, weights=3e4, op_overhead=0.5, hybrid=1.5),
        "int8": _prior("int8", median(ratios), "USC networks on a Pixel 4"),
    }


def thread_priors(tables: Path) -> dict[str, Prior]:
    """Amdahl's law, on USC's one phone with four large cores."""
    ratios = [
        float(row["a03s_4large_float_us"]) / float(row["a03s_1large_float_us"])
        for row in rows(tables / "usc_models.tsv")
        if row["a03s_4large_float_us"]
    ]
    serial = (4 * median(ratios) - 1) / 3
    return {
        "serial_share": Prior(serial, "USC networks on a Galaxy A03s", 0.7, follows_speed=False),
        "sync_cost": Prior(2, ASSUMED, 0.7, follows_speed=False),
    }


def download_priors() -> dict[str, Prior]:
    """Only where some networks have large outputs can times tell that from the upload."""
    return {"download": Prior(1e-3, "assumed, as for a Pixel 3", 1.0, follows_speed=False)}


def slowdown_priors() -> dict[str, Prior]:
    source = "between no loss and half the rate"
    return {"float32_slowdown": Prior(2**0.5, source, 0.35, follows_speed=False)}


def gpu_priors(tables: Path, phone: str) -> dict[str, Prior]:
    """`phone` is one of USC's with a GPU of the same family."""
    keys = [*dict.fromkeys(_USC_FAMILIES.values()), "memory", "serial", "op_overhead"]
    demands, weight_rates = [], []
    for row in rows(tables / "usc_gpu_kernels.tsv"):
        if not (us := float(row[f"{phone}_gpu_us"] or 0)):
            continue
        if row["operation"] == "FULLY_CONNECTED":  # which does little but read its weights
            weight_rates.append(4 * float(row["Input_channel"]) * float(row["Filter"]) / us)
        elif row["operation"] in _USC_FAMILIES:
            demand = _kernel_demand(row)
            demands.append([demand.get(key, 0) / us for key in keys])
    costs, _ = nnls(np.array(demands), np.ones(len(demands)))
    fitted = {
        key: _prior(key, cost if key == "op_overhead" else 1 / cost, KERNELS)
        for key, cost in zip(keys, costs, strict=True)
        if cost > 0
    }
    return {
        **_assumed(recurrent=3e4, resize=2.5e4, elementwise=6e4, transcendental=2e4),
        **_assumed(movement=2.5e4, other=2e3, memory=1e5, transfer=1e-4),
        # Since then, memory has gained far less than arithmetic.
        "weights": Prior(median(weight_rates), KERNELS, 1.0, follows_speed=False),
        "launch_cost": _prior("launch_cost", 1000, "the low end of USC's 1 to 6 ms", 1.0),
        **fitted,
    }


def _kernel_demand(row: dict[str, str]) -> dict[str, float]:
    def size(name: str) -> float:
        return float(row[name] or 0)

    kind, operations, channels = row["operation"], size("FLOPS"), size("Input_channel")
    read = size("Input_shape") ** 2 * channels
    demand = {_USC_FAMILIES[kind]: operations, "op_overhead": 1.0}
    if kind == "CONV_2D":
        written = size("Output_shape") ** 2 * size("Filter")
        demand["serial"] = operations / written
    else:
        written = channels if kind == "MEAN" else size("Output_shape") ** 2 * channels
    return demand | {"memory": 4 * (read + written)}


def npu_priors(least_time: float) -> dict[str, Prior]:
    """A matrix unit for products, and a vector unit for the rest."""
    return {
        **_assumed(convolution=1.2e7, matmul=1.2e7, depthwise=1e6, recurrent=1e5, pooling=3e5),
        **_assumed(resize=3e5, reduction=1e5, elementwise=5e5, transcendental=1e5, movement=2e5),
        **_assumed(other=1e4, memory=2e6, weights=1.2e5, op_overhead=1.5, transfer=1e-4, int8=2),
        "launch_cost": _prior(
            "launch_cost", least_time, "the quickest network in Qualcomm's table", 0.4
        ),
    }
