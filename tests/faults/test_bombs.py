"""Small files that would take gigabytes or minutes to fold."""

import subprocess
import sys

import numpy as np
import pytest

from tac_opt import solve
from tac_opt.base import Clock
from tac_opt.formulation import forms
from tac_opt.formulation.run_limits import too_costly_to_run
from tac_opt.model import Model, Tensor
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph
from tests.resources import real_model, real_model_names, shared

# In a fresh process, and not by getrusage for itself, which would count the peak of pytest.
PEAKS = """
import resource, sys, tac_opt
plan = tac_opt.solve(sys.argv[1], deploy=sys.argv[2], check=False)
assert "FoldConstants" not in plan.rewriting.ops
(peak,) = (line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak) + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def tiled(folder):
    """It states one element, and LiteRT makes 3.6 GB."""
    graph = Graph()
    many = graph.op("TILE", graph.weights((1, 1)), graph.ints(30_000, 30_000))
    peak = graph.op("REDUCE_MAX", many, graph.ints(0, 1), keep_dims=True)
    graph.op("ADD", graph.input((1, 1)), peak)
    return graph.save(folder)


def computed_fill(folder):
    """Its size is known only once it runs."""
    graph = Graph()
    sizes = graph.op("CAST", Tensor.constant("n", np.full(2, 30_000, "f")), dtype="int32")
    many = graph.op("FILL", sizes, graph.weights(()), shape=(1, 1), dtype="float32")
    peak = graph.op("REDUCE_MAX", many, graph.ints(0, 1), keep_dims=True)
    graph.op("ADD", graph.input((1, 1)), peak)
    return graph.save(folder)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's peak memory")
@pytest.mark.parametrize("bomb", ["bomb_fill", "bomb_slow", tiled, computed_fill])
def test_no_bomb_takes_half_a_gigabyte(tmp_path, bomb):
    model = bomb(tmp_path) if callable(bomb) else shared(f"cases/{bomb}.tflite")
    command = [sys.executable, "-c", PEAKS, model, tmp_path / "deployed.tflite"]
    assert int(subprocess.check_output(command, timeout=600)) * 1024 < 5e8


def test_absurd_work_is_refused_before_anything_runs(monkeypatch):
    monkeypatch.delattr(forms, "run_isolated")
    model = shared("cases/bomb_slow.tflite")
    assert "operations" in too_costly_to_run(read_model(model))
    assert not solve(model).rewriting.ops


def test_no_real_model_counts_as_too_costly():
    assert not any(too_costly_to_run(read_model(real_model(name))) for name in real_model_names())


def test_folding_gets_no_more_time_than_is_left(monkeypatch):
    allowed = []
    monkeypatch.setattr(forms, "run_isolated", lambda *_, seconds, memory: allowed.append(seconds))
    graph = Graph()
    graph.op("ABS", graph.weights((3,)))
    for limit in (None, 5, 0):
        forms.Findings(Clock(limit)).constants(Model([graph.finish()]))
    assert allowed == pytest.approx([20, 5, 2], abs=0.5)
