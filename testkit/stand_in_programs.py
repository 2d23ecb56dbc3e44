"""Stands for `run_model` and TensorFlow Lite's `benchmark_model`, as their sources read and write.

It computes on this CPU. Its GPU doubles the outputs of a model with a tensor named `liar`, unless
a mark keeps that op away.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def factor(flags: dict[str, str], on_gpu: bool) -> int:
    content = Path(flags["graph"]).read_bytes()
    return 2 if on_gpu and b"liar" in content and b"mark/" not in content else 1


def log(text: str) -> None:
    print(f"I0000 00:00:1700000000.000001   4242 tensor_utils.h:170] {text}", file=sys.stderr)


def print_buffer(side: str, number: int, values: np.ndarray) -> None:
    log(f"{side} buffer {number}:")
    log("  Dimensions: [")
    for size in values.shape:
        log(f"    {size}")
    log(f"  Total logical elements: {values.size}")
    shown = values.ravel()
    if shown.dtype not in (np.float32, np.int32):
        shown = shown.view(np.uint8)[: values.size]
    log(f"    Min: {shown.min()}")
    log(f"  Beginning {shown.size} elements:")
    for position, value in enumerate(shown.tolist()):
        log(
            f"    {position}: {value:.6g}"
            if isinstance(value, float)
            else f"    {position}: {value}"
        )


def run_model(flags: dict[str, str]) -> None:
    interpreter = Interpreter(flags["graph"])
    key = [*interpreter.get_signature_list()][int(flags["signature_index"])]
    runner, inputs = interpreter.get_signature_runner(key), {}
    for name, port in runner.get_input_details().items():
        raw = np.fromfile(Path(flags["input_dir"], f"{name}.raw"), port["dtype"])
        inputs[name] = raw.reshape(port["shape"])
    outputs, scale = runner(**inputs), factor(flags, "gpu" in flags["accelerator"].split(","))
    assert flags["print_tensors"] == flags["compare_numerical"] == "true"
    for side, arrays in (("Input", inputs), ("Output", {k: v * scale for k, v in outputs.items()})):
        for number, name in enumerate(sorted(arrays)):
            assert arrays[name].size <= int(flags["sample_size"])
            print_buffer(side, number, arrays[name])
    log("Model run completed")


def benchmark_model(flags: dict[str, str]) -> None:
    on_gpu = flags.get("use_gpu") == "true"
    if "output_filepath" in flags:
        interpreter, names = Interpreter(flags["graph"]), flags["input_layer"].split(",")
        shapes = flags["input_layer_shape"].removesuffix(":").split(":")
        files = dict(pair.split(":") for pair in flags["input_layer_value_files"].split(","))
        interpreter.allocate_tensors()
        for port, name, shape in zip(interpreter.get_input_details(), names, shapes, strict=True):
            raw = np.fromfile(files[name], port["dtype"])
            interpreter.set_tensor(
                port["index"], raw.reshape([*map(int, filter(None, shape.split(",")))])
            )
        for _ in range(int(flags["warmup_runs"]) + int(flags["num_runs"])):
            interpreter.invoke()
        outputs = (interpreter.get_tensor(p["index"]) for p in interpreter.get_output_details())
        saved = b"".join((values * factor(flags, on_gpu)).tobytes() for values in outputs)
        Path(flags["output_filepath"]).write_bytes(saved)
    print(f"INFO: count=3 curr={2000 if on_gpu else 9000}(all same)")


if __name__ == "__main__":
    program = run_model if sys.argv[1] == "run_model" else benchmark_model
    program(dict(flag[2:].split("=", 1) for flag in sys.argv[2:]))
