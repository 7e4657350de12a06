"""Sparse, tied and stacked weights, sequences, map outputs, and float16 in a float32 model."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from graphs import build, normal, operators, residual_net, run, runtime_operators, sqnr, weight
from quantline import QuantlineError
from quantline.graph.io import load_model, save_model
from quantline.graph.layers import as_layer
from quantline.graph.retype import widen_float16
from quantline.graph.standardize import standardize
from quantline.prepare.simplify import simplified
from quantline.quantize.tied import tied_tables
from quantline.quantize.weights import WeightFormat, round_nearest
from quantline.runtime.registry import get_runtime
from quantline.workflow.cleanup import cleaned_up_alone

ROWS = "(float[4, 8] x) => (float[4, N] y)"
X = {"x": normal(4, 8)}


def reloaded(model, folder, external=False):
    onnx.save(model, folder / "in.onnx")
    save_model(load_model(folder / "in.onnx"), folder / "out.onnx", external)
    onnx.checker.check_model(folder / "out.onnx")
    return folder / "out.onnx"


def sparse(dense, by_coordinates):
    at = np.argwhere(dense) if by_coordinates else np.flatnonzero(dense)
    values = numpy_helper.from_array(dense[dense != 0], "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(at), dense.shape)


@pytest.mark.parametrize("by_coordinates", [False, True])
@pytest.mark.parametrize("in_a_node", [False, True])
def test_a_sparse_weight_is_loaded(tmp_path, by_coordinates, in_a_node):
    dense, model = np.maximum(weight(8, 3), 0), build(f"{ROWS} {{ y = MatMul(x, w) }}")
    stored = sparse(dense, by_coordinates)
    if in_a_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=stored))
    else:
        model.graph.sparse_initializer.append(stored)
    np.testing.assert_allclose(run(reloaded(model, tmp_path), X)[0], X["x"] @ dense, atol=1e-5)


def test_what_cannot_be_read_is_not_called_invalid(tmp_path):
    model = build("(map(int64, float) x) => (float[1, 2] y) { y = ai.onnx.ml.DictVectorizer(x) }")
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(QuantlineError, match=r"may well be valid.*Map types"):
        load_model(tmp_path / "m.onnx")


def classifier(labels):
    key = "string" if "strings" in labels else "int64"
    model = build(
        f"(float[N, 8] x) => (seq(map({key}, float)) y) {{ h = MatMul(x, w) r = Relu(h) "
        f"l = MatMul(r, v) p = Softmax(l) y = ai.onnx.ml.ZipMap<classlabels_{labels}>(p) }}",
        w=weight(8, 64),
        v=weight(64, 3) / 4,
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("labels", ["int64s = [7, 2, 5]", 'strings = ["cat", "Éléphant", "ant"]'])
def test_maps_are_a_tensor_in_memory_and_maps_in_a_file(tmp_path, labels, external):
    model = classifier(labels)
    path = reloaded(model, tmp_path, external)
    assert run(path, X) == run(model, X)
    assert not onnx.load(path).metadata_props
    in_file, in_memory = (get_runtime().open(m, "m").run(X)["y"] for m in (path, load_model(path)))
    np.testing.assert_array_equal(in_file, in_memory, strict=True)


def test_a_quantized_model_keeps_its_maps(project):
    job = project(classifier("int64s = [0, 1, 2]"), count=8, target="arm")
    job.convert(until="quantize")
    [wanted], [found] = (run(model, {"x": X["x"] / 2}) for model in (job.model, job.quantized))
    assert found == [pytest.approx(row, abs=0.02) for row in wanted]
    assert "MatMul" not in runtime_operators(job.quantized)


def test_another_runtime_gets_the_scores_as_a_tensor(project):
    job = project(classifier("int64s = [7, 2, 5]"), count=2, target="tensorrt")
    assert any("list of maps" in warning for warning in job.convert(until="prepare").warnings)
    wanted = [[row[2], row[5], row[7]] for row in run(job.model, X)[0]]
    np.testing.assert_allclose(run(job.optimized, X)[0], wanted, atol=1e-6)


@pytest.mark.parametrize("opset", [11, 17, 18])
@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence<axis = 1>(x, four) y = SequenceAt(s, one)",
        "s = SplitToSequence<axis = 1>(x, three) y = SequenceAt(s, one)",
        "s = SplitToSequence<axis = 1>(x, sizes) y = SequenceAt(s, one)",
        "s = SplitToSequence<axis = 1, keepdims = 0>(x, sizes) y = SequenceAt(s, one)",
        "s = SplitToSequence<axis = 1, keepdims = 0>(x) a = SequenceAt(s, one) "
        "t = SequenceConstruct(a, a) y = ConcatFromSequence<axis = 1, new_axis = 1>(t)",
    ],
)
def test_sequences_become_tensors_at_the_models_own_opset(body, opset):
    model = build(f"{ROWS} {{ {body} }}", opset, one=1, three=3, four=4, sizes=[2, 6])
    cleaned = ir.to_proto(simplified(ir.from_proto(model), opset))
    onnx.checker.check_model(cleaned, full_check=True)
    assert not [name for name in operators(cleaned) if "Sequence" in name]
    np.testing.assert_array_equal(run(cleaned, X), run(model, X), strict=True)


def break_outputs(model):
    next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"


def shift_weights(model):
    model.graph.initializers["w"].const_value = ir.tensor(weight(4, 8, 1, 1) + 0.1)


def break_graph(model):
    next(node for node in model.graph if node.op_type == "Relu").op_type = "Add"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (break_outputs, "agreed to only"),
        (break_graph, "onnxruntime .* cannot load"),
        (lambda model: {}["missing"], "KeyError: 'missing'"),
    ],
)
def test_a_faulty_pass_is_named_and_alone_left_out(monkeypatch, fault, cause):
    monkeypatch.setattr("quantline.prepare.simplify.fold_padding", fault)
    model, [warning] = cleaned_up_alone(ir.from_proto(residual_net()), get_runtime())
    assert re.search(f'"folding padding".*{cause}', warning)
    kinds = {node.op_type for node in model.graph}
    assert kinds == set(operators(residual_net())) - {"BatchNormalization"}


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_sigmoid_that_gives_only_rounding_noise_is_judged_by_its_logits(monkeypatch, is_sound):
    model = build(
        "(float[1, 8, 32, 32] x) => (float[1, 4, 32, 32] y) { r = Relu(x) m = Mul(r, gain) "
        "c = Conv(m, w) a = Add(c, low) y = Sigmoid(a) }",
        w=weight(4, 8, 1, 1),
        gain=0.3,
        low=-17.0,
    )
    if not is_sound:
        monkeypatch.setattr("quantline.prepare.simplify.fold_padding", shift_weights)
    cleaned, warnings = cleaned_up_alone(ir.from_proto(model), get_runtime())
    assert len(warnings) == (not is_sound)
    assert [node.op_type for node in cleaned.graph] == ["Relu", "Conv", "Sigmoid"]


@pytest.mark.parametrize(
    "body",
    [
        "c = Cast<to = 10>(x) h = Cast<to = 10>(w) p = MatMul(c, h) y = Cast<to = 1>(p)",
        "p = MatMul(x, w) c = Cast<to = 10>(p) s = Add(c, zeros) y = Cast<to = 1>(s)",
    ],
)
def test_float16_parts_are_widened(body):
    proto = build(f"{ROWS} {{ {body} }}", w=weight(8, 3), zeros=np.zeros(3, np.float16))
    standardize(model := ir.from_proto(proto))
    assert widen_float16(model)
    widened = ir.to_proto(simplified(model, 17))
    assert "Cast" not in operators(widened)
    assert sqnr(X["x"] @ weight(8, 3), run(widened, X)[0]) > 100


@pytest.mark.parametrize("quant_type", ["static", "dynamic"])
def test_stacks_and_vectors_of_weights_run_in_integers(project, quant_type):
    model = build(
        "(float[4, 16, 31] x) => (float[4, 16] y) { h = MatMul(x, stack) a = Add(h, b) "
        "r = Relu(a) k = MatMul(r, single) y = MatMul(k, vector) }",
        stack=weight(4, 31, 32) * 6,
        b=normal(32),
        single=weight(1, 32, 32) * 6,
        vector=normal(32),
    )
    job = project(model, count=8, target="arm", quant_type=quant_type)
    job.convert(until="quantize")
    assert not {"MatMul", "FusedMatMul", "Gemm"} & {*runtime_operators(job.quantized)}
    assert job.sqnr() > 25


def test_a_residual_sum_stays_apart_from_its_norm_on_this_cpu(project):
    model = build(
        "(float[1, 4, 32] x) => (float[1, 4, 32] y) { h = MatMul(x, w) s = Add(h, x) "
        "y = LayerNormalization(s, g, g) }",
        w=weight(32, 32),
        g=normal(32),
    )
    job = project(model, count=8, quant_type="dynamic")
    job.convert(until="quantize")
    assert "SkipLayerNormalization" in runtime_operators(job.optimized)
    assert "SkipLayerNormalization" not in runtime_operators(job.quantized)
    assert job.sqnr() > 25


def test_tied_weights_are_stored_once(project):
    model = build(
        "(int64[1, 16] ids) => (float[1, 16, 400] y) { e = Gather(table, ids) "
        "t = Transpose(w) a = MatMul(e, t) b = Tanh(a) u = Transpose(w) c = MatMul(b, u) "
        "d = Tanh(c) columns = Transpose(table) y = MatMul(d, columns) }",
        table=normal(400, 80, scale=0.5),
        w=weight(80, 80),
    )

    def feed(seed):
        return {"ids": np.random.default_rng(seed).integers(0, 400, (1, 16))}

    job = project(model, feed, count=16, target="arm", effort="default")
    job.convert(until="quantize")
    sizes = [np.prod(w.dims) for w in onnx.load(job.quantized).graph.initializer]
    assert sorted(size for size in sizes if size > 400) == [80 * 80, 400 * 80]
    assert not {"MatMul", "Transpose"} & {*runtime_operators(job.quantized)}
    assert job.sqnr() > 25


@pytest.mark.parametrize(
    ("factors", "is_tied"),
    [(np.linspace(1, 2, 16), True), (np.geomspace(1, 300, 16), False), (normal(64, 16), False)],
)
def test_a_table_takes_a_layers_integers_only_where_they_fit_it(factors, is_tied):
    table = normal(64, 16, seed=1)
    text = "(int64[4] i) => (float[4, 64] y) { e = Gather(table, i) y = MatMul(e, w) }"
    model = ir.from_proto(build(text, table=table, w=np.float32(table * factors).T))
    layers, form = {node.name: as_layer(node) for node in model.graph}, WeightFormat()
    weights = {
        n: round_nearest(one.rows(), form.scales(one.rows()), form) for n, one in layers.items()
    }
    tied = tied_tables(layers, weights)
    assert bool(tied) == is_tied
    assert not tied or sqnr(table, tied["e"].real_rows()) > 38
