"""The `phone` profile against Pixel 3 latencies from LiteRT's measurement.md, and its refit."""

import math

import numpy as np

from benchmarks import networks
from benchmarks.common import print_table
from tac_opt.formulation.instance import Inputs, prepare
from tac_opt.hardwares.work import work_of
from tac_opt.placement.scoring import score

DEVICES = ("CPU", "GPU", "NNAPI")
QUANTIZED, LEFT_OUT = "MobileNetV1, uint8", "Inception-ResNet V2 (left out of the fit)"
PUBLISHED_MS = {
    "MobileNetV1": (networks.mobilenet_v1(), (23.9, 6.45, 13.8)),
    QUANTIZED: (networks.mobilenet_v1("uint8"), (13.4, None, 6.0)),
    "SqueezeNet": (networks.squeezenet(), (35.8, 9.5, 18.5)),
    "Inception V4": (networks.inception_v4(), (486, 93, 292)),
    LEFT_OUT: (networks.inception_resnet_v2(), (422, 99.8, 201)),
}


def predicted_ms(name: str, device: str, overrides: dict[str, float] | None = None) -> float:
    """With every op on the device, as in the published runs."""
    settings = {"profile": "phone", "devices": device, "overrides": overrides, "rewrites": False}
    problem = prepare(Inputs(PUBLISHED_MS[name][0]), settings).problem
    return score(problem, np.full(problem.op_count, len(problem.devices) - 1)).total / 1000


def fit(device: str, key: str, names: list[str], low: float, high: float) -> float:
    """The value with the least squared log error. Predictions fall as it rises."""
    for _ in range(16):
        middle = math.sqrt(low * high)
        ratios = [
            predicted_ms(name, device, {f"{device}.{key}": middle})
            / PUBLISHED_MS[name][1][DEVICES.index(device)]
            for name in names
        ]
        low, high = (middle, high) if math.prod(ratios) > 1 else (low, middle)
    return low


def main() -> None:
    rows = []
    for name, (model, published) in PUBLISHED_MS.items():
        work = [work_of(op) for _, op in model.all_ops()]
        products = sum(w.operations for w in work if w.family in ("convolution", "depthwise")) / 2
        rows.append([name, f"{products / 1e9:.2f} G"])
        for device, real in zip(DEVICES, published, strict=True):
            ours = real and predicted_ms(name, device)
            rows[-1].append(f"{ours:.1f} / {real} ({ours / real - 1:+.0%})" if real else "")
    print_table(["Network", "Multiply-adds", *DEVICES], rows)

    floats = [name for name in PUBLISHED_MS if name not in (QUANTIZED, LEFT_OUT)]
    for device in DEVICES:
        rate = fit(device, "rates.convolution", floats, 1e4, 1e7)
        print(f"refit {device}.rates.convolution = {rate:.0f}")
        if device != "GPU":
            speedup = fit(device, "type_speedup.uint8", [QUANTIZED], 0.5, 50)
            print(f"refit {device}.type_speedup.uint8 = {speedup:.2f}")


if __name__ == "__main__":
    main()
