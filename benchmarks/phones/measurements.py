"""Published times of whole networks on phones, each with a rebuild of its network.

Google's are from the leaderboard of google-ai-edge/litert-samples (Apache-2.0), and Qualcomm's from
qai-hub-models 0.65.0 (BSD-3-Clause).
"""

import csv
import lzma
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median

from tac_opt.model import Model, Quantization, Tensor
from tac_opt.tflite.reader import parse_model, read_model
from tac_opt.transforms.precision.widen import WEIGHTED_OPS

FLOAT, INT8, HYBRID = "float", "8-bit", "8-bit weights"
# Published names, where they are not those of the rebuilt network's file.
_GOOGLES = {
    "mobilenet_v2_int8_channelwise": ("mobilenet_v2", INT8),
    "mobilenet_v2_dynamic_wi8_afp32": ("mobilenet_v2", HYBRID),
    "whisper_tiny_30s_f32": ("whisper_tiny_encoder", FLOAT),  # its first signature
    "whisper_base_30s_f32": ("whisper_base_encoder", FLOAT),
    "vit_base_patch16_224_fp32": ("vit_base", FLOAT),
}
_QUALCOMMS = {
    "shufflenet_v2": "shufflenet_v2_x0_5",
    "vit": "vit_base",
    "mnasnet05": "mnasnet0_5",
    "wideresnet50": "wide_resnet50",
    "regnet": "regnet_x_3_2gf",
    "mobile_vit": "mobilevit_s",
    "bert_base_uncased_hf": "bert_base",
}


@dataclass(frozen=True)
class Timing:
    network: str
    precision: str
    device: str
    us: float
    path: Path
    threads: int = 1
    is_float32: bool = False  # of a GPU, which computes in float16 otherwise

    @property
    def model(self) -> Model:
        return _model(self.path, self.precision)


def rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def model_files(folder: Path) -> dict[str, Path]:
    return {path.name.split(".")[0]: path for path in folder.glob("*.tflite*")}


def timings(tables: Path, networks: Path, google: str | None, qualcomm: str | None) -> list[Timing]:
    """Those of one phone, by its name in each table, whose networks are in the folder."""
    files, found = model_files(networks), []
    for row in rows(tables / "litert_leaderboard.tsv"):
        name, precision = _GOOGLES.get(row["model"], (row["model"], FLOAT))
        if row["device"] == google and name in files:
            us = 1000 * float(row["median_ms"])
            found.append(Timing(name, precision, row["processor"], us, files[name]))
    for row in rows(tables / "qualcomm_all_devices.tsv"):
        name = _QUALCOMMS.get(row["model"], row["model"])
        if row["device"] == qualcomm and name in files and _is_only_on("npu", row):
            precision = FLOAT if row["precision"] == "float" else INT8
            found.append(Timing(name, precision, "NPU", 1000 * float(row["ms"]), files[name]))
    return sorted(found, key=lambda timing: (timing.network, timing.precision))


def least_npu_time(tables: Path, phone: str) -> float:
    """No launch costs more than the quickest whole network."""
    own = (row for row in rows(tables / "qualcomm_all_devices.tsv") if row["device"] == phone)
    return 1000 * min(float(row["ms"]) for row in own if _is_only_on("npu", row))


def cpu_speedup(tables: Path, phone: str, other: str) -> tuple[float, int]:
    """The median over the networks that fell to the CPU on both phones, and their number."""
    times: dict[tuple[str, ...], dict[str, float]] = {}
    for row in rows(tables / "qualcomm_all_devices.tsv"):
        if _is_only_on("cpu", row):
            network = (row["model"], row["component"], row["precision"])
            times.setdefault(network, {})[row["device"]] = float(row["ms"])
    ratios = [own[other] / own[phone] for own in times.values() if {phone, other} <= own.keys()]
    return median(ratios), len(ratios)


def _is_only_on(unit: str, row: dict[str, str]) -> bool:
    return all(row[f"{other}_layers"] == "0" for other in {"npu", "gpu", "cpu"} - {unit})


@cache
def _model(path: Path, precision: str) -> Model:
    """Prices depend on types and shapes alone, so the weights keep their bytes."""
    if precision == FLOAT:
        if path.suffix != ".xz":
            return read_model(path)
        return parse_model(memoryview(lzma.decompress(path.read_bytes())), path.name)
    model = _model(path, FLOAT)
    (graph,) = model.subgraphs
    weighted = [(op, WEIGHTED_OPS[op.type]) for op in graph.ops if op.type in WEIGHTED_OPS]
    dtypes = {op.input(at): "int8" for op, (_, at, _) in weighted}
    if precision == INT8:
        dtypes |= {tensor: "int8" for tensor in graph.tensors if tensor.dtype == "float32"}
        dtypes |= {bias: "int32" for op, (*_, at) in weighted if (bias := op.input(at))}
    new: dict[Tensor, Tensor] = {
        tensor: replace(tensor, dtype=dtype, quantization=Quantization.of(0.05))
        for tensor, dtype in dtypes.items()
    }
    inputs, outputs = ([new.get(t, t) for t in side] for side in (graph.inputs, graph.outputs))
    ops = [op.with_tensors(new) for op in graph.ops]
    return Model([replace(graph, ops=ops, inputs=inputs, outputs=outputs, tensors=[])])
