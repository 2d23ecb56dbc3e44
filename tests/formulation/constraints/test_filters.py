import subprocess
import sys

import pytest
from google.protobuf import text_format

import tac_opt
from scripts.generate_proto import generate
from tac_opt.formulation.constraints import tac_filter_pb2
from tac_opt.model import Model, Signature
from testkit.graphs import Graph, chain, save
from tests.resources import ROOT

NAMES = ["net/a1", "net/b2", "other;net/c", "head"]


@pytest.fixture
def model(tmp_path):
    return chain(tmp_path, "ABS", "ABS", "ABS", "ABS", names=NAMES)


def solve(model, text="", **settings):
    path = model.with_name("f.pbtxt")
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return tac_opt.solve(model, profile="tac", rewrites=False, filters=path, **settings)


def op_filter(pattern, rest=""):
    return f'tac_filters {{ op_filter {{ op_name_pattern: "{pattern}" {rest} }} }}\n'


def function_filter(pattern, kind):
    fields = f'function_name_pattern: "{pattern}" filter_type: {kind}_TARGET_ANNOTATION'
    return f"tac_filters {{ function_filter {{ {fields} }} }}\n"


def devices(plan):
    return "".join(op.device[0] for op in plan.ops)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "GGGG"),
        (op_filter("[[:digit:]]"), "CCGG"),
        (op_filter("net", "match_type: INVERT_MATCH"), "GGGC"),
        (function_filter("main", "SKIP"), "CCCC"),
        (function_filter("ai", "INCLUDE") + function_filter(".*", "SKIP"), "GGGG"),
        (function_filter("", "SKIP") + function_filter("", "INCLUDE") + op_filter("b2"), "GCGG"),
        (op_filter("a1") + op_filter(".", "device_type: OTHER"), "CGGG"),
    ],
)
def test_filters_decide_devices(model, text, expected):
    assert devices(solve(model, text)) == expected


def test_binary_bom_and_crlf_files_equal_clean_text(model):
    text = op_filter("b2", 'tag: "t"')
    binary = text_format.Parse(text, tac_filter_pb2.TacFilters()).SerializeToString()
    assert binary == b"\n\x09\n\x07\n\x02b2\x22\x01t"  # upstream's field numbers
    messy = ("\ufeff\n# note\n" + text).replace("\n", "\r\n")
    assert (
        solve(model, binary)
        == solve(model, messy)
        == solve(model, messy.replace("\n", ""))
        == solve(model, text)
    )


def test_other_overrides_the_prices(model):
    costly = {"GPU.launch_cost": 1e9}
    assert devices(solve(model, overrides=costly)) == "CCCC"
    assert devices(solve(model, op_filter("a1", "device_type: OTHER"), overrides=costly)) == "GGGG"


def test_warnings(model):
    text = op_filter("nowhere") + op_filter("^other") + op_filter("/c", "device_type: OTHER")
    warnings = "\n".join(solve(model, text).warnings)
    assert "filter 1 ('nowhere') selects nothing" in warnings
    assert "filter 2 ('^other') matched inside a joined name" in warnings
    assert "a CPU filter wins for 1 op" in warnings


def test_a_pattern_that_upstream_misreads_works_and_is_warned_of_once(model, command):
    text = "# op_name_pattern { \\d\n" + op_filter("head", 'tag: "}_name_pattern{"')
    text += 'tac_filters <\n op_filter {\n op_name_pattern: "a\\\\d" } >\n' + op_filter(r"a\\d")
    text += "tac_filters: [{ op_filter { op_name_pattern: '(?i)B2' } },\n"
    text += "{ function_filter { filter_type: INCLUDE_TARGET_ANNOTATION } }]"
    plan, path = solve(model, text), model.with_name("f.pbtxt")
    assert devices(plan) == "CCGC"
    expected = [(5, 2, r"read \d that"), (7, 4, "read (?i) that"), (8, 5, "empty pattern")]
    for warning, (line, number, culprit) in zip(plan.warnings, expected, strict=True):
        assert warning.startswith(f"{path}:{line}: filter {number}: ")
        assert culprit in warning
    for name in ("solve", "ops"):
        assert r"read \d that" in command(name, model, "--filters", path).stderr


def test_a_binary_file_is_warned_of_without_a_line_and_a_pin_not_at_all(model):
    binary = text_format.Parse(op_filter(r"b\\w"), tac_filter_pb2.TacFilters()).SerializeToString()
    (warning,) = solve(model, binary, pins=[r"name:a\d=CPU"]).warnings
    assert "f.pbtxt: filter 1: " in warning


def test_a_function_is_known_by_its_signature_key(tmp_path):
    graphs = [Graph(""), Graph("")]
    for graph in graphs:
        graph.op("ABS", graph.input([10]))
    signatures = [Signature(key, n, {}, {}) for n, key in enumerate(["encode", "decode"])]
    model = save(Model([graph.finish() for graph in graphs], signatures), tmp_path)
    assert devices(solve(model, function_filter("^decode$", "SKIP"))) == "GC"
    assert devices(solve(model, function_filter("fn_0", "SKIP"))) == "CG"
    assert devices(solve(model, function_filter("main", "SKIP"))) == "GG"


def test_custom_options_split_functions_but_not_partitions(model):
    options = 'device_type: OTHER custom_options { type_url: "x/my.Options" value: "\\010\\001" }'
    first, second = solve(model, op_filter("a1|b2", options)).functions
    assert (first.ops, second.ops, first.partition) == ([0, 1], [2, 3], second.partition)
    assert (first.custom_options.value, second.custom_options) == (b"\x08\x01", None)


def test_text_options_need_a_descriptor_set(model, tmp_path):
    text = "\n" + op_filter(
        "a1", "device_type: OTHER custom_options { [type.googleapis.com/my.Options] { level: 1 } }"
    )
    with pytest.raises(tac_opt.InputError, match=r"f\.pbtxt:2.*my\.Options.*--descriptor-set"):
        solve(model, text)
    (tmp_path / "my.proto").write_text(
        'syntax="proto3"; package my; message Options {int32 level=1;}'
    )
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "-omy.desc", "my.proto"]
    subprocess.run(protoc, cwd=tmp_path, check=True)
    plan = solve(model, text, descriptor_set=tmp_path / "my.desc")
    assert plan.functions[0].custom_options.value == b"\x08\x01"


@pytest.mark.parametrize(
    ("pin", "expected"),
    [
        ("type:abs=cpu", "CCCC"),
        ("name:^net/=CPU", "CCGG"),
        ("index:1=CPU", "GCGG"),
        ("index:0:2-3=CPU", "GGCC"),
    ],
)
def test_pins(model, pin, expected):
    assert devices(solve(model, pins=[pin])) == expected


def test_a_conflict_names_only_the_rules_at_fault(model):
    with pytest.raises(tac_opt.InfeasibleError) as error:
        solve(
            model,
            op_filter("head", 'tag: "bystander"') + op_filter("b2", 'tag: "mine"'),
            pins=["index:1=GPU"],
        )
    assert "op 1 ABS 'net/b2': filter 2 (mine) wants it on the CPU and pin index:1=GPU" in str(
        error.value
    )
    assert "bystander" not in str(error.value)


def test_other_on_a_refused_op_says_why(tmp_path):
    with pytest.raises(tac_opt.InfeasibleError, match="GPU refuses it: no NEG kernel"):
        solve(chain(tmp_path, "NEG"), op_filter(".", "device_type: OTHER"))


def test_a_cap_conflict_names_two_ops_and_what_separates_them(tmp_path):
    model = chain(tmp_path, "ABS", "ABS", "ABS", "NEG", "ABS", "ABS", "ABS")
    with pytest.raises(tac_opt.InfeasibleError) as error:
        solve(model, op_filter("abs", "device_type: OTHER"), max_partitions=1)
    message = str(error.value)
    assert message.count("wants op") == 2
    assert "the GPU may have 1 partition" in message
    assert "op 3 NEG 'neg3' lies between them" in message


def test_the_generated_code_is_current(tmp_path):
    generate(tmp_path)
    for fresh in (tmp_path / "tac_filter_pb2.py", tmp_path / "tac_filter_pb2.pyi"):
        assert (
            fresh.read_text() == (ROOT / "tac_opt/formulation/constraints" / fresh.name).read_text()
        )
