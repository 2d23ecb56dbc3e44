"""What tests need from outside the repository. CI must have all of it."""

import csv
import lzma
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tac_opt.backends.qualcomm.installation import HOW_TO_INSTALL, cached_toolchain
from tac_opt.model import Model
from tac_opt.runtime.engines import DeviceUnavailable, GpuModel
from tac_opt.tflite.writer import model_bytes
from testkit.graphs import Graph
from testkit.mediapipe_tasks import can_cut_network

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
EXAMPLES = ROOT / "examples"
DETECTOR = EXAMPLES / "detector.tflite"
ENCODER, SAMPLES = EXAMPLES / "encoder.tflite", EXAMPLES / "samples.npz"


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def shared(name):
    require((SHARED / name).exists(), "the reference models and data in ../shared")
    return SHARED / name


def real_model(name):
    return shared(f"models/{name}.tflite")


def shared_rows(name):
    if not (SHARED / name).exists():
        return []
    with (SHARED / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def real_model_names(runnable=None):
    """With no reference folder there is still one case, to skip with a reason or to fail in CI."""
    return [
        row["file"].removesuffix(".tflite")
        for row in shared_rows("models/manifest.tsv")
        if runnable in (None, row["runs_on_stock_interpreter"] == "yes")
    ] or ["missing"]


def require_gpu():
    graph = Graph()
    graph.op("ABS", graph.input([4]))
    try:
        GpuModel(model_bytes(standalone_model(graph)))
    except DeviceUnavailable as error:
        require(False, f"a GPU, or SwiftShader as in .ci/run ({error})")


def use_float16_gpu(monkeypatch):
    """For the agents that a test starts from here on."""
    require(
        os.environ.get("FLOAT16_ICD"), "FLOAT16_ICD, a Vulkan driver with float16, as in .ci/run"
    )
    monkeypatch.setenv("VK_ICD_FILENAMES", os.environ["FLOAT16_ICD"])


def require_qualcomm():
    """Only the user can accept its licence, so no test installs it."""
    require(cached_toolchain().is_complete, f"Qualcomm's compiler: {HOW_TO_INSTALL}")
    return cached_toolchain()


def require_mediapipe():
    require(find_spec("mediapipe"), "MediaPipe, from the extra dev")
    require(can_cut_network(), "`unshare`, to keep MediaPipe's telemetry from the network")


def require_litert_js():
    from testkit.litert_js import PACKAGES

    require(shutil.which("chromium"), "chromium on PATH")
    require((PACKAGES / "@litertjs/core").is_dir(), "LiteRT.js, installed from npm as in .ci/run")


def network(name, folder):
    """With weights of zero."""
    path = folder / f"{name}.tflite"
    path.write_bytes(lzma.decompress(shared(f"networks/{name}.tflite.xz").read_bytes()))
    return path


def standalone_model(graph):
    main = graph.finish()
    return Model([main], Model([main]).entries())
