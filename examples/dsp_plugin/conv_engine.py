"""A device whose rules need code. Install this folder with pip, and then:

tac-opt solve examples/detector.tflite --devices ENGINE
"""

import math
from typing import ClassVar

from tac_opt import Hardware, Op, Refusal

LINE_BUFFER_BYTES = 32_768


class ConvEngine(Hardware):
    """Streams rows of an image through a small buffer, and computes 16 channels at a time."""

    defaults: ClassVar = {"launch_cost": 50, "upload_per_byte": 0.0002, "download_per_byte": 0.0002}

    def refusal(self, op: Op) -> Refusal | None:
        if op.type != "CONV_2D":
            return Refusal("it runs only CONV_2D")
        image, weights = op.inputs[:2]
        needed = weights.shape[1] * image.nbytes // image.shape[1]
        if needed > LINE_BUFFER_BYTES:
            return Refusal(f"its rows need {needed:,} bytes of buffer", "use a narrower image")
        return None

    def op_cost(self, op: Op) -> float:
        channels, *window = op.inputs[1].shape
        positions = op.outputs[0].elements // channels
        return positions * math.ceil(channels / 16) * math.prod(window) / 8_000
