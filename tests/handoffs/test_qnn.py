"""QNN takes a node only between Q/DQ pairs of one type."""

import numpy as np
import onnx
import pytest

from graphs import build, normal, operators, read_types, residual_net, stored, weight
from other_side import loose_qnn_nodes
from projects import cli, write_photos


def norms():
    return build(
        """(float[1, 3, 8, 8] x) => (float[1, 8, 8, 6] y) {
            first = Conv<pads = [1, 1, 1, 1]>(x, w)
            bent = PRelu(first, slope)
            unit = InstanceNormalization(bent, gamma, beta)
            rows = LayerNormalization(unit, gamma, beta)
            product = MatMul(rows, v)
            y = Add(product, b)
        }""",
        w=weight(8, 3, 3, 3),
        slope=np.abs(normal(8, 1, 1, scale=0.2)),
        gamma=1 + normal(8, scale=0.1),
        beta=normal(8, scale=0.3),
        v=weight(8, 6),
        b=normal(6),
    )


def branching():
    return build(
        """(float[1, 8] x, bool flag) => (float[1, 4] y) {
            product = MatMul(x, w)
            y = If(flag) <
                then_branch = a () => (float[1, 4] one) { one = MatMul(product, v) },
                else_branch = b () => (float[1, 4] two) { two = Abs(product) }
            >
        }""",
        w=weight(8, 4),
        v=weight(4, 4),
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"effort": "default", "min_sqnr_db": 45},
        {"node_info": {"inner": {"OutputType": "int16"}}},
        {"node_info": {"sum": {"InputType0": "int16"}, "y": {"InputType0": "int16"}}},
    ],
)
def test_a_change_of_type_is_a_pair_of_its_own(project, keys):
    job = project(residual_net(), target="qnn", **keys)
    report = job.convert().report
    kinds = {a.dtype.name for n, a in stored(onnx.load(job.quantized)).items() if "zero_point" in n}
    assert {"uint8", "uint16"} <= kinds
    assert (loose_qnn_nodes(job.quantized), report.violations) == ({}, [])
    assert job.sqnr() > 33


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_prelu_and_the_norms_run_in_integers(project, dtype):
    job = project(norms(), target="qnn", activation_dtype=dtype)
    report = job.convert().report
    assert (loose_qnn_nodes(job.quantized), report.violations) == ({}, [])
    types = read_types(job.quantized)
    assert types["unit"] == types["rows"] == [dtype, "uint8", "int32"]
    assert job.sqnr() > 25


@pytest.mark.parametrize("form", ["rgb", "bgr", "yuv444", "nv12"])
def test_the_input_adapter_runs_in_integers(project, form):
    keys = {"input_type_train": "rgb", "input_type_rt": form, "input_layout_rt": "NHWC"}
    keys |= {"mean_value": "120 110 100", "std_value": "58 57 56", "preprocess_on": True}
    job = project(residual_net("1, 3, 16, 16"), count=0, target="qnn", **keys)
    write_photos(job.folder / "x", 12)
    report = job.convert().report
    assert (loose_qnn_nodes(job.quantized), report.violations) == ({}, [])
    assert (report.verdict, operators(job.quantized)["Cast"]) == ("good", 0)


def test_a_float_node_is_a_violation_unless_the_config_allows_it(project):
    model = build(
        "(float[1, 8] x) => (float[1, 4] y) { product = MatMul(x, w) y = Floor(product) }",
        w=weight(8, 4) * 50,
    )
    job = project(model, target="qnn")
    report = job.convert().report
    assert report.verdict == "degraded" and report.violations[0].startswith("y: Floor is in float")
    assert cli("check", job.quantized, "--target", "qnn").exit_code == 2
    job.configure(integer_only=False)
    report = job.convert().report
    assert (report.verdict, report.violations, report.float_nodes) == ("good", [], ["y"])
    assert cli("check", job.quantized, "--target", "qnn").exit_code == 0


def test_a_model_of_which_only_the_weights_are_quantized_is_checked(project):
    feed = lambda seed: {"x": normal(1, 8, seed=seed), "flag": np.array(seed % 2 == 0)}  # noqa: E731
    job = project(branching(), feed, target="qnn", exclude="product")
    assert job.convert().report.violations == ["y: qnn has no If."]
    assert "QuantizeLinear" not in operators(job.quantized)
    result = cli("check", job.quantized, "--target", "qnn")
    assert result.exit_code == 2 and "qnn has no If" in result.output
    result = cli("check", job.model_path, "--target", "qnn")
    assert result.exit_code == 0 and "qnn has no If" in result.output


def test_a_plan_from_before_qnn_kept_to_integers_replays(project):
    job = project(residual_net(), target="qnn", integer_only=False, exclude="inner")
    job.convert()
    first, plan = job.quantized.read_bytes(), job.output / "model_plan.json"
    (job.folder / "plan.json").write_text(plan.read_text().replace('"integer_only": false,', ""))
    job.configure(integer_only=None, exclude=None, plan="plan.json")
    job.convert()
    assert job.quantized.read_bytes() == first
