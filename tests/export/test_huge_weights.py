"""What a model of several gigabytes needs, at a small scale."""

import pytest

import tac_opt
from tac_opt.api import verify
from tac_opt.tflite import reader, writer
from tac_opt.tflite.reader import read_model
from testkit.generated import checksums, layered_model
from testkit.graphs import save

LAYERS, WIDTH = 4, 64


def stored_outside(path):
    return [op.operands[1].data.outside for _, op in read_model(path).all_ops()]


@pytest.mark.parametrize("outside", [True, False])
def test_weights_too_large_for_a_flatbuffer_all_follow_it(outside, tmp_path, monkeypatch):
    model, folder = save(layered_model(LAYERS, WIDTH, outside), tmp_path), tmp_path / "out"
    assert stored_outside(model) == [outside] * LAYERS
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 10 * WIDTH * WIDTH)
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 1000)
    tac_opt.solve(model, output=folder, devices="CPU")
    for exported in (folder / "model.tflite", *folder.glob("func_*.tflite")):
        assert stored_outside(exported) == [True] * LAYERS
        assert checksums([exported]) == checksums([model])
    assert verify(model, folder, calls=1).ok


def test_solving_reads_no_weights(tmp_path, monkeypatch):
    model, loads = save(layered_model(LAYERS, WIDTH), tmp_path), []
    buffer = reader.Buffer
    monkeypatch.setattr(
        reader, "Buffer", lambda size, _, outside: buffer(size, lambda: loads.append(size), outside)
    )
    assert len(tac_opt.solve(model).ops) == LAYERS
    assert not loads
