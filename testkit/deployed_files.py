"""Random plans, and what LiteRT's real GPU accelerator makes of their deployed files."""

import re
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from tac_opt import InfeasibleError, Runner, TacOptError, solve_outcome
from tac_opt.base import Array
from tac_opt.base.isolation import run_isolated
from tac_opt.graph.extraction import extract, with_weight_ops
from tac_opt.model import Model
from tac_opt.planner.pipeline import Outcome
from tac_opt.runtime.engines import GpuModel, native_log
from tac_opt.runtime.litert import CpuModel
from tac_opt.tflite.reader import read_model
from tac_opt.tflite.writer import model_bytes
from testkit.graphs import Graph, save

FREE_GPU = {"GPU.launch_cost": 0, "GPU.transfer_scale": 0, "GPU.rates.op_overhead": 0}
FREE_NPU = {"NPU.launch_cost": 0, "NPU.transfer_scale": 0, "NPU.rates.op_overhead": 0}
_KINDS = "CONV_2D CONV_2D ADD ADD MUL LOGISTIC TANH ABS SOFTMAX MAX_POOL_2D MEAN".split()
_KINDS += ["PRELU", "join", "refused"]
_SECONDS = 900


def branching_graph(random: Random, folder: Path, op_count: int) -> Path:
    """Parallel branches that split and join, with ops that the GPU lacks. Every result is an
    output, so that each op can be checked by itself."""
    graph = Graph(seed=random.randrange(1 << 30))
    pool = [graph.input((1, 6, 6, 4)) for _ in range(random.randint(1, 2))]
    for _ in range(op_count):
        x, y, kind = random.choice(pool[-4:]), random.choice(pool), random.choice(_KINDS)
        if kind == "CONV_2D":
            pool.append(graph.conv(x, 4, fused_activation_function=2))
        elif kind in ("ADD", "MUL"):
            pool.append(graph.op(kind, x, y, fused_activation_function=2))
        elif kind == "join":
            pool.append(graph.conv(graph.op("CONCATENATION", x, y, shape=(1, 6, 6, 8), axis=3), 4))
        elif kind == "MEAN":
            mean = graph.op(kind, x, graph.ints(1, 2), shape=(1, 1, 1, 4), keep_dims=True)
            pool.append(graph.op("ADD", y, mean))
        elif kind == "MAX_POOL_2D":
            window = {"filter_height": 2, "filter_width": 2, "stride_h": 1, "stride_w": 1}
            pool.append(graph.op(kind, x, **window))
        elif kind == "PRELU":
            pool.append(graph.op(kind, x, graph.weights((4,))))
        elif kind == "refused":
            pool.append(graph.op("LOCAL_RESPONSE_NORMALIZATION", x, radius=1, bias=1.0, beta=0.5))
        else:
            pool.append(graph.op(kind, x, **{"beta": 1.0} if kind == "SOFTMAX" else {}))
    main = graph.finish(*(op.outputs[0] for op in graph.subgraph.ops))
    return save(Model([main], Model([main]).entries()), folder)


def scattered_pins(random: Random, places: list[str], devices: list[str]) -> list[str]:
    """A few ops or short runs of ops."""
    pins = []
    for _ in range(random.randint(1, 4)):
        start, device = random.randrange(len(places)), random.choice([*devices, "CPU", "CPU"])
        run = places[start : start + random.choice([1, 1, 2, 1 + len(places) // 4])]
        pins += [f"{place}={device}" for place in run]
    return pins


def runs_only(random: Random, places: list[str], devices: list[str]) -> list[str]:
    """One run of ops for each accelerator, and all others on the CPU."""
    chosen = dict.fromkeys(places, "CPU")
    for device in devices:
        start, count = random.randrange(len(places)), random.randint(1, 1 + len(places) // 3)
        chosen |= dict.fromkeys(places[start : start + count], device)
    return [f"{place}={device}" for place, device in chosen.items()]


def deploy_with_random_pins(
    random: Random, model: Path, file: Path, devices: list[str], draw=scattered_pins, **settings
) -> Outcome:
    """Draws again until the pins can hold, and in the end does without."""
    ops = read_model(model).all_ops()
    places = [f"index:{number}:{op.index}" for number, op in ops if not op.is_weight_op]
    settings |= {"devices": devices, "deploy": file}
    for _ in range(20 if places and draw else 0):
        with suppress(InfeasibleError):
            return solve_outcome(model, {"pins": draw(random, places, devices), **settings})
    return solve_outcome(model, settings)


class OnGpu(NamedTuple):
    """What the accelerator does with a file, with the CPU to fall back on."""

    partitions: int
    counts: list[int]  # of the ops that it takes, in each subgraph that it splits
    outputs: list[Array]  # of the first signature


def on_real_gpu(file: Path, inputs: list[Array] | None) -> OnGpu:
    """It only compiles if there are no `inputs`."""
    return run_isolated(_on_gpu, file, inputs, seconds=_SECONDS)


def _on_gpu(file: Path, inputs: list[Array] | None) -> OnGpu:
    from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator

    with native_log() as log:
        CompiledModel.from_file(str(file), HardwareAccelerator.GPU | HardwareAccelerator.CPU)
        # After that line, loops may apply the accelerator to their subgraphs again.
        text = log().partition("Created TensorFlow Lite XNNPACK delegate")[0]
    counts = list(map(int, re.findall(r"(\d+) operations will run on the GPU", text)))
    outputs = [] if inputs is None else run_with_gpu(file, inputs)
    return OnGpu(text.count("Initializing WebGPU-based API"), counts, outputs)


def run_with_gpu(file: Path, inputs: list[Array]) -> list[Array]:
    return GpuModel(file, cpu_threads=1)(inputs)


def loads(path: Path) -> bool:
    """Whether `CompiledModel` has all that the model needs, such as its custom ops."""
    try:
        run_isolated(_compile_for_cpu, path, seconds=300)
    except TacOptError:
        return False
    return True


def _compile_for_cpu(path: Path) -> None:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.interpreter import Interpreter

    CompiledModel.from_file(str(path))
    Interpreter(str(path)).allocate_tensors()
    assert not any(op.custom_code.startswith("Flex") for _, op in read_model(path).all_ops())


def run_export(folder: Path, inputs: dict[str, Array]) -> list[Array]:
    return [*Runner(folder)(inputs).values()]


def planned_on_gpu(outcome: Outcome) -> tuple[int, list[int]]:
    """As in `OnGpu`, from the plan's functions alone. It counts no DEQUANTIZE of float16."""
    counts, partitions = [], 0
    for number in range(len(outcome.instance.model.subgraphs)):
        own = [function for function in outcome.functions if function.subgraph == number]
        ops = with_weight_ops(op for f in own if f.device == "GPU" for op in f.ops)
        ops = [op for op in ops if not (op.is_weight_op and op.operands[0].dtype == "float16")]
        partitions += bool(ops)
        counts += [len(ops)] * bool(ops and any(function.device != "GPU" for function in own))
    return partitions, counts


def ops_with_gpu_rounding(model: Path, inputs: list[Array], outputs: list[Array]) -> set[int]:
    """For a `branching_graph`: the ops whose results no CPU kernel gives bit for bit from the same
    inputs. The log only counts ops, and this tells which they are."""
    stored = read_model(model)
    graph, found = stored.subgraphs[0], set()
    values = dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
    for op in graph.ops:
        piece = extract(stored, [op], op.outputs)
        fed = [values[tensor] for tensor in piece.subgraphs[0].inputs]
        results = []
        for name in ("main", "VALIDATION:without XNNPACK"):
            piece.subgraphs[0].name = name
            results += CpuModel(model_bytes(piece))(fed)
        if not any(np.array_equal(own, values[op.outputs[0]]) for own in results):
            found.add(op.index)
    return found


class RandomTrial(NamedTuple):
    outcome: Outcome
    is_exact: bool  # the accelerator took as many ops as planned, and no op that was not
    traced: int  # planned ops that their rounding shows to have run on the GPU
    error: float


def random_trial(seed: int, folder: Path) -> RandomTrial | None:
    """None if the plan leaves the GPU unused."""
    random = Random(seed)
    model, file = branching_graph(random, folder, random.randint(4, 24)), folder / "deployed.tflite"
    overrides = FREE_GPU if seed % 2 else {"GPU.op_cost_scale": 20}  # large and small regions
    outcome = deploy_with_random_pins(random, model, file, ["GPU"], overrides=overrides)
    if "GPU" not in outcome.plan.deploy.accelerators:
        return None
    values = np.random.default_rng(seed)
    shapes = [tensor.shape for tensor in read_model(model).subgraphs[0].inputs]
    inputs = [values.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]
    real = on_real_gpu(file, inputs)
    pairs = zip(CpuModel(model)(inputs), real.outputs, strict=True)
    error = max(float(np.abs(a - b).max() / max(1, np.abs(a).max())) for a, b in pairs)
    traced = ops_with_gpu_rounding(model, inputs, real.outputs)
    planned = {op.index for op in outcome.plan.ops if op.device == "GPU"}
    is_exact = real[:2] == planned_on_gpu(outcome) and traced <= planned
    return RandomTrial(outcome, is_exact, len(traced), error)
