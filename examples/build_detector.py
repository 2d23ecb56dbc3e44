"""Builds examples/detector.tflite, a small single-shot detector with random weights.

python -m examples.build_detector

The backbone and the heads are convolutions, which a GPU runs well. The box decoder is a row of
tiny ops, in which ops that a GPU lacks (FLOOR_MOD, GATHER_ND, ARG_MAX) alternate with ops that it
has. Greedy placement follows every one of those switches, and pays for each.
"""

from pathlib import Path

import numpy as np

from examples.builder import Builder
from tac_opt.model import Model, Signature, Subgraph, Tensor
from tac_opt.tflite.writer import model_bytes

RELU6, CLASSES, ANCHORS = 3, 20, 3


class DetectorBuilder(Builder):
    def conv(self, name, x, channels, size=3, stride=1, activation=RELU6) -> Tensor:
        _, height, width, depth = x.shape
        spread = np.sqrt(2 / (size * size * depth))
        weights = self.random.normal(0, spread, (channels, size, size, depth))
        bias = self.random.normal(0, 0.1, channels)
        inputs = [x, self.constant(f"{name}/weights", weights), self.constant(f"{name}/bias", bias)]
        shape = (1, height // stride, width // stride, channels)
        strides = {"stride_h": stride, "stride_w": stride}
        return self.op(
            "CONV_2D", name, inputs, shape, **strides, fused_activation_function=activation
        )


def build() -> Model:
    b = DetectorBuilder()
    x = image = Tensor("image", "float32", (1, 192, 192, 3))
    for number, (channels, stride) in enumerate([(16, 2), (24, 1), (32, 2), (32, 1), (32, 1)]):
        x = b.conv(f"backbone/conv{number}", x, channels, stride=stride)
    count = x.shape[1] * x.shape[2] * ANCHORS
    boxes = b.conv("head/boxes", x, 4 * ANCHORS, size=1, activation=0)
    boxes = b.reshape("head/boxes/flat", boxes, (count, 4))
    scores = b.conv("head/scores", x, CLASSES * ANCHORS, size=1, activation=0)
    scores = b.reshape("head/scores/flat", scores, (count, CLASSES))
    scores = b.op("LOGISTIC", "head/scores/sigmoid", [scores])

    axis = b.constant("decode/axis", [1], np.int32)
    classes = b.op("ARG_MAX", "decode/class", [scores, axis], (count,), "int32", output_type=2)
    boxes = b.op("FLOOR_MOD", "decode/wrap", [boxes, b.constant("decode/cell", [8] * 4)])
    boxes = b.op("MUL", "decode/scale", [boxes, b.constant("decode/stride", [4] * 4)])
    order = b.constant("decode/order", np.arange(count)[::-1, None], np.int32)
    boxes = b.op("GATHER_ND", "decode/reorder", [boxes, order])
    boxes = b.op("ADD", "decode/shift", [boxes, b.constant("decode/origin", [0.5] * 4)])

    outputs = {"boxes": boxes, "classes": classes}
    main = Subgraph("main", b.ops, [image], list(outputs.values()))
    return Model([main], [Signature("detect", 0, {"image": image}, outputs)])


if __name__ == "__main__":
    Path(__file__).with_name("detector.tflite").write_bytes(model_bytes(build()))
