import json
import random
import struct

import numpy as np
import pytest

import tac_opt
from tac_opt.base import InputError
from tac_opt.measure import overheads, timed
from tac_opt.measure.importer import profile_rows
from tac_opt.measure.importer.imported import import_profile
from tac_opt.measure.measurement import op_costs
from tac_opt.measure.stopwatch import OpWorkloads
from tac_opt.model import Buffer, Model, Op, Tensor
from tac_opt.runtime.engines import NO_GPU, DeviceUnavailable
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.target import Patience
from tac_opt.schemas.costs import Verdict
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph, chain
from tests.measure.profiles import ROWS, TIMES, as_csv, as_proto, as_text, times
from tests.resources import real_model, require_gpu, shared


def test_cpu_costs_drive_a_solve_and_equal_ops_share_a_figure(measure, model, output):
    devices, stderr = measure(model, "--devices", "cpu")
    first, second, third = times(devices["CPU"])
    assert (list(devices), stderr) == (["CPU"], "")
    assert first == third
    plan = tac_opt.solve(model, costs=output, devices="CPU")
    assert plan.cost.total == pytest.approx(first + second + third, abs=0.01)


@pytest.mark.slow
def test_gpu_support_is_the_accelerators_own(measure, tmp_path):
    require_gpu()
    graph = Graph()
    graph.conv(graph.input([1, 8, 8, 4], "int8"), 4)
    wide = graph.input([4], "int64")
    graph.op("ADD", wide, wide)
    gpu = measure(graph.save(tmp_path), "--devices", "Gpu")[0]["GPU"]
    conv, add = gpu.ops
    assert (conv.widened, conv.refusal, add.us) == (True, None, None)
    assert conv.us is not None
    assert "GPU" in add.refusal
    assert (len(gpu.overrides()), gpu.overrides()["cut_cost"]) == (6, 0)


def test_the_fit_recovers_known_overheads():
    class Ideal:
        def on_gpu(self, workloads, _):
            inputs = [[value.nbytes for value in workload.inputs] for workload in workloads]
            large = inputs[3][0]
            outputs = [64, 64, 64, 64, large, large, large // 4, 64]
            totals = [truth.of_call(i, [o]) for i, o in zip(inputs, outputs, strict=True)]
            totals[6] += truth.conversion_per_element * 2 * large / 4
            totals[7] += 8 * dispatch
            return [total + dispatch for total in totals]

    truth, dispatch = overheads.GpuOverheads(500, 20, 0.001, 0.003, 0.002), 30
    assert vars(overheads.fit_gpu(Ideal())) == pytest.approx(vars(truth), rel=0.01)


def test_an_absent_gpu_is_an_error_only_if_named(measure, command, model, output, monkeypatch):
    def absent(_):
        raise DeviceUnavailable(NO_GPU)

    monkeypatch.setattr(timed, "fit_gpu", absent)
    result = command("measure", model, "-o", output, "--devices", "GPU")
    assert (result.exit_code, output.exists()) == (2, False)
    assert NO_GPU in result.stderr
    devices, stderr = measure(model)
    assert list(devices) == ["CPU"]
    assert NO_GPU in stderr


def test_an_op_that_cannot_run_costs_only_its_own_figure(measure, tmp_path):
    graph = Graph()
    x = graph.op("CUSTOM", graph.op("ABS", graph.input([8])), name="\x1b[2J")
    graph.subgraph.ops[-1].custom_code = "Mystery"
    graph.op("NEG", x)
    devices, stderr = measure(graph.save(tmp_path), "--devices", "CPU")
    assert [us is None for us in times(devices["CPU"])] == [False, True, False]
    assert "op 1 Mystery" in stderr
    assert "\x1b" not in stderr


def test_many_causes_of_one_outcome_are_one_warning(measure, tmp_path):
    graph = Graph()
    x = graph.input([8])
    for number in range(6):
        x = graph.op("CUSTOM", x)
        graph.subgraph.ops[-1].custom_code = f"Mystery{number}"
    _, stderr = measure(graph.save(tmp_path), "--devices", "CPU")
    assert stderr.count("\n") == 1
    assert "5 other causes" in stderr


def test_custom_ops_that_differ_only_in_options_are_timed_apart(measure, tmp_path):
    graph = Graph()
    x = graph.input([1, 4, 4, 2])
    for stride in (2, 0):  # no kernel takes a stride of 0
        graph.op("CUSTOM", x, graph.weights((2, 2, 2, 2)), graph.weights((2,)), shape=(1, 8, 8, 2))
        op = graph.subgraph.ops[-1]
        op.custom_code = "Convolution2DTransposeBias"
        op.custom_options = Buffer.of(struct.pack("<3i", 1, stride, stride))
    devices, _ = measure(graph.save(tmp_path), "--devices", "CPU")
    assert [us is None for us in times(devices["CPU"])] == [False, True]


def test_a_cost_file_states_the_threads_that_were_timed(measure, model):
    assert measure(model, "--devices", "CPU", "--threads", 4)[0]["CPU"].threads == 4


def test_ops_are_tried_on_the_models_own_values():
    graph = Graph()
    x = graph.input([3, 5])
    shape = graph.op("SHAPE", x, shape=[2], dtype="int32", out_type=2)
    graph.op("RESHAPE", graph.input([15]), shape, shape=[3, 5])
    model = Model([graph.finish()])
    reshape, workloads = graph.subgraph.ops[1], OpWorkloads(model)
    with LocalTarget(Patience(60, "")) as host:
        workloads.record([reshape], host)
    assert np.array_equal(workloads.stored(reshape).inputs[1], [3, 5])


def test_a_caller_does_not_count_its_callees_again():
    main, body = Graph(), Graph()
    body.op("ABS", body.input([1]))
    loop = Op("WHILE", (), (Tensor("x", "float32", (1,)),), {"body_subgraph_index": 1}, index=0)
    main.subgraph.ops.append(loop)
    verdicts = {loop: Verdict(10), body.subgraph.ops[0]: Verdict(3)}
    assert [op.us for op in op_costs(Model([main.finish(), body.finish()]), verdicts)] == [7, 3]


@pytest.mark.parametrize("name", ["wakeword_okay_nabu", "nested_while"])
@pytest.mark.slow
def test_ops_with_state_and_subgraphs_get_figures(measure, name):
    devices, stderr = measure(real_model(name), "--devices", "CPU")
    assert None not in times(devices["CPU"]), stderr


def test_merge_keeps_other_devices_of_the_same_model_and_shapes(
    measure, command, model, output, saved
):
    profile, shape = saved(as_text()), ["--input-shape", "input0=24"]
    measure(model, "--devices", "CPU", *shape)
    assert json.loads(output.read_text())["input_shapes"] == {"input0": [24]}
    merge = ["--import", profile, "--devices", "dsp", "--merge"]
    devices, stderr = measure(model, *merge, *shape)
    assert (list(devices), times(devices["DSP"])) == (["CPU", "DSP"], TIMES)
    assert "only CPU kernels" in stderr
    before = output.read_bytes()
    assert "--input-shape" in command("measure", model, "-o", output, *merge).stderr
    other = chain(output.parent, "NEG")
    assert "another model" in command("measure", other, "-o", output, *merge).stderr
    assert output.read_bytes() == before


@pytest.mark.parametrize(
    "content",
    [
        as_text(),
        as_csv(),
        as_proto(),
        "\ufeff" + as_csv().replace("\n", "\r\n"),
        as_text().replace("\n", "\n\n# a comment\n"),
        as_text().upper(),
        as_csv().lower(),
        as_text().replace("\n", "\n05-31 10:31:13.006  217  217 I tflite  : "),
        as_text([(kind, ms, name[:-2]) for kind, ms, name in ROWS]),
    ],
    ids="text csv proto bom_crlf comments upper lower logcat no_indices".split(),
)
def test_every_form_of_a_profile_gives_the_same_costs(measure, model, saved, content):
    devices, stderr = measure(model, "--import", saved(content))
    assert (times(devices["CPU"]), stderr) == (TIMES, "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (as_text([("SIN", 1, "[a, b]:0"), *ROWS[1:]]), "where the model has op 0 ABS"),
        (as_csv([("ABS", 1, "[z]:0"), *ROWS[1:]]), "where the model has op 0 ABS"),
        (as_proto([*ROWS, ("ABS", 1, "[e]:3")]), "no such op"),
        (as_text(ROWS[:2]), "no row for op 2 ABS"),
        (as_text([("TfLiteXNNPackDelegate", 1, "[z]:3")]), "no tensor 'z'"),
        (as_text([("TfLiteXNNPackDelegate", 1, "[d]:3")]), "--use_xnnpack=false"),
        (as_csv([("Convolution (NHWC, F32)", 1, "Delegate/Convolution:0")]), "do not match"),
        (as_text() * 2, "time the same op"),
        (as_text().replace("1.5", "fast"), ":11: not a row"),
        (as_text().replace("1.5", "-1"), "not a possible time"),
        (as_text().replace("1.5", "nan"), "not a possible time"),
        (as_text().encode("utf-16"), "UTF-8"),
        ("STARTING!\n", "--enable_op_profiling"),
        ("", "no per-op rows"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_wrong_profile_names_its_fault(command, model, output, saved, content, cause):
    result = command("measure", model, "-o", output, "--import", saved(content))
    assert (result.exit_code, output.exists()) == (2, False)
    assert cause in result.stderr


def test_a_profile_has_a_size_limit(model, saved, monkeypatch):
    monkeypatch.setattr(profile_rows, "MAX_IMPORT_BYTES", 100)
    with pytest.raises(InputError, match="too large"):
        import_profile(read_model(model), saved(as_text()), "CPU")


def test_a_delegates_profile_shows_what_it_left_to_the_cpu(measure, model, saved):
    rows = [("TfLiteGpuDelegateV2", 2, "[c]:3"), ROWS[2]]
    devices, stderr = measure(model, "--import", saved(as_text(rows)), "--devices", "GPU")
    assert times(devices["GPU"]) == [None] * 3
    assert [op.refusal is not None for op in devices["GPU"].ops] == [False, False, True]
    assert "line 10 'TfLiteGpuDelegateV2' (2000 us) is not tied" in stderr


def test_rows_of_other_subgraphs_are_tied_to_their_own_ops(saved):
    graphs = [Graph(), Graph()]
    for graph, kind in zip(graphs, ["ABS", "NEG"], strict=True):
        graph.op(kind, graph.input([1]), name="y")
    text = as_text([("ABS", 1, "[y]:0")]) + "Subgraph (index: 1, name: body) profile:\n"
    text += as_text([("NEG", 2, "[y]:0")]).partition("Runs:")[2]
    found = import_profile(Model([graph.finish() for graph in graphs]), saved(text), "CPU")
    assert [(op.subgraph, op.us) for op in found.devices["CPU"].ops] == [(0, 1000), (1, 2000)]


def test_the_sample_profiles(measure, command, output):
    resnet = real_model("resnet8_f32")
    builtin, xnnpack = (shared(f"samples/resnet8_f32.{k}.txt") for k in ("builtin", "xnnpack"))
    devices, stderr = measure(resnet, "--import", builtin)
    assert (times(devices["CPU"])[:4], stderr) == ([84, 263, 257, 6], "")
    devices, stderr = measure(resnet, "--import", xnnpack)
    assert times(devices["CPU"])[:5] == [29, 121, 120, 2 + 2, 56]  # op 3 is an ADD and its clamp
    assert "by type and run order" in stderr
    assert None not in times(devices["CPU"])
    for profile in (builtin, xnnpack):
        result = command("measure", real_model("vww_int8"), "-o", output, "--import", profile)
        assert "not a whole profile of this model" in result.stderr


@pytest.mark.parametrize("form", [as_text, as_csv, as_proto])
def test_a_damaged_profile_is_read_or_refused(model, saved, form):
    graph, chance = read_model(model), random.Random(0)
    kernel = ("Add (ND, F32)", 1, "Delegate/Add (ND, F32):0")
    content = form([*ROWS, kernel, ("TfLiteXNNPackDelegate", 1, "[d]:3")])
    junk = [b"", b"\xff", b"\n", b"-", b"9" * 30, b"e999", b"]", "²".encode(), b"\0", b","]
    outcomes = set()
    for _ in range(300):
        data = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 2)] = chance.choice([*junk, chance.randbytes(1)])
        try:
            found = import_profile(graph, saved(bytes(data)), chance.choice(["CPU", "GPU"]))
            outcomes.add("read" if found.devices else "empty")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--devices", "NNAPI"], "cannot time NNAPI"),
        (["--devices", "CPU,"], "expected names"),
        (["--import", "p", "--vela"], "two sources"),
        (["--import", "p", "--devices", "CPU,GPU"], "one device"),
        (["--import", "absent.txt"], "cannot read the profile"),
        (["--vela", "--qualcomm"], "two sources"),
        (["--vela", "--devices", "GPU"], "only the device NPU"),
        (["--qualcomm", "--devices", "GPU"], "only the device NPU"),
        (["--chip", "SM8650"], "needs --qualcomm"),
        (["--vela", "--threads", "2"], "--threads"),
        (["--vela", "--clock-mhz", "nan"], "not a number"),
        (["--clock-mhz", "100"], "need --vela"),
        (["--merge"], "cannot read the cost file"),
        (["-o", "absent/costs.json"], "folder that exists"),
    ],
)
def test_wrong_flags_get_one_error(command, model, output, flags, cause):
    result = command("measure", model, "-o", output, *flags)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_inputs_are_never_overwritten(command, model, saved):
    profile = saved(as_text())
    for target in (model, profile):
        result = command("measure", model, "-o", target, "--import", profile)
        assert "is also an input" in result.stderr
