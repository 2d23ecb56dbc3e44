"""Rebuilds three of the models in `apps.py`, with random weights, for those who lack their files.

It needs torch, litert-torch, ultralytics and effdet. In an environment of their own:
python -P benchmarks/phones/rebuild_apps.py FOLDER
"""

import sys
from pathlib import Path

import litert_torch
import torch

# torchvision's wheel registers against these, which a CPU build of torch lacks.
for _name in () if torch.version.cuda else ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")

import effdet  # noqa: E402
from ultralytics.nn.tasks import DetectionModel  # noqa: E402


def plain_sum(combine, levels):
    """effdet stacks them, at a rank that the GPU refuses. The timed files ran there whole."""
    first, *others = (
        resample(levels[offset])
        for offset, resample in zip(combine.inputs_offsets, combine.resample.values(), strict=True)
    )
    return sum(others, first)


effdet.efficientdet.FpnCombine.forward = plain_sum
# A window of one gives the same shapes, without the PADV2 that the converter adds for a wider one.
effdet.efficientdet.create_pool2d = lambda *_, stride, **__: torch.nn.MaxPool2d(1, stride)


class EfficientDet(torch.nn.Module):
    """With MediaPipe's outputs: the scores and the box of every anchor."""

    def __init__(self, name):
        super().__init__()
        config = effdet.get_efficientdet_config(f"tf_{name}")
        self.network = effdet.EfficientDet(config, pretrained_backbone=False)

    def forward(self, x):
        def by_anchor(levels, width):
            return torch.cat(
                [level.permute(0, 2, 3, 1).reshape(1, -1, width) for level in levels], 1
            )

        scores, boxes = self.network(x)
        return by_anchor(scores, 90).sigmoid(), by_anchor(boxes, 4)


def yolo():
    network = DetectionModel("yolov8n.yaml", verbose=False).eval()
    network.model[-1].export, network.model[-1].format = True, "onnx"  # one tensor of detections
    return network


NETWORKS = {
    "yolov8n_float32": (yolo, 640),
    "efficientdet_lite0": (lambda: EfficientDet("efficientdet_lite0"), 320),
    "efficientdet_lite2": (lambda: EfficientDet("efficientdet_lite2"), 448),
}

if __name__ == "__main__":
    for name, (build, size) in NETWORKS.items():
        network = litert_torch.to_channel_last_io(build().eval(), args=[0]).eval()
        sample = torch.randn(1, size, size, 3)
        network(sample)  # YOLO works out its anchors on the first call
        litert_torch.convert(network, (sample,)).export(str(Path(sys.argv[1], f"{name}.tflite")))
