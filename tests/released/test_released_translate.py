"""Every flag of `translate`, in upstream's spellings."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import tac_opt
from tests.resources import require


def op_types(model):
    return [op.type for op in tac_opt.solve(model, profile="tac", devices="CPU").ops]


@pytest.mark.parametrize(
    ("flags", "widened"),
    [
        ("-o=out.tflite", True),
        ("-o out.tflite -device-specs=GPU,CPU", True),
        ("-o out.tflite --device-specs CPU", False),
        ("-o out.tflite -filters all.pbtxt", False),
        ("-o out.tflite -input-mlir=false -output-mlir=false -inline-subgraphs", True),
    ],
)
def test_translate(succeed, flags, widened):
    Path("all.pbtxt").write_text('tac_filters { op_filter { op_name_pattern: "." } }')
    succeed(f"translate int8.tflite {flags}")
    assert op_types("out.tflite") == (["DEQUANTIZE", "ABS", "QUANTIZE"] if widened else ["ABS"])
    assert not Path("out.rtmeta").exists()


def test_translate_through_a_pipe(succeed):
    result = succeed("translate", input=Path("sub.tflite").read_bytes())
    Path("out.tflite").write_bytes(result.stdout_bytes)
    assert "SUB" not in op_types("out.tflite")


def test_translate_writes_runtime_metadata(succeed):
    succeed("translate chain.tflite -o out.tflite -export-runtime-metadata")
    metadata = Path("out.rtmeta").read_bytes()
    assert b"GPU" in metadata
    assert np.float32([1_000_000, -1]).tobytes() in metadata  # NEG on the CPU and the GPU


@pytest.mark.slow
def test_translate_to_mlir_and_back(succeed):
    require(find_spec("litert_converter"), "the mlir extra")
    Path("options.pbtxt").write_text(
        'tac_filters { op_filter { op_name_pattern: "^head/" device_type: OTHER '
        'custom_options { type_url: "my/Options" value: "1" } } }'
    )
    flags = "-output-mlir -inline-subgraphs=false -export-runtime-metadata -filters options.pbtxt"
    succeed(f"translate chain.tflite -o out.mlir {flags}")
    text = Path("out.mlir").read_text()
    for part in ('tac.device = "GPU"', 'tac.inference_type = "FLOAT"', "@func_0_GPU_FLOAT"):
        assert part in text
    for part in ("tac.interface_name", "tac.cost", "tac.custom_options_fingerprint"):
        assert part in text
    assert "per_device_costs" in text
    succeed("translate out.mlir -input-mlir -o back.tflite -device-specs=CPU")
    assert op_types("back.tflite") == ["ABS", "NEG", "ABS"]
