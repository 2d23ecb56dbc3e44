"""The agent, its messages, and the names of targets."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tac_opt.base import Clock, InputError, TimeLimitError
from tac_opt.base.isolation import NativeTimeoutError
from tac_opt.runtime.engines import RuntimeFailure
from tac_opt.runtime.targets import wire
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import one_op_job
from tac_opt.runtime.targets.opening import TARGETS, open_target
from tac_opt.runtime.targets.target import Pace, Patience
from tac_opt.tflite.reader import read_model
from testkit.graphs import chain

X = np.float32([1, -2])


@given(
    arrays.arrays(
        st.sampled_from(["float32", "int8", "bool", "S3"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.binary(),
    st.text(),
)
def test_a_message_arrives_whole_or_not_at_all(array, data, text):
    wire.send(stream := io.BytesIO(), {"nested": [{"array": array}, data], "text": text})
    got = wire.receive(io.BytesIO(stream.getvalue()))
    np.testing.assert_array_equal(got["nested"][0]["array"], array, strict=True)
    assert (got["nested"][1], got["text"]) == (data, text)
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(stream.getvalue()[:-1]))


@pytest.fixture
def job(tmp_path):
    return lambda kind: one_op_job(
        read_model(chain(tmp_path, kind, shape=[2])).subgraphs[0].ops[0], X, ["CPU"]
    )


def test_jobs_take_turns_and_outlast_one_that_fails(job):
    with LocalTarget(Patience(60, "")) as target:
        jobs = [job(kind) for kind in ("NEG", "ABS", "SQUARE", "RELU")]
        assert [len(times) for times in target.time(jobs, Pace(1e-4, rounds=3))] == [3] * 4
        with pytest.raises(RuntimeFailure, match="cannot run"):
            target.run(job("LOGICAL_NOT"))
        assert [target.run(j)[0][0].tolist() for j in jobs[:2]] == [[-1, 2], [1, 2]]


def test_a_job_that_hangs_is_told_from_the_end_of_the_clock(job):
    endless = Pace(0.01, seconds=600)
    with LocalTarget(Patience(0.5, "wait longer")) as target:
        with pytest.raises(NativeTimeoutError, match=r"0\.5 s; wait longer"):
            target.time([job("NEG")], endless)
        with target.allowing(Patience(60, "", Clock(0.2))), pytest.raises(TimeLimitError) as caught:
            target.time([job("NEG")], endless)
    assert not isinstance(caught.value, NativeTimeoutError)


@pytest.mark.parametrize(
    "text", ["", "usb", "ssh", "ssh:", "ssh:-oProxyCommand=x", "adb:", "local:1", "ssh:a\nb"]
)
def test_a_target_that_is_none_is_refused(text):
    with pytest.raises(InputError, match="expected local, ssh:HOST, adb or adb:SERIAL"):
        open_target(text, None, Patience(1, ""))


@pytest.mark.parametrize(
    ("text", "host"), [("SSH:pi@Board", "pi@Board"), ("ssh://a@b:22", "ssh://a@b:22")]
)
def test_a_host_is_left_for_ssh_to_read(text, host):
    assert open_target(text, None, Patience(1, "")).name == host


def test_a_new_kind_of_target_needs_only_a_row(monkeypatch):
    class Emulator(LocalTarget):
        pass

    monkeypatch.setitem(TARGETS, "qemu:IMAGE", Emulator)
    target = open_target("QEMU:pi.img", None, Patience(1, ""))
    assert (type(target), target.name) == (Emulator, "pi.img")
    with pytest.raises(InputError, match="adb:SERIAL or qemu:IMAGE"):
        open_target("qemu", None, Patience(1, ""))
