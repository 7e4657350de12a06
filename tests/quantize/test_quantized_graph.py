"""A `QuantizedGraph` holds every decision, and the written ONNX only spells them out."""

from itertools import pairwise

import numpy as np
import onnx
import pytest

from graphs import all_stored, build, normal, residual_net, stored, weight
from planted import uneven_net
from quantline.export.qdq import OnnxExporter
from stages import cached_stages, frozen, stages_of


def graph_and_file(job):
    with stages_of(job) as run:
        return run.quantized.graph(), onnx.load(job.quantized)


def operands(model, name):
    """The constant inputs of the DequantizeLinear behind each input of a node."""
    constants, producers = stored(model), {node.output[0]: node for node in model.graph.node}
    (node,) = (node for node in model.graph.node if node.name == name)
    assert {producers[value].op_type for value in node.input} == {"DequantizeLinear"}
    return [[constants.get(part) for part in producers[value].input] for value in node.input]


def assert_written_exactly(graph, model, name):
    (_, *grid), (integers, scale, zero_point), (bias, bias_scale, _) = operands(model, name)
    decided = graph.weights[name]
    if integers.shape[1] == 4 and name == "stem":  # a colour image gets a channel of zeros
        assert not integers[:, 3].any()
        integers = integers[:, :3]
    rows = np.moveaxis(integers, 1, -1).reshape(len(integers), -1)  # channels are summed last
    for written, wanted in (
        (rows, decided.rows),
        (scale, decided.scale),
        (bias, decided.integer_bias.values),
        (bias_scale, decided.integer_bias.scale),
    ):
        np.testing.assert_array_equal(written, wanted, strict=True)
    assert not zero_point.any()
    (source,) = (node.inputs[0].name for node in graph.model.graph if node.name == name)
    assert grid == [graph.plan.tensors[source].scale, graph.plan.tensors[source].zero_point]


@pytest.mark.parametrize("target", ["arm", "tflite", "ryzenai"])
def test_the_file_holds_the_graphs_integers_scales_and_biases(project, target):
    job = project(residual_net(), count=8, target=target, run_on_bpu="Conv;Gemm")
    graph, model = graph_and_file(job)
    assert graph.weights.keys() == {"stem", "inner", "last", "y"}
    for name in graph.weights:
        assert_written_exactly(graph, model, name)
    bias_type = graph.weights["inner"].integer_bias.values.dtype
    assert bias_type == (np.int8 if target == "ryzenai" else np.int32)


@pytest.mark.parametrize("target", ["arm", "ryzenai"])
def test_a_scale_that_a_bias_coarsens_is_already_coarse_in_the_graph(project, target):
    w, b = weight(8, 16, 1, 1) * np.float32(1e-7), 10 + normal(8)
    text = "(float[1, 16, 4, 4] x) => (float[1, 8, 4, 4] y) { y = Conv(x, w, b) }"
    graph, model = graph_and_file(
        project(build(text, w=w, b=b), count=8, target=target, run_on_bpu="y")
    )
    assert_written_exactly(graph, model, "y")
    decided = graph.weights["y"]
    assert decided.scale.min() > 20 * np.abs(w).max() / 127
    step = float(decided.integer_bias.scale.max())
    np.testing.assert_allclose(decided.real_bias(), b, atol=step / 2 + 1e-5)


def nested_net():
    """A Loop in one branch of an If. Three of its products have the same name."""
    model = build(
        """(float[4, 32] x, bool flag) => (float[4, 32] y) {
            [product] start = MatMul(x, w0)
            y = If(flag) <
                then_branch = a () => (float[4, 32] looped) {
                    [loop] looped = Loop(turns, , start) <
                        body = b (int64 i, bool go, float[4, 32] state)
                        => (bool on, float[4, 32] next) {
                        on = Identity(go)
                        [product] turned = MatMul(state, w1)
                        next = Tanh(turned)
                    }>
                },
                else_branch = c () => (float[4, 32] once) { [product] once = MatMul(start, w2) }
            >
        }""",
        **{f"w{n}": weight(32, 32, seed=n) for n in range(3)},
        turns=np.int64(2),
    )
    return model, lambda seed: {"x": normal(4, 32, seed=seed), "flag": np.array(seed % 2 == 0)}


@pytest.mark.parametrize(
    "keys", [{"target": "arm"}, {"target": "cpu", "activation_dtype": "int16"}]
)
def test_nodes_and_weights_in_nested_bodies_have_scoped_ids(project, keys):
    job = project(*nested_net(), count=8, **keys)
    graph, model = graph_and_file(job)
    inner = {i.rpartition("::")[0]: i for i in graph.weights if i != "product"}
    sources = {"y::then_branch::loop::body": "w1", "y::else_branch": "w2"}
    assert inner.keys() == sources.keys()
    assert graph.plan.nodes["y::then_branch::loop"].op_type == "Loop"
    written = [array for array in all_stored(model) if array.dtype == np.int8]
    for scope, source in sources.items():
        node, decided = graph.plan.nodes[inner[scope]], graph.weights[inner[scope]]
        assert (node.op_type, node.precision) == ("MatMul", keys.get("activation_dtype", "int8"))
        error = np.abs(decided.real_rows() - stored(job.model)[source].T)
        assert (error <= 0.501 * decided.scale[:, None]).all()
        assert any(np.array_equal(array, decided.rows.T) for array in written)
    assert job.sqnr() > 25


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (lambda: [residual_net()], {"target": "ryzenai"}),
        (lambda: [residual_net()], {"target": "cpu", "activation_dtype": "int16"}),
        (nested_net, {"target": "arm"}),
    ],
    ids=["byte biases", "a raised opset", "bodies"],
)
def test_exporting_leaves_the_graph_as_it_was(project, make, keys):
    job = project(*make(), count=8, **keys)
    job.convert(until="quantize")
    with stages_of(job) as run:
        graph = run.quantized.graph()
        assert run.times["quantize"].cached  # so this graph has never been exported
    before, exporter = frozen(graph), OnnxExporter()
    first, second = (exporter.export(graph).model for _ in range(2))
    assert frozen(graph) == before
    assert frozen(first) == frozen(second)
    assert frozen(first) != before["model"]


@pytest.mark.parametrize(
    "keys",
    [
        {"target": "arm", "effort": "default"},
        {"target": "ryzenai", "output_dtype": "int8"},
        {"target": "arm", "precision": "fp16"},
    ],
    ids=["equalization", "byte biases", "fp16"],
)
def test_a_graph_rebuilt_from_its_plan_gives_the_same_report(project, keys):
    job = project(uneven_net(), **keys)
    job.convert(until="quantize")
    resumed = job.convert().report
    job.configure(working_dir="other")
    direct = job.convert().report
    assert ("quantize" in cached_stages(resumed), cached_stages(direct)) == (True, set())
    figures = {"verdict", "outputs", "nodes", "tensors", "findings", "integer_mac_share", "sizes"}
    assert resumed.model_dump(include=figures) == direct.model_dump(include=figures)
    assert any(node.sqnr_db for node in resumed.nodes)
    assert bool(job.read("plan")["choices"]["equalized"]) == ("precision" not in keys)


def test_a_float_format_plans_the_nodes_in_bodies_too(project):
    job = project(*nested_net(), count=8, precision="fp16")
    nodes = graph_and_file(job)[0].plan.nodes
    products = {i: node.precision for i, node in nodes.items() if node.op_type == "MatMul"}
    scopes = {i.rpartition("::")[0] for i in products}
    assert scopes == {"", "y::then_branch::loop::body", "y::else_branch"}
    assert set(products.values()) == {"float16"}


def test_a_search_writes_the_same_bytes_as_a_replay_of_its_plan(project, tmp_path):
    """The search calibrates with all tensors equalized, and then keeps only the very uneven."""
    body = "".join(f" c{n} = Conv(r{n}, w{n}) r{n + 1} = Relu(c{n})" for n in range(6))
    spreads = [np.geomspace(1, top, 16, dtype=np.float32) for top in (1, 4, 300, 4, 300, 4, 1)]
    weights = {
        f"w{n}": weight(16, 16, 1, 1, seed=n) * (after[:, None] / before)[:, :, None, None]
        for n, (before, after) in enumerate(pairwise(spreads))
    }
    shape = "float[1, 16, 12, 12]"
    model = build(f"({shape} r0) => ({shape} r6) {{{body}}}", **weights)
    job = project(model, target="arm", effort="default", min_sqnr_db=28)
    job.convert(until="quantize")
    searched = job.quantized.read_bytes()
    assert job.read("plan")["choices"]["equalized"]
    (job.output / "model_plan.json").rename(tmp_path / "saved.json")
    job.convert(overrides=["plan=saved.json", "effort="], until="quantize")
    assert job.quantized.read_bytes() == searched
