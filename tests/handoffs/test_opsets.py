"""Old runtimes: the opset and the IR version of every file, and the caps on them."""

import numpy as np
import onnx
import pytest

from graphs import build, normal, operators, residual_net, run, sqnr, weight
from other_side import old_onnxruntime
from projects import cli
from quantline import QuantlineError

NUMBERS = {"root2": 2**0.5, "one": 1.0, "half": 0.5, "two": 2.0, "tiny": 1e-5}
GELU = "d = Div(h, root2) e = Erf(d) g = Add(e, one) m = Mul(h, g) act = Mul(m, half)"
NORM = """mean = ReduceMean<axes = [-1]>(x) c = Sub(x, mean) sq = Pow(c, two)
    var = ReduceMean<axes = [-1]>(sq) safe = Add(var, tiny) std = Sqrt(safe) unit = Div(c, std)
    n = Mul(unit, gamma)"""


def block(opset=17, ir_version=8, norm="n = LayerNormalization(x, gamma)", act=GELU):
    return build(
        f"""(float[1, 8, 32] x) => (float[1, 8, 32] y) {{
            {norm} h = MatMul(n, up) {act} out = MatMul(act, down) y = Add(out, x)
        }}""",
        opset,
        ir_version,
        gamma=1 + normal(32, scale=0.2),
        up=weight(32, 64),
        down=weight(64, 32),
        **NUMBERS,
    )


def versions(job):
    """The opset and the IR version of each ONNX file in the working folder."""
    models = (onnx.load(path) for path in job.output.rglob("*.onnx") if path.stat().st_size)
    return {(o.version, m.ir_version) for m in models for o in m.opset_import if o.domain == ""}


@pytest.fixture(scope="module")
def in_old_release(tmp_path_factory):
    return old_onnxruntime(tmp_path_factory.mktemp("old"), "1.16.3")


@pytest.mark.parametrize("target", ["cpu", "tensorrt", "tflite"])
@pytest.mark.parametrize(
    ("model", "expected"),
    [(block(17, 10), (17, 8)), (block(13, 7, NORM), (13, 7)), (block(11, 6, NORM), (13, 7))],
)
def test_a_model_keeps_its_opset_and_gets_the_lowest_ir_version(project, model, expected, target):
    job = project(model, target=target)
    job.convert(until="quantize")
    assert versions(job) == {expected}
    assert job.sqnr() > 30


def test_only_an_integer_node_that_needs_a_later_opset_raises_it(project):
    job = project(block(), target="qnn")
    report = job.convert().report
    assert (report.opset, report.oldest_onnxruntime) == (20, "1.17")
    assert operators(job.quantized)["Gelu"] == 1


@pytest.mark.parametrize(
    ("opset", "keys", "expected"),
    [(19, {}, (19, "1.16")), (17, {"weight_dtype": "int4"}, (21, "1.19")), (28, {}, (27, "1.32"))],
)
def test_the_oldest_release_is_one_that_has_the_quantized_kernels(project, opset, keys, expected):
    report = project(block(opset, 10), count=4, **keys).convert().report
    assert (report.opset, report.oldest_onnxruntime) == expected


def test_the_compiled_model_imports_only_what_it_uses(project):
    job = project(residual_net())
    job.convert()
    model = onnx.load(job.output / "compiled" / "model.onnx")
    assert {o.domain for o in model.opset_import} == {node.domain for node in model.graph.node}


def test_capped_files_give_the_same_results_in_onnxruntime_1_16(project, in_old_release):
    late = block(21, 10, act="act = Gelu(h)")
    for model, keys in (
        (late, {"max_opset": 17, "max_ir_version": 8}),
        (late, {"max_ir_version": 8, "quant_type": "dynamic"}),
        (residual_net(), {}),
    ):
        job = project(model, **keys)
        assert job.convert().verdict == "good"
        assert max(versions(job)) <= (18, 8)
        for path in (job.quantized, job.output / "compiled" / "model.onnx"):
            feed = job.feed(99)
            assert sqnr(run(job.quantized, feed)[0], in_old_release(path, feed)[0]) > 45


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_cap_of_11_leaves_out_the_scales_for_each_channel(project, precision):
    job = project(block(20, 9, act="act = Gelu(h)"), max_opset=11, precision=precision)
    assert job.convert().verdict == "good"
    assert versions(job) == {(11, 6)}
    assert job.sqnr() > 30


def test_the_search_leaves_out_16_bits_under_a_cap(project):
    job = project(residual_net(), target="qnn", effort="default", min_sqnr_db=45)
    assert job.convert().report.opset == 21
    job.configure(max_opset=19)
    job.convert()
    assert versions(job) == {(17, 8)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_opset": 17, "activation_dtype": "uint16"}, "max_opset: .*need opset 21"),
        ({"max_ir_version": 9, "weight_dtype": "int4"}, "max_ir_version: .*IR version 10"),
        ({"max_opset": 12, "weight_granularity": "channel"}, "need opset 13"),
        ({"max_opset": 13}, r"the node kept \(Trilu\) cannot be written at opset 13"),
        ({"max_ir_version": 7, "precision": "bfp16"}, "a function, which needs 8"),
        ({"max_opset": 9}, "greater than or equal to 11"),
    ],
)
def test_what_a_cap_rules_out_is_refused(project, keys, message):
    model = build(
        "(float[8, 8] x) => (float[8, 8] y) { kept = Trilu(x) y = MatMul(kept, w) }", w=weight(8, 8)
    )
    with pytest.raises(QuantlineError, match=message):
        project(model, count=2, **keys).convert()


def test_a_tables_cap_is_checked(project):
    job = project(block(20, 9, act="act = Gelu(h)"), count=2)
    job.convert(until="quantize")
    (job.folder / "old.yaml").write_text("like: cpu\nname: old\nmax_opset: 17\nmax_ir_version: 8")
    result = cli("check", job.quantized, "--target", job.folder / "old.yaml")
    assert result.exit_code == 2
    assert "has opset 20" in result.output and "has IR version 9" in result.output


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (18, "y = ReduceMean<keepdims = 0>(x, last)"),
        (18, "y = ReduceMax<noop_with_empty_axes = 1>(x)"),
        (18, "a, y = Split<num_outputs = 2, axis = 2>(x)"),
        (18, 'y = Pad(x, border, "", last)'),
        (18, 'y = Resize<axes = [3]>(x, "", twice)'),
        (18, "y = Mish(x)"),
        (21, "y = GroupNormalization<num_groups = 2>(x, gamma, beta)"),
        (23, "y = RMSNormalization(x, row)"),
        (23, "y = Attention(x, x, x)"),
        (20, 'y = Gelu<approximate = "tanh">(x)'),
        (19, "y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)"),
        (17, "y = LayerNormalization<axis = 3>(x, row, row)"),
        (15, "s = Shape<start = 3>(x) f = CastLike(s, x) y = Mul(x, f)"),
        (14, "y = HardSwish(x)"),
        (13, "y = Softmax<axis = 1>(x)"),
        (13, "u = Unsqueeze(x, last) y = ReduceSum(u, last)"),
        (13, "more = GreaterOrEqual(x, row) y = Where(more, x, row)"),
    ],
)
def test_operators_compute_the_same_at_opset_11(project, opset, body):
    model = build(
        f"(float[1, 4, 5, 6] x) => (y) {{ {body} }}",
        opset,
        last=np.int64([-1]),
        border=np.int64([1, 2]),
        twice=np.float32([2]),
        gamma=normal(4),
        beta=normal(4, seed=1),
        row=normal(6),
    )
    job = project(model, count=2, max_opset=11)
    job.convert(until="prepare")
    assert versions(job) == {(11, 6)}
    onnx.checker.check_model(job.optimized, full_check=True)
    assert sqnr(run(model, job.feed(9)), run(job.optimized, job.feed(9))) > 100
