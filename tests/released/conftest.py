import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tac_opt.model import Model, Op, Quantization, Signature, Subgraph, Tensor
from tac_opt.tflite.writer import model_bytes

HEAD_ON_CPU = (
    'tac_filters { op_filter { op_name_pattern: "^head/" device_type: CPU tag: "exact" } }'
)
TYPED_OPTIONS = """tac_filters { op_filter {
  op_name_pattern: "^body/" match_type: INVERT_MATCH device_type: OTHER
  custom_options { [type.googleapis.com/my.Options] { level: 1 } }
} }"""


def save(name, ops):
    x, y = ops[0].inputs[0], ops[-1].outputs[0]
    model = Model([Subgraph("main", ops, [x], [y])], [Signature("serve", 0, {"x": x}, {"y": y})])
    Path(name).write_bytes(model_bytes(model))


def save_models():
    names = ["x", "body/abs", "body/neg", "head/abs"]
    x, a, b, c = (Tensor(name, "float32", (1, 1000), shape_signature=(-1, 1000)) for name in names)
    # The GPU of `tac` runs ABS for nothing, lacks NEG, and moves one of these tensors for 20,010.
    save("chain.tflite", [Op("ABS", (x,), (a,)), Op("NEG", (a,), (b,)), Op("ABS", (b,), (c,))])

    x, y = (Tensor(name, "float32", (1, 1000)) for name in "xy")
    for name, factor in [("half", 0.5), ("quarter", 0.25)]:
        weights = Tensor.constant("factor", np.float32([factor]))
        save(f"{name}.tflite", [Op("MUL", (x, weights), (y,), {"fused_activation_function": 0})])
    save("sub.tflite", [Op("SUB", (x, Tensor.constant("one", np.float32([1]))), (y,))])
    weights, score = Tensor.constant("w", np.ones((1, 1000), "f")), Tensor("y", "float32", (1, 1))
    save("unbiased.tflite", [Op("FULLY_CONNECTED", (x, weights, None), (score,))])

    x, y = (Tensor(name, "int8", (1, 16, 16, 8), Quantization.of(0.05)) for name in "xy")
    save("int8.tflite", [Op("ABS", (x,), (y,))])
    mean = Tensor("y", "int8", (1, 8), Quantization.of(0.04))
    save("mean.tflite", [Op("MEAN", (x, Tensor.constant("axes", np.int32([1, 2]))), (mean,))])


def field(number, *parts):
    """A short length-delimited protobuf field."""
    content = b"".join(parts)
    return bytes([number << 3 | 2, len(content)]) + content


def save_filters():
    Path("head.pbtxt").write_text(HEAD_ON_CPU)
    Path("head.pb").write_bytes(field(1, field(1, field(1, b"^head/"))))
    Path("typed.pbtxt").write_text(TYPED_OPTIONS)
    # As from protoc, for: package my; message Options { optional int32 level = 1; }
    level = field(2, field(1, b"level"), b"\x18\x01\x20\x01\x28\x05")
    options = field(4, field(1, b"Options"), level)
    Path("my.desc").write_bytes(field(1, field(1, b"my.proto"), field(2, b"my"), options))


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    """Each test works among its own copies, so that none can change a kept file."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "kept")
    monkeypatch.chdir(tmp_path)
    save_models()
    save_filters()


@pytest.fixture
def succeed(command):
    """Runs a command line, given as one string, that must end with exit code 0."""

    def run(line, **options):
        result = command(*line.split(), **options)
        assert result.exit_code == 0, result.stderr
        return result

    return run


@pytest.fixture
def read_json():
    return lambda path: json.loads(Path(path).read_text(encoding="utf-8"))
