"""Partitioning for TensorRT, and real engine builds."""

from importlib.util import find_spec

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantline
from compilers import agreement, compiled, needs_gpu, needs_no_gpu, needs_tensorrt
from graphs import build, normal, residual_net, run, weight
from quantline import QuantlineError
from quantline.runtime.compilers.cuda import find_gpu
from quantline.runtime.compilers.manifest import read_manifest
from quantline.runtime.compilers.partition import split
from quantline.runtime.compilers.tensorrt import library_name, partition
from quantline.runtime.compilers.tensorrt_engine import TensorRT


def around_det():
    """TensorRT has no Det. The skip branch passes it by."""
    return build(
        """(float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y, float[1, 16] det) {
            first = Conv(x, w1)
            det = Det(first)
            tanh = Tanh(det)
            gate = Reshape(tanh, shape)
            gated = Add(first, gate)
            y = Conv(gated, w2)
        }""",
        w1=weight(16, 16, 1, 1),
        w2=weight(16, 16, 1, 1, seed=1),
        shape=[1, 16, 1, 1],
    )


def quantized(project, model, **keys):
    return project(model, target="tensorrt", **keys).convert(until="quantize").model_path


def assert_chain_matches(parts, model, feed):
    tensors = dict(feed)
    for part in parts:
        proto = ir.to_proto(part.model)
        results = run(proto, {v.name: tensors[v.name] for v in proto.graph.input}, optimize=False)
        tensors |= zip((v.name for v in proto.graph.output), results, strict=True)
    chained = [tensors[value.name] for value in model.graph.output]
    np.testing.assert_equal(chained, run(model, feed, optimize=False))


def layout(parts):
    return [(part.supported, *part.nodes) for part in parts]


def test_independent_refused_nodes_share_a_part_and_subgraphs_get_what_they_read():
    model = build(
        """(float[4] x, bool flag) => (float[4] y) {
            a = Relu(x)
            no1 = Neg(a)
            b = Exp(x)
            no2 = Neg(b)
            y = If<then_branch = t() => (float[4] p) { p = Add(no1, a) },
                   else_branch = e() => (float[4] q) { q = Add(no2, k) }>(flag)
        }""",
        k=normal(4),
    )
    typed = ir.from_proto(onnx.shape_inference.infer_shapes(model))
    parts = split(typed, lambda part: {n.name for n in part.graph if n.op_type == "Neg"})
    assert layout(parts) == [(True, "a", "b"), (False, "no1", "no2"), (True, "y")]
    for flag in (True, False):
        assert_chain_matches(parts, model, {"x": normal(4), "flag": np.array(flag)})


@needs_tensorrt
@needs_no_gpu
def test_an_int8_model_becomes_one_engine_with_no_parser_error(project, tmp_path):
    model = quantized(project, residual_net())
    assert TensorRT("tensorrt_rtx").parse(model.read_bytes())[1] == {}
    result = compiled(tmp_path, model, "tensorrt", arch="sm_86", opt_level=5)
    manifest = read_manifest(result.path)
    assert [(step.runtime, step.file) for step in manifest.steps] == [("tensorrt", "part0.engine")]
    assert {node.name for node in onnx.load(model).graph.node} == set(manifest.steps[0].nodes)
    assert (manifest.arch, manifest.comparison.ran) == ("sm_86", "parts")
    assert (result.path / "part0.engine").stat().st_size > model.stat().st_size
    with pytest.raises(QuantlineError, match="no NVIDIA GPU"):
        quantline.load(result.path)


@needs_tensorrt
@needs_no_gpu
@pytest.mark.parametrize("is_int8", [False, True])
def test_a_build_goes_around_an_unsupported_node(project, tmp_path, is_int8):
    model = onnx.load(quantized(project, around_det())) if is_int8 else around_det()
    parts = partition(ir.from_proto(model))
    assert [part.supported for part in parts] == [True, False, True]
    assert "det" in parts[1].nodes
    assert_chain_matches(parts, model, {"x": normal(1, 16, 4, 4)})
    for part in parts[::2]:
        (conv,) = (node for node in part.model.graph if node.op_type == "Conv")
        sources = [value.producer() for value in conv.inputs[:2]]
        assert all(node and node.op_type == "DequantizeLinear" for node in sources) == is_int8

    result = compiled(tmp_path, model, "cuda", backend="tensorrt")
    manifest = read_manifest(result.path)
    assert list(manifest.files) == ["part0.engine", "part1.onnx", "part2.engine", "bench.npz"]
    assert min(manifest.comparison.sqnr_db.values()) > 100
    assert any("first det (Det)" in note for note in result.notes)


AWKWARD = {
    "sizes that depend on values": (
        "(float[8] x) => (float[1, K] y) "
        "{ a = Relu(x) found = NonZero(a) y = Cast<to = 1>(found) }",
        [(True, "a"), (False, "found", "y")],
    ),
    "float64 at an edge": (
        "(float[8] x) => (double[8] y) { a = Relu(x) y = Cast<to = 11>(a) }",
        [(True, "a"), (False, "y")],
    ),
    "an operator of onnxruntime's": (
        "(float[8] x) => (float[8] y) { a = Relu(x) b = com.microsoft.QuickGelu(a) y = Exp(b) }",
        [(True, "a"), (False, "b"), (True, "y")],
    ),
}


@needs_tensorrt
@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_nodes_stay_in_onnxruntime(tmp_path, kind):
    text, expected = AWKWARD[kind]
    model = build(text)
    model.opset_import.add(domain="com.microsoft", version=1)
    parts = partition(ir.from_proto(model))
    assert layout(parts) == expected
    assert_chain_matches(parts, model, {"x": normal(8)})
    assert compiled(tmp_path, model, "tensorrt").ok


@needs_tensorrt
def test_int8_inputs_and_outputs_stay_in_the_engine(project, tmp_path):
    model = quantized(project, residual_net(), input_dtype="int8", output_dtype="int8")
    manifest = read_manifest(compiled(tmp_path, model, "tensorrt").path)
    assert [step.runtime for step in manifest.steps] == ["tensorrt"]
    assert (manifest.inputs[0].dtype, manifest.outputs[0].dtype) == ("int8", "int8")


@needs_tensorrt
@needs_no_gpu
def test_what_cannot_be_built_is_explained(tmp_path):
    with pytest.raises(QuantlineError, match=r"cannot build for sm_70 here\. Use sm_"):
        compiled(tmp_path, residual_net(), "tensorrt", arch="sm_70")
    with pytest.raises(QuantlineError, match="takes no node"):
        compiled(tmp_path, build("(float[2, 2] x) => (float y) { y = Det(x) }"), "tensorrt")


@needs_gpu
@pytest.mark.skipif(not (find_spec("tensorrt") or find_spec("tensorrt_rtx")), reason="no TensorRT")
@pytest.mark.parametrize("is_int8", [False, True])
def test_engines_run_on_a_gpu(project, tmp_path, is_int8):
    if TensorRT(library_name()).lacks(find_gpu().arch):
        pytest.skip("TensorRT-RTX does not run on this GPU")
    model = quantized(project, around_det()) if is_int8 else around_det()
    out = compiled(tmp_path, model, "tensorrt").path
    assert agreement(out, model, {"x": normal(1, 16, 4, 4)}) > 30


@needs_tensorrt
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("partitions_first", [False, True])
def test_forges_flow_builds_an_int8_engine_without_quantize(tmp_path, partitions_first):
    model = quantline.from_onnx(residual_net())
    samples = [normal(3, 16, 16, seed=seed) for seed in range(32)]
    steps = [lambda: model.calibrate(samples), model.partition_for_tensorrt]
    for step in reversed(steps) if partitions_first else steps:
        step()
    manifest = read_manifest(model.compile(target="cuda", output_path=tmp_path / "out"))
    assert (manifest.backend, manifest.quantized) == ("tensorrt", True)
    assert [step.runtime for step in manifest.steps] == ["tensorrt"]
    assert (manifest.comparison.matches, model.report.verdict) == (True, "good")
    assert "QuantizeLinear" not in model.operators
    with pytest.raises(QuantlineError, match="compile it for cuda"):
        model.compile(target="cpu", output_path=tmp_path / "cpu")
