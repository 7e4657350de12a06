"""The layers inside If, Loop and Scan."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphs import all_operators, build, graphs_in, large_tensors, normal, run, weight
from projects import cli
from quantline.graph.control_flow import flattened, nested
from quantline.graph.interpreter import Interpreter
from quantline.graph.segments import split_after
from quantline.graph.standardize import infer_shapes


def loop(operands, goes_on):
    return f"""[owner] y, more = Loop({operands}, x) <body = a (int64 i, bool go, float[4, 32] s)
        => (bool on, float[4, 32] next, float[4, 32] each) {{
        on = {goes_on}
        [layer] product = MatMul(s, w1)
        next = Add(product, x)
        count = Cast<to = 1>(i)
        each = Mul(next, count)
    }}>"""


def scan(attributes=""):
    return f"""start = ReduceMean<axes = [0], keepdims = 0>(x)
    cube = Unsqueeze(x, zero)
    [owner] last, more = Scan<num_scan_inputs = 1, scan_input_axes = [1] {attributes},
        body = a (float[32] s, float[1, 32] row) => (float[32] next, float[1, 32] each) {{
        sum = Add(s, row)
        [layer] each = MatMul(sum, w1)
        next = Squeeze(each, zero)
    }}>(start, cube)
    y = Add(x, last)"""


BODIES = {
    "If": """[owner] y, more = If(flag) <
        then_branch = a () => (float[4, 32] one, float[1, 4, 32] two) {
            [layer] one = MatMul(x, w1)
            two = Unsqueeze(x, zero)
        },
        else_branch = b () => (float[4, 32] one, float[1, 4, 32] two) {
            [other] one = MatMul(x, w2)
            two = Unsqueeze(one, zero)
        }>""",
    "Loop": loop("three, ", "Identity(go)"),
    "Loop that stops itself": loop("three, yes", "Less(i, first)"),
    "Loop that may not start": loop("three, flag", "Identity(go)"),
    "Loop with no limit": loop(", yes", "Less(i, three)"),
    "Scan": scan(),
    "Scan backward": scan(
        ", scan_input_directions = [1], scan_output_directions = [1], scan_output_axes = [-1]"
    ),
    "Loop in an If": f"""out, rest = If(flag) <
        then_branch = b () => (float[4, 32] y, float[A, B, C] more) {{
            {loop("three, ", "Identity(go)")}
        }},
        else_branch = c () => (float[4, 32] y, float[A, B, C] more) {{
            y = Neg(x)
            more = Unsqueeze(x, zero)
        }}>""",
}


def with_body(kind):
    first, second = ("out", "rest") if kind == "Loop in an If" else ("y", "more")
    return build(
        f"""(float[4, 32] x, bool flag) => (float[4, 32] {first}, float[A, B, C] {second}) {{
            {BODIES[kind]}
        }}""",
        w1=weight(32, 32),
        w2=weight(32, 32, seed=1),
        zero=[0],
        first=np.int64(1),
        three=np.int64(3),
        yes=np.array(True),
    )


def flagged(seed):
    return {"x": normal(4, 32, seed=seed), "flag": np.array(seed % 2 == 0)}


class InPieces(Interpreter):
    def run_segment(self, segment, inputs):
        model = onnx.load_from_string(segment.runnable(inputs, {}))
        return dict(zip(segment.outputs, run(model, inputs), strict=True))


@pytest.mark.parametrize("kind", BODIES)
def test_a_flat_model_gives_the_same_results_in_pieces_and_nested_again(kind):
    model = with_body(kind)
    for number, node in enumerate(node for graph in graphs_in(model) for node in graph.node):
        node.name = f"node{number}"
    flat = flattened(ir.from_proto(model))
    again = ir.to_proto(nested(flat))
    onnx.checker.check_model(again, full_check=True)
    assert not list(flat.graph.subgraphs())
    assert all_operators(again) == all_operators(model)
    for feed in map(flagged, range(2)):
        pieces = InPieces(feed)
        pieces.run(split_after(flat, ()))
        results = zip(model.graph.output, run(model, feed), run(again, feed), strict=True)
        for output, expected, actual in results:
            np.testing.assert_array_equal(actual, expected, strict=True)
            np.testing.assert_allclose(pieces.tensors[output.name], expected, 0, 1e-5, strict=True)


@pytest.mark.parametrize("kind", ["If", "Loop", "Scan", "Loop in an If"])
def test_layers_in_bodies_run_in_integers(project, kind):
    job = project(with_body(kind), flagged, 12, target="arm")
    report = job.convert().report
    layers = [node for node in report.nodes if node.op_type == "MatMul"]
    assert {(node.precision, node.integer_kernel) for node in layers} == {("int8", True)}
    assert all("owner::" in node.name and node.sqnr_db > 25 for node in layers)
    bodies = [g for g in graphs_in(job.quantized) if any(n.op_type == "MatMul" for n in g.node)]
    assert len(bodies) == len(layers)
    for body in bodies:
        makers = {name: node.op_type for node in body.node for name in node.output}
        (product,) = (node for node in body.node if node.op_type == "MatMul")
        assert [makers.get(name) for name in product.input] == ["DequantizeLinear"] * 2
    assert (report.verdict, job.sqnr() > 25) == ("good", True)


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_branch_that_no_sample_reaches_has_8_bit_weights_and_a_warning(project, effort):
    job = project(with_body("If"), lambda seed: flagged(2 * seed), 12, target="arm", effort=effort)
    (warning,) = (text for text in job.convert().report.warnings if "No sample reaches" in text)
    assert "owner::else_branch" in warning
    assert job.precisions()["owner::then_branch::layer"] == "int8"
    assert job.precisions()["owner::else_branch::other"] == "int8_weights"
    assert large_tensors(job.quantized, 32 * 32) == {"int8": 2}
    # No range was fitted there, so far larger values than the samples' are not clipped.
    job.feed = lambda seed: {"x": normal(4, 32, seed=seed, scale=100), "flag": np.array(False)}
    assert job.sqnr() > 35


def test_verify_takes_a_pair_of_files_whose_bodies_have_nameless_nodes(project):
    job = project(with_body("Loop"), flagged, 4, target="arm")
    expected = job.convert().report.outputs[0].sqnr_db
    model = onnx.load(job.quantized)
    for node in graphs_in(model)[1].node:
        node.name = ""
    onnx.save(model, job.folder / "other.onnx")
    samples = (part for name in ("x", "flag") for part in ("-c", f"{name};{job.folder / name}"))
    result = cli("verify", job.model_path, job.folder / "other.onnx", *samples)
    assert result.exit_code == 0, result.output
    assert f"{expected:.1f}" in result.output


def test_branches_that_use_the_same_names_keep_their_own_shapes():
    branch = "() => (float[A, B] z) {{ sizes = Shape({}) z = ConstantOfShape(sizes) }}"
    model = build(
        f"""(bool c, float[2, 3] x, float[4, 5] other) => (float[A, B] y) {{
            y = If(c) <then_branch = a {branch.format("x")},
                       else_branch = b {branch.format("other")}> }}"""
    )
    infer_shapes(model := ir.from_proto(model))
    results = [body.outputs[0] for body in model.graph.subgraphs()]
    assert sorted((z.name, *z.shape) for z in results) == [("z", 2, 3), ("z", 4, 5)]
