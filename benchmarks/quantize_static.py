"""Quantizes a model with one of ai-edge-quantizer's static recipes, in that tool's environment.

python benchmarks/quantize_static.py MODEL DATA.npz RECIPE OUTPUT
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_quantizer import quantizer, recipe


def main() -> None:
    model, data, name, output = sys.argv[1:]
    arrays = dict(np.load(data))
    rows = zip(*arrays.values(), strict=True)
    samples = [{port: x[None] for port, x in zip(arrays, row, strict=True)} for row in rows]
    job = quantizer.Quantizer(model)
    job.load_quantization_recipe(getattr(recipe, name)())
    ranges = job.calibrate({"serving_default": samples})
    Path(output).write_bytes(bytes(job.quantize(ranges).quantized_model))


if __name__ == "__main__":
    main()
