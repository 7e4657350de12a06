"""Each of onnxruntime's fused operators gives, in standard ones, what onnxruntime gives for it."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from graphs import normal, operators, residual_net, run, runtime_operators, weight
from quantline import QuantlineError
from quantline.graph.standardize import standardize
from quantline.prepare.unfusing.rewrite import unfuse

RANDOM = np.random.default_rng(0)
FED = {
    "image": normal(2, 4, 6, 6, scale=3),
    "residual": normal(2, 4, 4, 4),
    "rows": normal(8, 8, scale=3),
    "cube": normal(3, 3, 3, 3),
    "x": normal(2, 5, 8, scale=2),
    "skip": normal(2, 5, 8, seed=1),
    "other": normal(2, 5, 8, seed=2),
    "memory": normal(2, 7, 8),
    "wide": normal(2, 7, 12),
    "heads": normal(2, 2, 5, 4),
    "past": normal(2, 2, 2, 3, 4),
    "past_k": normal(2, 2, 3, 4),
    "past_v": normal(2, 2, 3, 4, seed=1),
    "relative": normal(1, 2, 5, 5),
    "ids": RANDOM.integers(0, 20, (2, 5), np.int32),
    "kinds": RANDOM.integers(0, 2, (2, 5), np.int32),
    "places": RANDOM.integers(0, 20, (2, 5)),
    "first": np.int64([3]),
    "lengths": np.int32([3, 5]),
    "bounds": np.int32([4, 5, 1, 0]),
    "mask": np.int32([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]]),
    "mask8": np.int32([[1, 1, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1]]),
    "pairs": RANDOM.integers(0, 2, (2, 5, 5), np.int32),
}
STORED = {
    "kernel": weight(4, 2, 3, 3),
    "b4": normal(4),
    "w": weight(8, 8),
    "g": 1 + normal(8, scale=0.2),
    "b": normal(8, seed=1),
    "c": normal(8, seed=2),
    "g2": normal(5, 8),
    "qkv": weight(8, 24),
    "b24": normal(24),
    "qkv28": weight(8, 28),
    "b28": normal(28),
    "words": normal(20, 8),
    "spots": normal(20, 8, seed=1),
    "sorts": normal(2, 8),
    "cos": normal(20, 2),
    "sin": normal(20, 2, seed=1),
}
MS = "com.microsoft."
CONV, GEMM = f"y = {MS}FusedConv<group = 2, activation =", f"y = {MS}FusedGemm<activation ="
ATTEND, MULTI = f"{MS}Attention<num_heads = 2", f"{MS}MultiHeadAttention<num_heads = 2"
EMBED, ROTATE = f"{MS}EmbedLayerNormalization", f"y = {MS}RotaryEmbedding"
REWRITTEN = [
    f'{CONV} "Relu", pads = [1, 0, 1, 2], strides = [2, 1]>(image, kernel)',
    f'{CONV} "Tanh">(image, kernel, b4, residual)',
    f'{CONV} "Clip", activation_params = [-1.0, 2.0]>(image, kernel, b4)',
    f'{CONV} "LeakyRelu", activation_params = [0.3]>(image, kernel, , residual)',
    f'{CONV} "HardSigmoid", activation_params = [0.3, 0.4]>(image, kernel, b4)',
    f'{GEMM} "Sigmoid", transA = 1, alpha = 0.5, beta = 2.0>(rows, w, b)',
    f'{GEMM} "Elu", activation_alpha = 0.3, transB = 1>(rows, w, b)',
    f'{GEMM} "Selu", activation_alpha = 1.2, activation_gamma = 0.7>(rows, w, b)',
    f'{GEMM} "HardSigmoid", activation_alpha = 0.1, activation_beta = 0.3>(rows, w, b)',
    f"y = {MS}FusedMatMul<alpha = 0.3, transB = 1>(x, skip)",
    f"y = {MS}FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1>(cube, cube)",
    f"y = {MS}FusedMatMul<transB = 1, transBatchB = 1>(cube, cube)",
    f"y = {MS}FusedMatMul<transB = 1>(x, b)",
    f"h = {MS}Gelu(x) y = {MS}TransposeMatMul<transA = 1>(h, skip)",
    f"y = {MS}BiasGelu(x, b)",
    f"h = {MS}FastGelu(x) y = {MS}FastGelu(h, b)",
    f"h = {MS}QuickGelu(x) y = {MS}QuickGelu<alpha = 1.0>(h)",
    "y, y1, y2 = LayerNormalization<epsilon = 0.1>(x, g, b)",
    "y = LayerNormalization<axis = 1>(x, g2)",
    "y, y1 = SimplifiedLayerNormalization(x, g)",
    f"y, m, s, y1 = {MS}SkipLayerNormalization<epsilon = 0.1>(x, skip, g, b, c)",
    f"y = {MS}SkipLayerNormalization(x, g2, g)",
    f"y, m, s, y1 = {MS}SkipSimplifiedLayerNormalization(x, skip, g, c)",
    f"y, y1, y2 = {EMBED}(ids, kinds, words, spots, sorts, g, b, mask)",
    f"y, y1 = {EMBED}<epsilon = 0.1>(ids, , words, spots, , g, b, , kinds)",
    f"e, n = {EMBED}(ids, , words, spots, , g, b, mask) y = {ATTEND}>(e, qkv, b24, n)",
    f"y = {ATTEND}, scale = 0.2, mask_filter_value = -2.0>(x, qkv, b24, mask)",
    f"y = {ATTEND}>(x, qkv, b24, lengths)",
    f"y = {ATTEND}>(x, qkv, b24, pairs, , relative)",
    f"y = {ATTEND}, qkv_hidden_sizes = [8, 8, 12]>(x, qkv28, b28)",
    f"y, y1 = {ATTEND}, unidirectional = 1>(x, qkv, b24, mask)",
    f"y, y1 = {ATTEND}, unidirectional = 1>(x, qkv, b24, mask8, past)",
    f"y, y1 = {ATTEND}, unidirectional = 1>(x, qkv, b24, , past)",
    f"y = {MULTI}>(x, memory, wide, b28)",
    f"y = {MULTI}, scale = 0.3>(x, skip, other, , lengths, relative)",
    f"y = {MULTI}, unidirectional = 1>(x, skip, other, b24, mask)",
    f"y, y1, y2 = {MULTI}, unidirectional = 1>(x, skip, other, b24, mask8, , past_k, past_v)",
    f"y = {MULTI}>(x, past_k, past_v, b24)",
    f"{ROTATE}(x, places, cos, sin)",
    f"{ROTATE}<interleaved = 1>(heads, first, cos, sin)",
    f"{ROTATE}<num_heads = 2, rotary_embedding_dim = 4>(wide, first, cos, sin)",
]


def fused(body, opset):
    """Its outputs are `y`, `y1` and so on. It takes those of the arrays above that it names."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} test () => () {{ {body} }}")
    graph = model.graph
    read = {name for node in graph.node for name in node.input}
    feed = {name: array for name, array in FED.items() if name in read}
    for name, array in feed.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    graph.initializer.extend(onnx.numpy_helper.from_array(STORED[n], n) for n in read & {*STORED})
    for name in (name for node in graph.node for name in node.output if name[0] == "y"):
        graph.output.add(name=name)
    return model, feed


def rewritten(proto):
    standardize(model := ir.from_proto(proto))
    result = unfuse(model)
    return ir.to_proto(result.model), result.warnings


def assert_same(model, other, feed):
    for wanted, found in zip(run(model, feed, False), run(other, feed, False), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-3, strict=True)


@pytest.mark.parametrize("opset", [8, 21])
@pytest.mark.parametrize("body", REWRITTEN)
def test_a_fused_operator_becomes_standard_ones(body, opset):
    model, feed = fused(body, opset)
    standard, warnings = rewritten(model)
    assert not warnings
    assert [item.domain for item in standard.opset_import] == [""]
    assert_same(model, standard, feed)
    for node in standard.graph.node:
        assert onnx.defs.has(node.op_type, standard.opset_import[0].version)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f"y = {ATTEND}>(x, qkv, b24, bounds)", "the starts of the sequences"),
        (f"k = Abs(qkv) y = {ATTEND}>(x, k, b24)", "computed at run time"),
        (f"y = {MULTI}, unidirectional = 1>(x, memory, wide)", "other keys than queries"),
        (f"y, y1, y2 = {MULTI}>(x, past_k, past_v)", "y1 is used"),
        (
            f'{GEMM} "ScaledTanh", activation_alpha = 1.0, activation_beta = 2.0>(rows, w, b)',
            "Tanh",
        ),
        (f"y = {MS}Inverse(rows)", "no standard form"),
    ],
)
def test_what_has_no_standard_form_stays_and_says_why(body, cause):
    model, feed = fused(body, 17)
    kept, [warning] = rewritten(model)
    assert cause in warning
    assert operators(kept) == operators(model)
    assert_same(model, kept, feed)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f"y = {MS}QuickGelu<beta = 2.0>(x)", "the attribute beta"),
        (f"y = {MS}Attention(x, qkv, b24)", "do not fit together"),
    ],
)
def test_a_node_that_is_not_understood_stays(body, cause):
    _, [warning] = rewritten(fused(body, 17)[0])
    assert cause in warning


def test_a_fused_node_in_a_branch_is_rewritten():
    branches = (
        f"then_branch = a () => (float[2, 5, 8] u) {{ u = {MS}BiasGelu(h, k) }}, "
        "else_branch = b () => (float[2, 5, 8] v) { v = Neg(h) }"
    )
    condition = "on = Constant<value = bool {1}>()"
    model, feed = fused(f"{condition} h = Abs(x) k = Neg(b) y = If<{branches}>(on)", 17)
    standard, _ = rewritten(model)
    assert "com.microsoft" not in str(standard)
    assert_same(model, standard, feed)


def saved_by_onnxruntime(model, level, path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(path)
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


def test_a_model_that_onnxruntime_saved_converts_like_the_original(project, tmp_path):
    saved = saved_by_onnxruntime(residual_net(), "ORT_ENABLE_EXTENDED", tmp_path / "saved.onnx")
    assert "FusedConv" in operators(saved)
    found = []
    for model in (residual_net(), saved):
        job = project(model, count=8, target="arm")
        job.convert(until="quantize")
        found.append((runtime_operators(job.quantized), job.sqnr()))
    assert found[1] == (found[0][0], pytest.approx(found[0][1], abs=1))


def test_a_layout_for_one_processor_is_refused_with_its_cause(project, tmp_path):
    saved = saved_by_onnxruntime(residual_net(), "ORT_ENABLE_ALL", tmp_path / "saved.onnx")
    if "ReorderOutput" not in operators(saved):
        pytest.skip("onnxruntime has no blocked layout for this processor")
    with pytest.raises(QuantlineError, match=r"one kind of processor.*ORT_ENABLE_EXTENDED"):
        project(saved, count=2).convert()


@pytest.mark.parametrize(("keys", "products"), [({}, 4), ({"exclude": ["attend"]}, 1)])
def test_the_name_of_a_fused_node_stands_for_all_its_parts(project, keys, products):
    model, _ = fused(f"[attend] h = {ATTEND}>(x, qkv, b24) y = MatMul(h, w)", 17)
    job = project(model, count=8, target="arm", **keys)
    job.convert(until="quantize")
    weights = onnx.load(job.quantized).graph.initializer
    assert sum(w.data_type == w.INT8 and len(w.dims) == 2 for w in weights) == products
