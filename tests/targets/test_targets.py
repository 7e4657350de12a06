"""Each target's rules, checked on the written file both by hand and by the conformance check."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization as peer

from compilers import for_target
from graphs import (
    build,
    normal,
    operators,
    read_types,
    residual_net,
    run,
    runtime_operators,
    sqnr,
    stored,
    weight,
)
from projects import cli
from quantline import QuantlineError
from quantline.targets.conformance import violations
from quantline.targets.schema import built_in_targets, load_target

TARGETS = list(built_in_targets())


def branches():
    """Tied and fixed scales, shared tensors, a gate, and a tail."""
    return build(
        """(float[1, 8, 8, 4] x) => (float[1, 6] y, float[1, 4, 8, 8] mask) {
            planes = Transpose<perm = [0, 3, 1, 2]>(x)
            left = Conv<pads = [1, 1, 1, 1]>(planes, w1, b1)
            pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(left)
            right = Conv(planes, w2)
            act = Relu(right)
            joined = Concat<axis = 1>(pooled, act)
            mixed = Conv<group = 16, pads = [1, 1, 1, 1]>(joined, depthwise)
            gate = Sigmoid(mixed)
            gated = Mul(mixed, gate)
            both = Concat<axis = 1>(gated, gate)
            small = Conv<strides = [2, 2]>(both, w3, b1)
            mask = ConvTranspose<strides = [2, 2]>(small, up)
            bent = Tanh(small)
            average = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(bent)
            flat = Flatten(average)
            logits = Gemm<transB = 1>(flat, w4, b4)
            y = Softmax(logits)
        }""",
        w1=weight(8, 4, 3, 3),
        b1=normal(8, scale=0.1),
        w2=weight(8, 4, 1, 1) * 2,
        depthwise=weight(16, 1, 3, 3),
        w3=weight(8, 32, 2, 2),
        up=weight(8, 4, 2, 2),
        w4=weight(6, 32),
        b4=normal(6),
    )


def attention():
    return build(
        """(float[1, 8, 32] x) => (float[1, 8, 32] y) {
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            turned = Transpose<perm = [0, 2, 1]>(k)
            scores = MatMul(q, turned)
            weights = Softmax(scores)
            mixed = MatMul(weights, x)
            product = MatMul(mixed, wo)
            biased = Add(product, b)
            sum = Add(biased, x)
            y = LayerNormalization(sum, gamma)
        }""",
        wq=weight(32, 32) / 4,
        wk=weight(32, 32, seed=1),
        wo=weight(32, 32, seed=2),
        b=normal(32, scale=0.1),
        gamma=np.ones(32, np.float32),
    )


def broken(path, target):
    return "\n".join(violations(ir.load(path), load_target(target)))


def grids(path):
    """The scale and zero point of each float tensor that is quantized."""
    model = onnx.load(path)
    constants = stored(model)
    quantizers = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    return {n.input[0]: (constants[n.input[1]].item(), constants[n.input[2]]) for n in quantizers}


@pytest.mark.parametrize(
    ("make", "effort"), [(residual_net, "fast"), (branches, "fast"), (attention, "default")]
)
@pytest.mark.parametrize("target", [for_target(name, name) for name in TARGETS])
def test_what_we_write_conforms_and_is_accurate(project, target, make, effort):
    job = project(make(), target=target, effort=effort)
    job.convert(until="verify")
    assert broken(job.quantized, target) == ""
    assert min(job.sqnr(index) for index in range(len(job.model.graph.output))) > 20


@pytest.mark.parametrize("target", ["bpu", "tflite", "ryzenai", "qnn", "tensorrt", "openvino"])
def test_the_search_reaches_a_high_aim_within_the_rules(project, target):
    job = project(branches(), target=target, effort="default", min_sqnr_db=36)
    job.convert(until="verify")
    assert broken(job.quantized, target) == ""
    for index in (0, 1):  # the median, as ranges from so few values clip a new sample now and then
        assert np.median(list(map(sqnr, *job.outputs(index)))) > 35


def test_tflite_fixes_and_ties_scales_and_gives_each_reader_a_pair(project):
    job = project(branches(), target="tflite")
    assert job.convert().report.integer_mac_share == 1
    found = {name: (scale, int(zero)) for name, (scale, zero) in grids(job.quantized).items()}
    assert (found["gate"], found["bent"]) == ((1 / 256, -128), (1 / 128, 0))
    assert found["left"] == found["pooled"] == found["act"] == found["joined"]
    assert found["average"] == found["bent"]
    model = onnx.load(job.quantized)
    reads = [name for node in model.graph.node for name in node.input if "quantized" in name]
    assert len(reads) == len(set(reads))


def test_tensorrt_quantizes_inputs_and_skips_only(project):
    job = project(residual_net(), target="tensorrt")
    job.convert(until="quantize")
    types = read_types(job.quantized)
    assert (types["inner"], types["sum"]) == (["int8", "int8", None], [None, "int8"])
    assert set(grids(job.quantized)) <= {"x", "pool", "act2", "flat"}
    assert {int(zero) for _, zero in grids(job.quantized).values()} == {0}


@pytest.mark.parametrize("bias_size", [1e-7, 1, 1e5])
def test_ryzenai_has_powers_of_two_byte_biases_and_bounded_shifts(project, bias_size):
    model = build(
        """(float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) {
            large = Conv(x, w1, b)
            tiny = Conv(x, w2)
            sum = Add(large, tiny)
            y = Conv(sum, w1)
        }""",
        w1=weight(4, 4, 1, 1),
        w2=weight(4, 4, 1, 1) * 1e-4,
        b=normal(4, scale=bias_size),
    )
    job = project(model, target="ryzenai", run_on_bpu="*")
    job.convert()
    constants, found = stored(onnx.load(job.quantized)), grids(job.quantized)
    assert all(np.log2(a).item().is_integer() for name, a in constants.items() if "scale" in name)
    assert {(zero.dtype.name, int(zero)) for _, zero in found.values()} == {("uint8", 128)}
    assert read_types(job.quantized)["large"] == ["uint8", "int8", "int8"]
    assert found["large"][0] <= 2**7 * found["tiny"][0]
    assert broken(job.quantized, "ryzenai") == ""
    assert job.sqnr() > 25


def test_qnn_takes_uint16_but_not_on_both_sides_of_a_product(project):
    job = project(attention(), target="qnn", activation_dtype="uint16")
    job.convert()
    assert read_types(job.quantized)["scores"] == ["uint16", "uint8"]
    assert broken(job.quantized, "qnn") == ""
    assert job.sqnr() > 35


def test_qnn_takes_its_fixed_shapes_from_the_samples(project):
    job = project(residual_net(), target="qnn")
    assert any("x is 1x3x16x16, as in the samples" in w for w in job.convert().warnings)
    np.save(job.folder / "x" / "two.npy", normal(2, 3, 16, 16))
    with pytest.raises(QuantlineError, match="differ in size"):
        job.convert()


@pytest.mark.parametrize(
    "keys", [{"target": "cpu-avx2"}, {"target": "arm", "weight_dtype": "uint8"}]
)
def test_kernels_that_cannot_saturate_give_the_simulated_result(project, keys):
    model = build(
        "(float[1, 16, 4, 4] x) => (float[1, 8, 4, 4] y) { y = Conv(x, w) }",
        w=1 + weight(8, 16, 1, 1) / 10,
    )
    job = project(
        model, lambda seed: {"x": np.abs(normal(1, 16, 4, 4, seed=seed)).clip(0, 1)}, **keys
    )
    job.convert()
    assert runtime_operators(job.quantized)["QLinearConv"] == 1
    assert broken(job.quantized, "cpu-avx2") == ""
    assert job.sqnr() > 35


class Samples(peer.CalibrationDataReader):
    def __init__(self, job):
        self.feeds = map(job.feed, range(4))

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("options", "target", "faults"),
    [
        ({}, "cpu", []),
        ({}, "openvino", []),
        ({}, "tensorrt", ["must be symmetric", "bias must be float32, not int32"]),
        ({}, "cpu-avx2", ["saturates on x86"]),
        ({}, "tflite", ["Sigmoid must give scale 1/256", "Concat must have the same scale"]),
        (
            {"per_channel": True},
            "ryzenai",
            ["powers of two", "bias must be int8", "must have one scale"],
        ),
        ({}, "qnn", ["must be uint8 or uint16, not int8"]),
        ({"quant_format": peer.QuantFormat.QOperator}, "bpu", ["no QLinearConv"]),
        ({"activation_type": peer.QuantType.QUInt16}, "openvino", ["not uint16"]),
        ({"extra_options": {"ActivationSymmetric": True, "QuantizeBias": False}}, "tensorrt", []),
    ],
)
def test_an_external_model_is_judged(project, options, target, faults):
    job = project(branches(), count=0)
    peer.quantize_static(job.model_path, job.folder / "peer.onnx", Samples(job), **options)
    result = cli("check", job.folder / "peer.onnx", "--target", target)
    assert result.exit_code == (2 if faults else 0), result.output
    assert [fault for fault in faults if fault not in result.output] == []


@pytest.mark.parametrize(
    ("target", "name", "change", "fault"),
    [
        ("tensorrt", "pool_zero_point", lambda a: a + 3, "must be symmetric"),
        ("tflite", "inner_bias_scale", lambda a: a * 2, "the input's times the weight's"),
        ("tflite", "pool_scale", lambda a: a * 2, "MaxPool must have the same scale"),
        ("tflite", "inner_weight_quantized", lambda a: np.full_like(a, -128), "from -127 to 127"),
        ("bpu", "inner_weight_zero_point", lambda a: a + 1, "weights must be symmetric"),
        ("ryzenai", "inner_scale", lambda a: a * 2**10, "shift between its inputs"),
        ("ryzenai", "inner_weight_scale", lambda a: a * 2**20, "shift to its result"),
        ("ryzenai", "inner_bias_scale", lambda a: a * 2**20, "shift of its bias"),
        ("qnn", "inner_scale", lambda a: a * 1e-9, "range must be at least 0.0001"),
        ("arm", "inner_scale", lambda a: a * 0, "finite and positive"),
    ],
)
def test_one_changed_constant_is_caught(project, target, name, change, fault):
    job = project(residual_net(), count=4, target=target)
    job.convert(until="quantize")
    model = onnx.load(job.quantized)
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    array = stored(model)[name]
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(array), array.dtype), name))
    onnx.save(model, job.quantized)
    assert fault in broken(job.quantized, target)


def test_the_report_tells_a_rule_that_could_not_be_kept(project):
    model = build(
        """(float[1, 8] x, bool flag) => (float[1, 4] y) {
            product = MatMul(x, w)
            y = If(flag) <
                then_branch = a () => (float[1, 4] one) { one = Neg(product) },
                else_branch = b () => (float[1, 4] two) { two = Abs(product) }
            >
        }""",
        w=weight(8, 4),
    )
    job = project(
        model, lambda s: {"x": normal(1, 8, seed=s), "flag": np.array(s % 2 == 0)}, target="qnn"
    )
    result = job.convert()
    assert result.report.violations == ["y: qnn has no If."]
    assert any("qnn has no If" in warning for warning in result.warnings)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("target", ["arm", "tflite"])
def test_integer_inputs_and_outputs(project, target, dtype):
    job = project(residual_net(), target=target, input_dtype=dtype, output_dtype=dtype)
    report = job.convert().report
    assert (report.verdict, report.violations) == ("good", [])
    model = onnx.load(job.quantized)
    constants = stored(model)
    (first,) = (node for node in model.graph.node if "x" in node.input)
    (last,) = (node for node in model.graph.node if "y" in node.output)
    (x,), limits = job.feed(77).values(), np.iinfo(dtype)
    integers = np.rint(x / constants[first.input[1]]) + constants[first.input[2]]
    (y,) = run(job.quantized, {"x": integers.clip(limits.min, limits.max).astype(dtype)})
    assert y.dtype == dtype
    real = (y.astype(np.float32) - constants[last.input[2]]) * constants[last.input[1]]
    assert sqnr(run(job.model, {"x": x})[0], real) > 25


def two_layers():
    return build(
        """(float[4, 128] x) => (float[4, 64] y) {
            product = MatMul(x, w1)
            first = Add(product, b)
            act = Relu(first)
            y = Gemm<transB = 1>(act, w2)
        }""",
        w1=weight(128, 100),
        b=normal(100) + 3,
        w2=weight(64, 100),
    )


def test_int4_weights_take_half_a_byte_and_run_fused(project):
    job = project(two_layers(), weight_dtype="int4")
    report = job.convert().report
    assert [job.precisions()[name] for name in ("product", "y")] == ["int4_weights"] * 2
    assert report.sizes.ratio < 0.2
    assert runtime_operators(job.quantized)["MatMulNBits"] == 2
    assert job.sqnr() > 18


def test_the_search_gives_8_bits_to_the_layers_that_int4_hurts_most(project):
    job = project(two_layers(), target="arm", weight_dtype="int4", effort="default", min_sqnr_db=26)
    assert job.convert().ok
    assert {job.precisions()[name] for name in ("product", "y")} == {"int4_weights", "int8_weights"}


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16"])
def test_a_chosen_activation_type_is_kept_on_cpu_however_slow(project, dtype):
    job = project(residual_net(), activation_dtype=dtype, effort="default")
    job.convert()
    assert read_types(job.quantized)["inner"][0] == dtype
    assert job.sqnr() > 30


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": "openvino", "activation_dtype": "int16"}, "openvino does not take int16"),
        (
            {"target": "ryzenai", "weight_granularity": "channel"},
            "does not take channel. Use tensor",
        ),
        ({"target": "tensorrt", "quant_type": "dynamic"}, "does not take dynamic"),
        ({"target": "tensorrt", "optimization": "asymmetric"}, "symmetric activations only"),
        ({"target": "tflite", "weight_dtype": "int4"}, "does not take int4"),
        ({"target": "tflit"}, "Did you mean tflite"),
    ],
)
def test_what_a_target_lacks_is_refused(project, keys, message):
    with pytest.raises(QuantlineError, match=message):
        project(residual_net(), count=1, **keys).convert()


def test_a_table_of_ones_own_can_start_from_a_built_in_one(project):
    job = project(residual_net(), target="chip.yaml")
    (job.folder / "chip.yaml").write_text("like: tflite\nname: chip\nlayers: {Gemm: {}}")
    assert job.convert().report.target == "chip"
    assert [job.precisions()[name] for name in ("inner", "y")] == ["float32", "int8"]


def test_onnx2quant_writes_tflite_with_one_scale_a_weight(project, monkeypatch):
    job = project(residual_net())
    monkeypatch.chdir(job.folder)
    for flags, size in (([], 1), (["--per-channel"], 32)):
        assert cli("onnx2quant", "model.onnx", "-c", "x;x", *flags).exit_code == 0
        assert stored(onnx.load("model_quant.onnx"))["inner_weight_scale"].size == size
        assert broken("model_quant.onnx", "tflite") == ""
    assert operators("model_quant.onnx")["Conv"] == 3


def test_targets_lists_them_all():
    output = cli("targets").output
    assert [name for name in TARGETS if f"\n{name} " not in output] == []


@pytest.mark.parametrize("target", ["bpu", "qnn", "tflite"])
def test_equalizing_through_a_gate_works_where_the_gate_is_quantized(project, target):
    spread = np.geomspace(1, 300, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    model = build(
        """(float[1, 4, 8, 8] x) => (float[1, 8, 8, 8] y) {
            first = Conv(x, w1)
            act = HardSwish(first)
            y = Conv<group = 8, pads = [1, 1, 1, 1]>(act, w2)
        }""",
        w1=weight(8, 4, 1, 1) * spread,
        w2=weight(8, 1, 3, 3) / spread,
    )
    job = project(model, target=target, effort="default")
    report = job.convert().report
    assert any("adding a Mul node" in step.name for step in report.search)
    assert (report.verdict, report.violations) == ("good", [])
