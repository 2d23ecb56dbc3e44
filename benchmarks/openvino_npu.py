"""Runs deployed files through a real NPU plug-in: OpenVINO's, on its CPU device.

pip install --no-deps --target FOLDER ai-edge-litert==2.3.0 openvino==2026.3.1
python -m benchmarks.openvino_npu FOLDER MODEL...
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.common import print_table
from benchmarks.deployed_files import inputs_for, marks_of, yes_if
from tac_opt.backends.qualcomm.compiler import ops_by_subgraph
from tac_opt.planner.pipeline import Outcome
from testkit.deployed_files import FREE_GPU, FREE_NPU, deploy_with_random_pins, planned_on_gpu
from testkit.whole_networks import cpu_outputs, peak_error

# The plug-in needs its own release of LiteRT, and so a process of its own.
RUN = """
import sys, numpy as np
from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator
from ai_edge_litert.options import GpuOptions, Options
wanted = sum(HardwareAccelerator[name] for name in sys.argv[1:])
options = Options(HardwareAccelerator(wanted), gpu_options=GpuOptions(enforce_f32=True))
model = CompiledModel.from_file("compiled.tflite", options=options)
inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
for buffer, value in zip(inputs, np.load("inputs.npz").values()):
    buffer.write(value)
model.run_by_index(0, inputs, outputs)
like = np.load("expected.npz").values()
np.savez("outputs.npz", *(b.read(own.size, own.dtype) for b, own in zip(outputs, like)))
"""


def through_openvino(tools: Path, path: Path, outcome: Outcome, folder: Path) -> list[object]:
    litert, plan = tools / "ai_edge_litert", outcome.plan
    env = {**os.environ, "PYTHONPATH": str(tools), "LD_LIBRARY_PATH": str(tools / "openvino/libs")}
    env["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"  # or it computes in bfloat16

    def run(*command: object) -> str:
        words = list(map(str, command))
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(re.findall(r"^(?!INFO).+", done.stderr, re.MULTILINE)[-1][:150])
        return done.stderr

    run(
        litert / "tools/apply_plugin_main",
        f"--libs={litert / 'vendors/intel_openvino/compiler'}",
        *"--cmd=apply --soc_manufacturer=IntelOpenVINO --soc_model=LNL".split(),
        *"--intel_openvino_graph_backends=cpu --model=deployed.tflite --o=compiled.tflite".split(),
    )
    ops = ops_by_subgraph(folder / "compiled.tflite")[0]
    partitions = sum(code == "DISPATCH_OP" for code, _ in ops)
    inputs = inputs_for(path)
    expected = cpu_outputs(path, inputs)
    np.savez(folder / "inputs.npz", *inputs)
    np.savez(folder / "expected.npz", *expected)
    log = run(sys.executable, "-c", RUN, *plan.deploy.accelerators)
    counts = list(map(int, re.findall(r"(\d+) operations will run on the GPU", log)))
    on_gpu = yes_if(counts == planned_on_gpu(outcome)[1]) if plan.partitions.get("GPU") else ""
    error = peak_error(expected, [*np.load(folder / "outputs.npz").values()])
    return [f"{partitions} of {plan.partitions['NPU']}", on_gpu, f"{error:.0e}"]


def main() -> None:
    tools, *paths = (Path(argument).resolve() for argument in sys.argv[1:])
    print_table(["Model", "Devices", "Marks", "NPU partitions", "GPU as planned", "Error"], [])
    for path, devices in ((p, own) for p in paths for own in (["NPU"], ["NPU", "GPU"])):
        with tempfile.TemporaryDirectory() as name:
            for draw in range(50):
                random, file = Random(f"{path.stem} {draw}"), Path(name, "deployed.tflite")
                outcome = deploy_with_random_pins(
                    random, path, file, devices, overrides=FREE_GPU | FREE_NPU
                )
                if outcome.plan.deploy.accelerators[:-1] == devices and outcome.plan.deploy.marks:
                    break
            try:
                cells = through_openvino(tools, path, outcome, Path(name))
            except RuntimeError as error:
                cells = [f"fails: {error}"]
        used = " + ".join(outcome.plan.deploy.accelerators)
        print("| " + " | ".join(map(str, [path.stem, used, marks_of(outcome), *cells])) + " |")


if __name__ == "__main__":
    main()
