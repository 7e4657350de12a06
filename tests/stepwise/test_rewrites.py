"""Rewrites that make a single step cheaper must keep its results."""

import numpy as np
import onnx
import pytest

from graphs import build, normal, operators, run, sqnr, weight

SIZES = """sizes = Shape(x)
    b = Gather(sizes, n0) t = Gather(sizes, n1)
    batch = Unsqueeze(b, v0) tokens = Unsqueeze(t, v0)"""
PRODUCT = "rows = Reshape(x, by16) product = Gemm<{}>(rows, w, bias)"


def reshaping(nodes, rank):
    axes = ", ".join("ABCD"[:rank])
    return build(
        f"(float[N, T, 16] x) => (float[{axes}] y) {{ {SIZES} {nodes} }}",
        n0=np.int64(0),
        n1=np.int64(1),
        v0=[0],
        v2=[2],
        v16=[16],
        rest=[-1],
        heads=[4, 4],
        by16=[-1, 16],
        w=weight(16, 16),
        bias=normal(16),
    )


def reshaped(source, sizes):
    return f" shape = Concat<axis = 0>({sizes}) y = Reshape({source}, shape)"


@pytest.mark.parametrize(
    ("nodes", "rank", "gone"),
    [
        (reshaped("x", "batch, tokens, heads"), 4, {"Shape"}),
        ("front = Slice(sizes, v0, v2)" + reshaped("x", "front, heads"), 4, {"Shape"}),
        (reshaped("x", "tokens, batch, heads"), 4, set()),
        (reshaped("x", "tokens, rest"), 2, set()),
        (PRODUCT.format("transB = 0") + reshaped("product", "batch, tokens, v16"), 3, {"Reshape"}),
        (PRODUCT.format("transB = 1") + reshaped("product", "batch, tokens, rest"), 3, {"Reshape"}),
        (PRODUCT.format("transB = 0") + reshaped("product", "tokens, batch, v16"), 3, set()),
        (PRODUCT.format("alpha = 2.0") + reshaped("product", "batch, tokens, v16"), 3, set()),
        (PRODUCT.format("beta = 0.5") + reshaped("product", "batch, tokens, v16"), 3, set()),
    ],
)
def test_simpler_reshapes_hold_for_sizes_that_no_sample_had(project, nodes, rank, gone):
    # With equal sizes in the samples, a mix-up of the two axes would pass the tool's own check.
    job = project(reshaping(nodes, rank), lambda seed: {"x": normal(1, 1, 16, seed=seed)}, 2)
    job.convert(until="prepare")
    onnx.checker.check_model(job.optimized, full_check=True)
    assert gone.isdisjoint(operators(job.optimized))
    for feed in ({"x": normal(*shape, 16)} for shape in ((1, 1), (2, 3), (5, 2))):
        (expected,), (actual,) = run(job.model, feed), run(job.optimized, feed)
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("channels", "attributes", "target", "rank"),
    [
        (64, "pads = [2, 1], strides = [2], kernel_shape = [3]", "cpu", 4),
        (65, "pads = [2, 2], dilations = [2]", "cpu", 4),
        (65, 'auto_pad = "SAME_UPPER"', "cpu", 4),
        (64, "pads = [1, 1]", "arm", 3),
    ],
)
def test_a_short_float_convolution_gets_a_second_axis(project, channels, attributes, target, rank):
    model = build(
        f"(float[1, {channels}, 8] x) => (float[1, 64, T] y) {{ y = Conv<{attributes}>(x, w, b) }}",
        w=weight(64, channels, 3),
        b=normal(64),
    )
    job = project(model, count=2, target=target, exclude="y")
    job.convert(until="quantize")
    graph = onnx.shape_inference.infer_shapes(onnx.load(job.quantized)).graph
    ranks = {v.name: len(v.type.tensor_type.shape.dim) for v in (*graph.input, *graph.value_info)}
    assert [ranks[node.input[0]] for node in graph.node if node.op_type == "Conv"] == [rank]
    assert sqnr(*job.outputs(count=1)) > 100


def test_the_second_axis_stays_between_short_convolutions(project):
    model = build(
        """(float[1, 64, 8] x) => (float[1, 16, 4] y, float[1, 64, 6] r) {
            a = Conv(x, w) r = Relu(a) b = Conv(r, v) y = Relu(b) }""",
        w=weight(64, 64, 3),
        v=weight(16, 64, 3),
    )
    job = project(model, count=2, exclude="Conv")
    job.convert(until="quantize")
    nodes = onnx.load(job.quantized).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    assert [makers[n.input[0]] for n in nodes if n.op_type == "Conv"] == ["Unsqueeze", "Relu"]
    assert sqnr(*job.outputs(count=1)) > 100
