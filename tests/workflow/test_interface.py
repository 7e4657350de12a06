"""The keys that change the written model's inputs and outputs."""

import numpy as np
import onnx

from graphs import (
    nhwc_classifier,
    operators,
    residual_net,
    run,
    sqnr,
    stored,
)


def test_output_nodes_cut_the_model_also_at_a_fused_node(project):
    job = project(residual_net(), output_nodes="norm;act2")
    job.convert()
    assert [value.name for value in onnx.load(job.quantized).graph.output] == ["norm", "act2"]
    assert not {"Gemm", "GlobalAveragePool"} & set(operators(job.quantized))
    job.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("norm", "act2"))
    for expected, actual in zip(
        run(job.model, job.feed(99))[1:], run(job.quantized, job.feed(99)), strict=True
    ):
        assert sqnr(expected, actual) > 25


def test_layer_out_dump_adds_outputs_and_changes_no_result(project):
    job = project(residual_net())
    job.convert()
    (before,) = run(job.quantized, job.feed(0))
    job.configure(layer_out_dump=True)
    assert [output.name for output in job.convert().report.outputs] == ["y"]
    names = [value.name for value in onnx.load(job.quantized).graph.output]
    assert names == ["y", "act", "inner", "last"]
    job.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[1:])
    dumped = run(job.quantized, job.feed(0))
    assert min(map(sqnr, run(job.model, job.feed(0)), dumped)) > 25
    assert sqnr(before, dumped[0]) > 45


def steps(job, side):
    model = onnx.load(job.output / f"model_{side}_steps.onnx")
    return [node for node in model.graph.node if node.op_type != "Identity"], stored(model)


def test_removed_nodes_leave_an_integer_core_that_computes_the_same(bpu):
    job = bpu(
        nhwc_classifier(), remove_node_type="Quantize;Dequantize;Transpose;Reshape;Softmax;Cast"
    )
    result = job.convert()
    assert result.verdict == "good"
    assert ["for Cast" in w for w in result.warnings if "no effect" in w] == [True]
    assert not {"Transpose", "Reshape", "Softmax"} & set(operators(job.quantized))

    (_, quantize), constants = steps(job, "input")
    (x,) = job.feed(77).values()
    integers = np.clip(np.rint(x.transpose(0, 3, 1, 2) / constants[quantize.input[1]]), -128, 127)
    (core,) = run(job.quantized, {"x": integers.astype(np.int8)})
    assert (core.dtype, core.shape) == (np.int16, (1, 6, 2, 2))
    (dequantize, *_), constants = steps(job, "output")
    odds = np.exp(core.reshape(1, 6, 4).transpose(0, 2, 1) * constants[dequantize.input[1]])
    assert sqnr(run(job.model, {"x": x})[0], odds / odds.sum(axis=2, keepdims=True)) > 25


def test_a_node_is_removed_by_name_only_at_the_boundary(project):
    job = project(nhwc_classifier(), remove_node_name="y;rows")
    warnings = job.convert().warnings
    assert any("no effect for rows" in warning for warning in warnings)
    assert {"Reshape", "Softmax"} & set(operators(job.quantized)) == {"Reshape"}
    job.configure(remove_node_name=None)
    job.convert()
    assert not list(job.output.glob("*_steps.onnx"))
