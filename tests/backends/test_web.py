"""Deployed files on the real LiteRT.js, loaded by the JavaScript that their plans print."""

import numpy as np
import pytest

import tac_opt
from tac_opt.backends.app_code import app_lines
from tac_opt.backends.web import load_failures, web_warnings
from tac_opt.model import Model, Signature, Tensor
from tac_opt.runtime.true_shapes import read_sized_model
from tac_opt.schemas.fleet import Ask
from testkit.graphs import Graph, convolutions, save
from testkit.litert_js import PageError, chromium, visit
from testkit.stock import invoke, load
from tests.resources import real_model, require_litert_js

pytestmark = pytest.mark.slow

WEB = {"runtime": "web", "profile": "pixel-9", "overrides": {"CPU.op_cost_scale": 1e6}}
X = np.float32([[1, -2, 3, 0.5]])


@pytest.fixture(scope="module")
def browser():
    require_litert_js()
    with chromium() as launched:
        yield launched


def deployed(model, name="fast.tflite", **settings):
    """The printed code, and the file."""
    plan = tac_opt.solve(model, deploy=model.parent / name, **WEB | settings)
    return plan.deploy.snippets["JavaScript"], model.parent / name


def printed(model, *accelerators, threads=1, in_float32=True):
    """The same for a file that no plan has seen."""
    ask = Ask(profile="", runtime="web", accelerators=[*accelerators, "CPU"], threads=threads)
    return app_lines(model.name, [ask], in_float32)["JavaScript"], model


def right_visit(browser, app, model, x, **page):
    """Its outputs are those of the stock interpreter on `model`."""
    seen = visit(browser, *app, [(None, {"input0": x})], **page)
    for found, wanted in zip(seen.outputs[0].values(), invoke(load(model), [x]), strict=True):
        assert wanted.any()
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)
    return seen


def shuffled(folder):
    """As stored, the GPU refuses its tensors of rank 5."""
    graph = Graph()
    x = graph.conv(graph.input((1, 4, 4, 8)), 8)
    x = graph.op("RESHAPE", x, graph.ints(1, 4, 4, 2, 4), shape=(1, 4, 4, 2, 4))
    x = graph.op("TRANSPOSE", x, graph.ints(0, 1, 2, 4, 3), shape=(1, 4, 4, 4, 2))
    graph.conv(graph.op("RESHAPE", x, graph.ints(1, 4, 4, 8), shape=(1, 4, 4, 8)), 4)
    return graph.save(folder), graph.random.normal(size=(1, 4, 4, 8)).astype("f4")


@pytest.mark.parametrize(("lacks", "build"), [((), "jspi"), (("jspi",), "")])
def test_a_deployed_file_is_whole_and_right_with_and_without_jspi(browser, tmp_path, lacks, build):
    model, x = shuffled(tmp_path)
    seen = right_visit(browser, deployed(model, 'a "#?%.tflite'), model, x, lacks=lacks)
    assert (seen.is_whole, seen.build, seen.precision) == (True, build, "fp32")


@pytest.mark.parametrize(("lacks", "accelerator"), [((), "webgpu"), (("jspi",), "wasm")])
def test_its_input_is_split_or_on_the_cpu(browser, tmp_path, lacks, accelerator):
    model, x = shuffled(tmp_path)
    seen = right_visit(browser, printed(model, "GPU"), model, x, lacks=lacks)
    assert (seen.is_whole, seen.accelerator) == (False, accelerator)


@pytest.mark.parametrize("lacks", [("webgpu", "jspi"), ("adapter",)])
def test_a_browser_without_a_gpu_takes_the_cpu(browser, tmp_path, lacks):
    model, x = shuffled(tmp_path)
    assert right_visit(browser, deployed(model), model, x, lacks=lacks).accelerator == "wasm"


def test_a_plan_that_cannot_be_whole_asks_for_the_cpu(browser, tmp_path):
    model, x = shuffled(tmp_path)
    app = deployed(model, pins=["index:0=CPU"])
    assert right_visit(browser, app, model, x).accelerator == "wasm"


@pytest.mark.parametrize(("is_isolated", "wanted"), [(True, ("threaded", 2)), (False, ("", 1))])
def test_the_cpu_gets_its_threads_where_a_page_may_have_any(browser, tmp_path, is_isolated, wanted):
    model, x = shuffled(tmp_path)
    seen = right_visit(browser, printed(model, threads=2), model, x, is_isolated=is_isolated)
    assert (seen.build, seen.threads) == wanted


def test_float16_is_asked_only_of_a_device_that_has_it(browser, tmp_path):
    model = convolutions(tmp_path, 1, (1, 28, 28, 128))  # large enough for Winograd's kernels
    x = np.random.default_rng(0).normal(size=(1, 28, 28, 128)).astype("f4")
    code, _ = app = printed(model, "GPU", in_float32=False)
    assert right_visit(browser, app, model, x).precision == "fp32"
    # Chromium's software GPU lacks it, so this shows what the condition is for.
    forced = code.replace('"shader-f16"', '"core-features-and-limits"')
    seen = visit(browser, forced, model, [(None, {"input0": x})])
    assert seen.precision == "fp16"
    assert abs(seen.outputs[0]["conv_2d0"] - invoke(load(model), [x])[0]).max() > 1


@pytest.mark.parametrize(("lacks", "accelerator"), [((), "webgpu"), (("jspi",), "wasm")])
def test_a_quantized_output_needs_jspi_on_the_gpu(browser, tmp_path, lacks, accelerator):
    graph = Graph()
    graph.op("QUANTIZE", graph.op("ABS", graph.input(X.shape)), dtype="uint8")
    model = graph.save(tmp_path)
    seen = right_visit(browser, printed(model, "GPU"), model, X, lacks=lacks)
    assert seen.accelerator == accelerator
    assert ["JSPI" in warning for warning in web_warnings(read_sized_model(model), True)] == [True]
    assert not web_warnings(read_sized_model(model), False)


def test_each_signature_runs_on_integers_without_jspi(browser, tmp_path):
    graphs, entries, tables = [], [], []
    for number, key in enumerate(["short", "long"]):
        graph = Graph(key, seed=number)
        ids, table = graph.input([2 + number], "int32", f"{key}_ids"), graph.weights((9, 8))
        rows = graph.op("GATHER", table, ids, shape=(2 + number, 8), axis=0, name=key)
        graphs.append(graph.finish())
        entries.append(Signature(key, number, {"ids": ids}, {"rows": rows}))
        tables.append(table.values())
    picks = [np.int32([7, 1]), np.int32([3, 8, 0])]
    calls = [(entry.key, {"ids": ids}) for entry, ids in zip(entries, picks, strict=True)]
    seen = visit(browser, *deployed(save(Model(graphs, entries), tmp_path)), calls, ("jspi",))
    assert seen.is_whole
    for outputs, table, ids in zip(seen.outputs, tables, picks, strict=True):
        np.testing.assert_array_equal(outputs["rows"], table[ids])


def with_int64(graph, x):
    return [graph.op("CAST", x, dtype="int64")]


def with_one_name(graph, x):
    return [graph.op("ABS", x, name="y"), graph.op("NEG", x, name="y")]


def with_a_variable(graph, x):
    return [graph.op("ADD", x, Tensor("state", "float32", x.shape, is_variable=True))]


def with_its_input(graph, x):
    return [graph.op("ABS", x), x]


def with_a_computed_size(graph, x):
    flat = graph.op("RESHAPE", x, graph.ints(4), shape=[4])
    places = graph.op("WHERE", flat, dtype="int64", shape=[1, 1])
    y = graph.op("CAST", places, dtype="int32")
    places.shape_signature = y.shape_signature = (-1, 1)
    return [y]


@pytest.mark.parametrize(
    ("build", "warning", "error"),
    [
        (with_int64, "cast0 (int64)", "INT64 is not supported"),
        (with_one_name, "share a name: y", "was not found"),
        (with_a_variable, "variable tensor", "Variable tensors not yet supported"),
        (with_its_input, "also an output: input0", None),
        (with_a_computed_size, "sized in a run: cast2", None),
    ],
)
def test_what_gets_a_warning_really_fails(browser, tmp_path, build, warning, error):
    graph = Graph()
    model = graph.save(tmp_path, *build(graph, graph.input(X.shape)))
    assert [warning in each for each in web_warnings(read_sized_model(model), False)] == [True]
    run = [browser, *printed(model), [(None, {"input0": X})]]
    if error:
        with pytest.raises(PageError, match=error):
            visit(*run)
    else:
        found, wanted = visit(*run).outputs[0].values(), invoke(load(model), [X])
        assert not any(map(np.array_equal, found, wanted))


def test_an_output_of_two_names_loses_the_first(browser, tmp_path):
    graph = Graph()
    y = graph.op("ABS", x := graph.input(X.shape))
    model = Model([graph.finish(y, y)], [Signature("key", 0, {"x": x}, {"a": y, "b": y})])
    assert [failure.endswith("omits a") for failure in load_failures(model)] == [True]
    seen = visit(browser, *printed(save(model, tmp_path)), [("key", {"x": X})])
    assert list(seen.outputs[0]) == ["b"]


def test_a_detector_needs_the_shapes_of_its_outputs(browser, tmp_path):
    path = real_model("ssd_mobilenet_v1_uint8")
    model = read_sized_model(path)
    (image,), outputs = model.subgraphs[0].inputs, model.subgraphs[0].outputs
    calls = [(None, {image.name: np.zeros(image.shape, np.uint8)})]
    assert ["shapes" in failure for failure in load_failures(model)] == [True]
    with pytest.raises(PageError, match="TypeError"):
        visit(browser, *printed(path), calls)
    for tensor, shape in zip(outputs, [(1, 10, 4), (1, 10), (1, 10), (1,)], strict=True):
        tensor.shape = shape
    assert not any(load_failures(model))
    assert visit(browser, *printed(save(model, tmp_path)), calls).outputs[0][outputs[3].name] == 10


def test_an_open_size_of_a_current_converter_needs_an_input_shape(browser, tmp_path):
    graph = Graph()
    y = graph.op("ABS", x := graph.input(X.shape))
    x.shape_signature, x.has_rank = y.shape_signature, y.has_rank = (-1, 4), True
    model = graph.save(tmp_path)
    assert ["--input-shape" in each for each in load_failures(read_sized_model(model))] == [True]
    with pytest.raises(PageError, match="does not match"):
        visit(browser, *printed(model), [(None, {"input0": X})])
    app = deployed(model, input_shapes={"input0": X.shape})
    assert not web_warnings(read_sized_model(app[1]), True)
    assert right_visit(browser, app, model, X).is_whole


def test_an_open_size_of_an_older_one_stays_as_stored(browser, tmp_path):
    graph = Graph()
    y = graph.op("ABS", x := graph.input(X.shape))
    x.shape_signature = y.shape_signature = (-1, 4)
    model = graph.save(tmp_path)
    assert ["stored sizes" in each for each in web_warnings(read_sized_model(model), False)] == [
        True
    ]
    with pytest.raises(PageError, match="does not match"):
        visit(browser, *printed(model), [(None, {"input0": X.repeat(3, 0)})])


def at_stored_indices(graph, x):
    graph.op("GATHER", x, graph.ints(3, 0, 1, 1), shape=(1, 4), axis=1)


def by_a_transposed_constant(graph, x):
    graph.op("BATCH_MATMUL", x, graph.weights((4, 4)), adj_x=False, adj_y=True)


@pytest.mark.parametrize("build", [at_stored_indices, by_a_transposed_constant])
def test_what_only_its_gpu_gets_wrong_is_rewritten(browser, tmp_path, build):
    graph = Graph()
    build(graph, graph.input(X.shape))
    model = graph.save(tmp_path)
    stock = visit(browser, *printed(model, "GPU"), [(None, {"input0": X})])
    (found,), (wanted,) = stock.outputs[0].values(), invoke(load(model), [X])
    assert not (stock.is_whole and np.allclose(found, wanted, atol=1e-4))
    assert right_visit(browser, deployed(model), model, X, lacks=("jspi",)).is_whole


@pytest.mark.parametrize("width", [2, 4])
def test_only_groups_of_four_channels_reach_its_gpu(browser, tmp_path, width):
    graph, shape = Graph(), (1, 4, 4, 2 * width)
    weights = graph.weights((2 * width, 3, 3, width)), graph.weights([2 * width])
    graph.op("CONV_2D", graph.input(shape), *weights, stride_h=1, stride_w=1)
    model, x = graph.save(tmp_path), graph.random.normal(size=shape).astype("f4")
    assert right_visit(browser, deployed(model), model, x).is_whole == (width == 4)


@pytest.mark.parametrize(("kind", "step"), [("DEPTH_TO_SPACE", 1), ("SPACE_TO_DEPTH", -1)])
def test_the_blocks_of_a_batch_move_on_the_cpu(browser, tmp_path, kind, step):
    graph, (before, after) = Graph(), [(2, 2, 3, 8), (2, 4, 6, 2)][::step]
    graph.op(kind, graph.input(before), shape=after, block_size=2)
    model, x = graph.save(tmp_path), graph.random.normal(size=before).astype("f4")
    assert right_visit(browser, deployed(model), model, x).accelerator == "wasm"


def test_a_split_into_one_piece_does_not_hang_the_page(browser, tmp_path):
    graph = Graph()
    x = graph.op("TANH", graph.input((2, 3, 1, 1)))
    y = graph.op("SPLIT", graph.ints(1), x, shape=x.shape, dtype="float32", num_splits=1)
    graph.op("ABS", y)
    model, x = graph.save(tmp_path), graph.random.normal(size=x.shape).astype("f4")
    assert right_visit(browser, deployed(model), model, x, seconds=60).is_whole


def test_only_a_plan_for_the_web_has_its_warnings(tmp_path):
    graph = Graph()
    model = graph.save(tmp_path, *with_int64(graph, graph.input(X.shape)))
    for runtime, count in [("web", 1), ("compiled-model", 0)]:
        plan = tac_opt.solve(model, deploy=tmp_path / "a.tflite", **WEB | {"runtime": runtime})
        assert sum("LiteRT.js" in warning for warning in plan.warnings) == count
