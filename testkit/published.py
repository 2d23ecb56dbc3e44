"""Pixel 3 latencies from LiteRT's measurement.md, and what the `phone` profile predicts."""

import numpy as np

from tac_opt.placement import score
from testkit import networks
from testkit.problems import problem_of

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
    problem = problem_of(PUBLISHED_MS[name][0], **settings)
    return score(problem, np.full(problem.op_count, problem.device_count - 1)).total / 1000
