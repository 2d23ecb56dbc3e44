"""Loops, delegates and spreadsheets, in profiles whose right reading is known."""

import csv
import io
import re

import pytest

from tac_opt.base import InputError
from tac_opt.measure.importer.imported import import_profile
from tac_opt.model import Model
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph, chain
from tests.measure.profiles import ROWS, TIMES, as_csv, as_text, kernels, times
from tests.resources import real_model, shared

IGEMM = "Convolution (NHWC, F32) IGEMM"


def layers(folder, kinds):
    """Words are op types, and a number is a convolution of that size. No two have equal shapes."""
    graph = Graph()
    x = graph.input([1, 8, 8, 4])
    for position, kind in enumerate(kinds.split()):
        name, channels = f"t{position}", x.shape[3]
        if kind.isdecimal():
            x = graph.conv(x, channels + 1, int(kind), name=name)
        elif kind == "dw":
            weights = graph.weights((1, 3, 3, channels))
            x = graph.op("DEPTHWISE_CONV_2D", x, weights, name=name, stride_h=1, stride_w=1)
        else:
            x = graph.op(kind, *[x] * (1 + (kind == "ADD")), name=name)
    return graph.save(folder)


def builtin(kind, index):
    return (kind, 1, f"[t{index}]:{index}")


def gpu_convolutions(count):
    return kernels(*(f"convolution_2d {number}" for number in range(count)))


def verdicts(device, count):
    found = {op.index: "refused" if op.refusal else op.us or "runs" for op in device.ops}
    return [found.get(index, "unknown") for index in range(count)]


def by_place(device):
    return {(op.subgraph, op.index): op.us for op in device.ops}


def test_a_loops_rows_bear_the_first_subgraphs_names(measure, command, saved, output):
    model, profile = real_model("dtln_while"), shared("samples/dtln_while.builtin.txt")
    found = by_place(measure(model, "--import", profile)[0]["CPU"])
    assert (found[3, 1], found[5, 1], found[2, 0]) == (66, 3400, 1)
    assert sum(found.values()) == pytest.approx(3748 + 6261 + 73)  # the first subgraph's rows
    other = saved(profile.read_text().replace("[std.constant12]:1", "[tfl.pack]:1"))
    assert (
        "not a whole profile" in command("measure", model, "-o", output, "--import", other).stderr
    )


def test_a_row_of_two_partitions_is_shared_by_work(measure):
    profile = shared("samples/vww_int8.xnnpack.txt")
    devices, stderr = measure(real_model("vww_int8"), "--import", profile)
    found = times(devices["CPU"])
    assert (found[:2], found[3:7], found[27], found[30]) == ([32, 40], [11, 5, 1641, 8], 4, 1)
    assert found[2] + found[29] == pytest.approx(2 * 6)
    assert found[2] > 100 * found[29]
    assert "not tied" not in stderr


def test_rows_of_three_partitions_find_their_ops(measure, saved):
    text = shared("samples/wakeword_okay_nabu.xnnpack.txt").read_text()
    lines = [line.split("\t") for line in text.splitlines()]
    marks = {"IGEMM:6": 1, "DWConv:9": 2, "DWConv:1": 4, "DWConv:8": 8, "GEMM:14": 16}
    for cells in (cells for cells in lines if "%" in "".join(cells[4:5]) and "[%" not in cells[4]):
        cells[3] = str(marks.get(cells[-1].split()[-1], 0))
    profile = saved("\n".join(map("\t".join, lines)))
    devices, stderr = measure(real_model("wakeword_okay_nabu"), "--import", profile)
    found = {op.index: op.us for op in devices["CPU"].ops if op.us}
    assert found.pop(28) + found.pop(38) == pytest.approx(8000)
    assert found == {17: 1000, 21: 2000, 46: 8000, 52: 16000}
    assert "not tied" not in stderr


def test_a_partition_may_have_no_row_of_its_own(measure, saved, tmp_path):
    rows = [*kernels(("Abs (NC)", 1, 3)), builtin("SIGN", 1), builtin("SIGN", 3)]
    model = layers(tmp_path, "ABS SIGN ABS SIGN ABS")
    assert times(measure(model, "--import", saved(as_text(rows)))[0]["CPU"]) == [1000] * 5


def test_old_versions_print_kernels_in_a_table_of_their_own(measure, saved, tmp_path):
    partition = "TfLiteXNNPackDelegate"
    rows = [(partition, 9, "[t1]:4"), builtin("SIGN", 2), (partition, 9, "[t3]:5")]
    inner = kernels((IGEMM, 2), ("Abs (NC, F32)", 3)) + kernels(("Negate (NC, F32)", 4))
    table = as_text([("DelegateOpInvoke", *row[1:]) for row in inner]).partition("Runs:")[2]
    profile = saved(f"{as_text(rows)}Delegate internal:{table}")
    devices, stderr = measure(layers(tmp_path, "3 ABS SIGN NEG"), "--import", profile)
    assert times(devices["CPU"]) == [2000, 3000, 1000, 4000]
    assert "not tied" not in stderr


def test_a_flex_kernel_carries_its_ops_index(saved):
    graph = Graph()
    graph.op("CUSTOM", graph.op("ABS", graph.input([4]), name="t0"), name="t1")
    graph.subgraph.ops[1].custom_code = "FlexErf"
    for index, op in enumerate(graph.subgraph.ops):
        op.index = index
    rows = [builtin("ABS", 0), ("Erf", 2, "Delegate/Erf:1")]
    found = import_profile(Model([graph.finish()]), saved(as_text(rows)), "CPU")
    assert times(found.devices["CPU"]) == [1000, 2000]


GPU = "TfLiteGpuDelegateV2"
CPU_TAIL = [builtin("CEIL", 3), builtin("CONV_2D", 4), builtin("CONV_2D", 5)]
CPU_HEAD = [builtin("CONV_2D", 0), builtin("CONV_2D", 1), builtin("CEIL", 2)]
XNNPACK_TAIL = kernels("Ceiling (NC)", IGEMM, IGEMM)


@pytest.mark.parametrize(
    ("rows", "taken"),
    [
        (gpu_convolutions(3) + CPU_TAIL, 1000),
        (gpu_convolutions(3) + XNNPACK_TAIL, 1000),
        ([*gpu_convolutions(3), ("TfLiteXNNPackDelegate", 1, "[t5]:7")], 1000),
        ([(GPU, 3, "[t2]:6"), *CPU_TAIL], "runs"),
        ([(GPU, 3, "[t2]:6"), *XNNPACK_TAIL], "runs"),
        ([(GPU, 3, "[t2]:6"), ("TfLiteXNNPackDelegate", 1, "[t5]:7")], "runs"),
    ],
)
def test_a_partition_that_was_not_kept_is_not_refused(measure, saved, tmp_path, rows, taken):
    model = layers(tmp_path, "3 3 3 CEIL 3 3")
    devices, stderr = measure(model, "--import", saved(as_text(rows)), "--devices", "GPU")
    assert verdicts(devices["GPU"], 6) == [taken] * 3 + ["refused", "unknown", "unknown"]
    assert "rules decide on 2 ops" in stderr


@pytest.mark.parametrize("head", [CPU_HEAD, kernels(IGEMM, IGEMM, "Ceiling (NC)")])
def test_the_kept_partition_may_come_last(measure, saved, tmp_path, head):
    profile = saved(as_text(head + gpu_convolutions(3)))
    devices, _ = measure(
        layers(tmp_path, "3 3 CEIL 3 3 3"), "--import", profile, "--devices", "GPU"
    )
    assert verdicts(devices["GPU"], 6) == ["unknown", "unknown", "refused", 1000, 1000, 1000]


def test_an_op_like_another_shares_its_verdict(measure, saved, tmp_path):
    rows = [*kernels("abs 0 -> neg 1"), builtin("CEIL", 2), builtin("ABS", 3), builtin("CEIL", 4)]
    model = layers(tmp_path, "ABS NEG CEIL ABS CEIL")
    devices, _ = measure(model, "--import", saved(as_text(rows)), "--devices", "GPU")
    assert verdicts(devices["GPU"], 5) == [500, 500, "refused", "runs", "refused"]


def test_the_cpu_gets_only_its_own_rows_of_a_gpu_profile(measure, saved, tmp_path):
    profile = saved(as_text(gpu_convolutions(3) + XNNPACK_TAIL))
    devices, _ = measure(layers(tmp_path, "3 3 3 CEIL 3 3"), "--import", profile)
    assert times(devices["CPU"]) == [None] * 3 + [1000] * 3


def test_a_partition_of_unknown_extent_decides_nothing(measure, saved, tmp_path):
    rows = [("LITERT_CL", 3, "[Builtin]:6"), *XNNPACK_TAIL]
    model = layers(tmp_path, "3 3 3 CEIL 3 3")
    assert measure(model, "--import", saved(as_text(rows)), "--devices", "GPU")[0]["GPU"].ops == []


@pytest.mark.parametrize(
    "content",
    [
        as_text(kernels("Abs (NC)", "Negate (NC)", "Abs (NC)")),
        "Though GPU delegate is explicitly applied, the model graph will not be executed by the "
        f"delegate.\n{as_text()}",
    ],
    ids=["xnnpack", "log"],
)
def test_a_run_on_the_cpu_alone_says_nothing_of_the_gpu(command, model, output, saved, content):
    result = command("measure", model, "-o", output, "--import", saved(content), "--devices", "GPU")
    assert (result.exit_code, output.exists()) == (2, False)
    assert "says nothing of the GPU" in result.stderr


WINOGRAD = ["winograd_4x4_to_36", "convolution_winograd_4x4_6x6", "winograd_36_to_4x4"]


@pytest.mark.parametrize(
    ("kinds", "tags", "expected"),
    [
        ("3 3 1", [*WINOGRAD, *WINOGRAD, "convolution_2d"], [3, 3, 1]),
        (
            "3 RELU 3",
            [*WINOGRAD[:2], "winograd_36_to_4x4 0 -> relu 1", "convolution_2d 2"],
            [3, 0, 1],
        ),
        ("3 ADD RELU", ["convolution_2d 0 -> add 1 -> relu 2"], [1, 0, 0]),
        (
            "dw 3",
            ["depthwise_conv3x3", "bhwc_tensor_to_conv_weights 1", "convolution_dynamic 1"],
            [1, 2],
        ),
    ],
)
def test_an_op_gets_all_its_gpu_kernels(measure, saved, tmp_path, kinds, tags, expected):
    profile = saved(as_csv(kernels(*tags)))
    devices, stderr = measure(layers(tmp_path, kinds), "--import", profile, "--devices", "GPU")
    assert times(devices["GPU"]) == [1000 * ms for ms in expected]
    assert "not tied" not in stderr


@pytest.mark.parametrize(
    ("kinds", "tag"),
    [
        ("dw 1", "dw_conv2d->conv1x1"),
        ("dw RELU 1 RELU", "dw_conv2d->conv1x1 -> relu 3"),
        ("3 HARD_SWISH 1 1 ADD", "conv2d->conv1x1->conv1x1->add"),
    ],
)
def test_fused_convolutions_share_their_kernel(measure, saved, tmp_path, kinds, tag):
    profile = saved(as_text(kernels(tag, ("convolution_2d 9", 5))))
    model = layers(tmp_path, f"{kinds} 3")
    *fused, last = times(measure(model, "--import", profile, "--devices", "GPU")[0]["GPU"])
    assert (sum(fused), last) == pytest.approx((1000, 5000), abs=0.01)
    assert [us > 0 for us in fused] == [not kind.isupper() for kind in kinds.split()]


@pytest.mark.parametrize(
    ("line", "threads"),
    [
        ("INFO: Num threads: [4]", 4),
        ("#threads used for CPU inference: [2]", 2),
        ("Num threads: [-1]", 1),
        ("", None),
    ],
)
def test_a_log_states_its_threads(measure, model, saved, line, threads):
    assert measure(model, "--import", saved(f"{line}\n{as_text()}"))[0]["CPU"].threads == threads


def resaved(text, split=",", comma=False, fraction=False, banner=None, **dialect):
    """As a spreadsheet writes it: cells trimmed, rows padded to one width, numbers in its style."""

    def cell(value):
        value = value.strip()
        try:
            number = float(value.removesuffix("%"))
        except ValueError:
            return banner if banner and value.startswith("=") else value
        if value.endswith("%"):
            value = f"{number / 100:.2E}" if fraction else f"{number:.2f}\xa0%" if comma else value
        return value.replace(".", ",") if comma else value

    rows = [[cell(value) for value in line.split(split)] for line in text.splitlines()]
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(row + [""] * (11 - len(row)) for row in rows)
    return "\ufeff" + out.getvalue()


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"quoting": csv.QUOTE_ALL},
        {"fraction": True},
        {"comma": True},
        {"comma": True, "delimiter": ";"},
        {"comma": True, "delimiter": ";", "quoting": csv.QUOTE_ALL, "fraction": True},
        {"comma": True, "delimiter": "\t"},
        {"split": ";", "delimiter": ";"},
        {"split": ";"},
        {"banner": "#NAME?"},
        {"banner": "Err:510", "lineterminator": "\r"},
    ],
    ids=str,
)
@pytest.mark.parametrize("written", [as_csv, as_text])
def test_a_profile_saved_by_a_spreadsheet_is_read_rightly_or_refused(
    saved, tmp_path, written, style
):
    model = read_model(chain(tmp_path, "ABS", "NEG", "ABS", names=['a;b, "c"', "c", "d"]))
    rows = [("ABS", 0.25, '[a;b, "c"]:0'), *kernels(("Negate (NC, F32)", 1.5)), ROWS[2]]

    def outcome(text):
        try:
            return times(import_profile(model, saved(text), "CPU").devices["CPU"])
        except InputError as error:
            return (
                "refused" if re.search("a spreadsheet .* the original file", str(error)) else error
            )

    assert outcome(written(rows)) == TIMES
    split = "\t" if written is as_text else ","
    assert outcome(resaved(written(rows), **{"split": split} | style)) in (TIMES, "refused")


@pytest.mark.parametrize(
    ("old", "new"), [("0.25", "0,25"), (" 7.000", " 7,000"), ("===== Run Order =====", "#NAME?")]
)
def test_a_decimal_comma_or_a_lost_banner_names_the_spreadsheet(model, saved, old, new):
    with pytest.raises(InputError, match="a spreadsheet has saved it again"):
        import_profile(read_model(model), saved(as_text().replace(old, new)), "CPU")


def test_thousands_of_untied_rows_are_one_warning(measure, model, saved):
    _, stderr = measure(model, "--import", saved(as_text(ROWS + kernels(*["Odd (NC)"] * 3000))))
    assert stderr.count("\n") == 1
    assert "3,000 rows" in stderr
