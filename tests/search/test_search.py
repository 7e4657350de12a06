"""Whole conversions with a search, on graphs that ruin plain quantization."""

import json
import shutil

import numpy as np
import onnx
import pytest

from graphs import build, normal, operators, residual_net, run, runtime_operators, sqnr, weight
from projects import cli, target_file
from quantline.metrics.noise import NoiseScore
from quantline.runtime.host import saturates as host_saturates
from quantline.search.costs import Costs
from quantline.search.timings import Timings
from quantline.search.trials import Trials

MAP = "float[1, 16, 12, 12]"
SPREAD = np.geomspace(1, 300, 16, dtype=np.float32).reshape(16, 1, 1, 1)


@pytest.fixture
def searched(project, tmp_path):
    def convert(*arguments, **keys):
        job = project(*arguments, **{"effort": "default", "target": target_file(tmp_path)} | keys)
        job.report = job.convert().report
        return job

    return convert


def uneven_depthwise(activation="Relu(c)"):
    return build(
        f"({MAP} x) => ({MAP} y) {{ c = Conv(x, w) r = {activation} "
        "d = Conv<group = 16, pads = [1, 1, 1, 1]>(r, k) y = Conv(d, v) }",
        w=weight(16, 16, 1, 1) * SPREAD / 150,
        k=weight(16, 1, 3, 3) / SPREAD * 150,
        v=weight(16, 16, 1, 1, seed=1),
        zero=0.0,
        six=6.0,
    )


def chain(length=6):
    """In the result of the third layer, a large constant drowns the signal."""
    body = "".join(f" t{n + 1} = Conv<pads = [1, 1, 1, 1]>(t{n}, w{n})" for n in range(length))
    body = body.replace("(t2, w2)", "(t2, w2, lift) up = Relu(t3) back = Sub(up, offset)").replace(
        "(t3, w3)", "(back, w3)"
    )
    weights = {f"w{n}": weight(16, 16, 3, 3, seed=n) for n in range(length)}
    lift = np.full(16, 300, np.float32)
    return build(f"({MAP} t0) => ({MAP} t{length}) {{{body}}}", lift=lift, offset=300.0, **weights)


def block(width=64):
    return build(
        f"(float[N, T, {width}] x) => (float[N, T, {width}] y) {{ s = Mul(x, loud) "
        "n = LayerNormalization(s, gamma) u = MatMul(n, w) a = Add(u, b) "
        "r = Relu(a) y = MatMul(r, v) }",
        loud=np.float32([100] + [1] * (width - 1)),
        gamma=np.ones(width, np.float32),
        w=weight(width, width) * np.float32([0.01] + [1] * (width - 1))[:, None],
        b=normal(width, scale=0.01),
        v=weight(width, width, seed=1),
    )


def tokens(seed, shape=(1, 24, 64)):
    return {"x": normal(*shape, seed=seed)}


@pytest.mark.parametrize("activation", ["Relu(c)", "Clip(c, zero, six)", "HardSwish(c)"])
def test_channels_300_times_apart_are_accurate_in_integers(searched, activation):
    job = searched(uneven_depthwise(activation))
    assert job.sqnr() > 25
    assert job.report.integer_mac_share == 1
    assert any(step.kept and "equalize" in step.name for step in job.report.search)


def test_fast_effort_leaves_a_layer_in_float_that_no_rule_evens_out(project, unmended):
    job = project(uneven_depthwise())
    reasons = {node.name: node.reason for node in job.convert().report.nodes}
    assert "very different ranges" in reasons["d"]
    assert job.read("report")["search"] == []


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_boxes_and_scores_from_one_layer_do_not_share_a_scale(searched, effort):
    sizes = np.float32([200] * 4 + [0.3] * 4).reshape(8, 1, 1, 1)
    model = build(
        f"({MAP} x) => (float[1, 8, 12, 12] y) {{ c = Conv(x, w) y = Conv(c, v) }}",
        w=weight(16, 16, 1, 1),
        v=weight(8, 16, 1, 1) * sizes,
    )
    job = searched(model, effort=effort)
    expected, actual = job.outputs()
    assert sqnr(expected[:, :, 4:], actual[:, :, 4:]) > 25
    assert (job.precisions()["c"], job.precisions()["y"]) == ("int8", "int8_weights")


def test_only_the_layer_at_fault_is_raised(searched):
    job = searched(chain())
    raised = {
        node.name: node.reason for node in job.report.nodes if node.precision == "int8_weights"
    }
    assert raised == {"t3": "raised to float to reach 25.5 dB"}
    assert job.sqnr() > 25
    assert runtime_operators(job.quantized)["QLinearConv"] == 5


@pytest.mark.parametrize(
    ("limit", "decibels"),
    [({"min_sqnr_db": 36}, 36), ({"min_sqnr_db": 60}, 60), ({"min_cosine": 0.9999}, 37)],
)
def test_a_limit_in_the_config_is_reached(searched, limit, decibels):
    job = searched(chain(), **limit)
    assert not job.report.missed_limits
    assert job.sqnr() > decibels


def test_an_outlier_channel_before_a_norm_is_smoothed_and_other_shapes_hold(searched):
    job = searched(block(), tokens, count=100)
    assert job.report.integer_mac_share == 1
    assert job.sqnr() > 25
    feed = tokens(5000, (4, 50, 64))
    assert sqnr(run(job.model, feed), run(job.quantized, feed)) > 25


@pytest.mark.parametrize("opset", [13, 18])
def test_one_loud_token_gets_a_range_for_each_row(searched, opset):
    def feed(seed):
        return {"x": normal(1, 24, 256, seed=seed) * np.float32([100] + [1] * 23)[:, None]}

    model = build(
        "(float[1, 24, 256] x) => (float[1, 24, 256] y) "
        "{ m = MatMul(x, w) a = Add(m, b) y = LpNormalization(a) }",
        opset,
        w=weight(256, 256),
        b=normal(256, scale=0.1),
    )
    job = searched(model, feed)
    assert job.read("plan")["choices"]["per_row"] == ["m"]
    assert job.report.integer_mac_share == 1
    assert job.sqnr() > 30


def test_quant_type_dynamic_has_no_static_range(project):
    job = project(residual_net(), quant_type="dynamic")
    job.convert()
    assert not operators(job.quantized)["QuantizeLinear"]
    assert runtime_operators(job.quantized)["DynamicQuantizeMatMul"] == 1
    assert (job.precisions()["y"], job.precisions()["stem"]) == ("dynamic", "int8_weights")
    assert job.sqnr() > 35


def test_a_technique_that_loses_is_dropped(searched, monkeypatch):
    def reckless(weights, step, hessian, limit):
        steps = weights / step
        return np.rint(steps / 8) * 8 * (np.abs(steps) < 120)

    monkeypatch.setattr("quantline.quantize.gptq._round_block", reckless)
    job = searched(residual_net())
    assert {step.name: step.kept for step in job.report.search}["GPTQ"] is False
    assert job.sqnr() > 30


@pytest.mark.parametrize("has_many_values", [True, False])
def test_a_baseline_that_is_lucky_on_few_samples_is_judged_on_more(
    searched, monkeypatch, has_many_values
):
    real = Trials.score

    def score(self, choices, samples):  # GPTQ halves the noise, except on two samples
        noise = np.full_like(real(self, choices, samples).noise, 1e-4)
        if not choices.compensate:
            noise[:2] /= 100
            noise[2:] *= 2
        return NoiseScore(noise)

    monkeypatch.setattr(Trials, "score", score)
    dense = build("(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=weight(64, 64))
    job = searched(chain() if has_many_values else dense)
    (step,) = (step for step in job.report.search if step.choice == "compensate")
    assert ("on 30 samples" in step.reason) is has_many_values
    assert step.kept or not has_many_values


@pytest.mark.parametrize(("level", "is_kept"), [(1e-2, True), (1e-4, False)])
def test_gptq_is_judged_on_the_weights_alone_if_the_aim_is_missed(
    searched, monkeypatch, level, is_kept
):
    real = Trials._score

    def score(self, choices, samples, metric):  # GPTQ seems to harm until all computes in float
        in_float = self.quantizer.layers.keys() <= choices.nodes.keys()
        factor = (0.1 if in_float else 2) if choices.compensate else 1
        return NoiseScore(np.full_like(real(self, choices, samples, metric).noise, level * factor))

    monkeypatch.setattr(Trials, "_score", score)
    assert searched(chain()).read("plan")["choices"]["compensate"] is is_kept


@pytest.mark.parametrize("keys", [{"calibration_type": "mix"}, {"effort": "max"}])
def test_a_tensor_can_get_its_own_range_method(searched, keys):
    def feed(seed):  # the spike sets the range, but the first layer cannot see it
        x = normal(1, 16, 12, 12, seed=seed)
        x[0, :, 0, 1] = 1000 * (seed % 4 == 0)
        return {"x": x}

    model = build(
        f"({MAP} x) => (float[1, 16, 6, 6] y) "
        "{ c = Conv<strides = [2, 2]>(x, w) y = Conv(c, w) }",
        w=weight(16, 16, 1, 1),
    )
    job = searched(model, feed, **keys)
    choices = job.read("plan")["choices"]
    assert choices["tensor_methods"].get("x", choices["range_method"]) in ("kl", "average")


def test_excluded_nodes_stay_float_through_the_search(searched):
    assert searched(chain(), exclude="t5").precisions()["t5"] == "float32"


def clock(monkeypatch, slow_layers):
    """Stands in for timing: the named layers are 3× slower in integers, the others 3× faster."""

    def costs(layers, *_):
        integer = {name: 3.0 if name in slow_layers else 1 / 3 for name in layers}
        return Costs(integer, dict.fromkeys(layers, 1.0), 0, 0)

    monkeypatch.setattr("quantline.search.costs._on_this_cpu", costs)
    monkeypatch.setattr("quantline.search.timings.Timings.slowdown", lambda *_: 0.5)


def test_a_layer_that_is_slower_in_integers_keeps_only_its_8_bit_weights(searched, monkeypatch):
    clock(monkeypatch, {"stem"})
    job = searched(residual_net(), target="cpu")
    assert (job.precisions()["stem"], job.precisions()["inner"]) == ("int8_weights", "int8")
    assert "slower" in job.report.nodes[0].reason


def test_a_model_that_is_slower_in_integers_computes_in_float(searched, monkeypatch):
    clock(monkeypatch, set())
    monkeypatch.setattr("quantline.search.timings.Timings.slowdown", lambda *_: 1.5)
    monkeypatch.setattr("quantline.metrics.evaluator.Evaluator.relative_time", lambda *_: 1.5)
    job = searched(residual_net(), target="cpu")
    assert job.report.integer_mac_share == 0
    assert job.report.sizes.ratio < 0.35
    assert "100% of the work stays in float" in [finding.title for finding in job.report.findings]


def attention(opset=17, loud=1):
    """Two heads. With `loud`, the second's keys have a large offset, which Softmax ignores."""
    body = "".join(
        f" q{n} = MatMul(x, wq{n}) p{n} = MatMul(x, wk{n}) k{n} = Add(p{n}, lift{n})"
        f" t{n} = Transpose<perm = [0, 2, 1]>(k{n}) s{n} = MatMul(q{n}, t{n})"
        f" m{n} = Mul(s{n}, eighth) a{n} = Softmax(m{n}) o{n} = MatMul(a{n}, x)"
        for n in range(2)
    )
    names = ("wq0", "wk0", "wq1", "wk1")
    return build(
        f"(float[B, T, 64] x) => (float[B, T, 64] y) {{ {body} y = Add(o0, o1) }}",
        opset,
        **{name: weight(64, 64, seed=seed) for seed, name in enumerate(names)},
        lift0=normal(64, scale=0.1),
        lift1=normal(64, scale=0.1 * loud),
        eighth=0.125,
    )


def sentence(seed, shape=(1, 24, 64)):
    return {"x": normal(*shape, seed=seed)}


@pytest.mark.parametrize(("opset", "saturates"), [(13, False), (18, False), (17, True)])
def test_attention_scores_run_in_integers_where_that_is_faster(
    searched, monkeypatch, opset, saturates
):
    clock(monkeypatch, set())
    monkeypatch.setattr(
        "quantline.workflow.choices._needs_pair_limit", lambda _: saturates or host_saturates()
    )
    job = searched(attention(opset), sentence, target="cpu")
    kernels = {node.name: node.integer_kernel for node in job.report.nodes}
    assert [kernels[name] for name in ("s0", "s1", "o0")] == [True, True, False]
    assert not job.report.violations
    for feed in (sentence(5000, (3, 50, 64)), sentence(5001, (1, 1, 64))):
        assert sqnr(run(job.model, feed), run(job.quantized, feed)) > 27
    assert np.isfinite(run(job.quantized, {"x": np.zeros((1, 4, 64), np.float32)})).all()
    assert run(job.quantized, sentence(0, (0, 4, 64)))[0].shape == (0, 4, 64)

    first, model = job.quantized.read_bytes(), onnx.load(job.quantized)
    model.graph.output.add(name="s0_keys_quantized")
    keys = run(model, sentence(0))[-1]
    assert np.abs(keys).max() == (64 if saturates or host_saturates() else 127)
    job.convert(force=True)
    assert job.quantized.read_bytes() == first


def test_keys_that_round_badly_keep_their_scores_in_float(searched, monkeypatch):
    clock(monkeypatch, set())
    job = searched(attention(loud=1000), sentence, target="cpu")
    assert job.read("plan")["choices"]["integer_scores"] == ["s0"]
    assert job.sqnr() > 25


@pytest.mark.parametrize(
    ("slowdown", "keys", "expected"),
    [(1.2, {}, []), (0.5, {"quant_type": "static"}, []), (0.5, {"exclude": "s0"}, ["s1"])],
)
def test_a_clear_slowdown_or_the_config_keeps_scores_in_float(
    searched, monkeypatch, slowdown, keys, expected
):
    clock(monkeypatch, set())
    monkeypatch.setattr(
        Timings, "slowdown", lambda _, choices, *__: slowdown if choices.integer_scores else 0.5
    )
    job = searched(attention(), sentence, target="cpu", **keys)
    assert job.read("plan")["choices"]["integer_scores"] == expected


def test_other_timings_do_not_change_a_rerun_or_a_replay(searched, monkeypatch, tmp_path):
    clock(monkeypatch, {"d"})
    job = searched(uneven_depthwise(), target="cpu")
    first = job.quantized.read_bytes()
    clock(monkeypatch, {"c", "y"})
    job.convert(force=True)
    assert job.quantized.read_bytes() == first

    shutil.move(job.output / "model_plan.json", tmp_path / "saved.json")
    shutil.rmtree(job.output)
    job.convert(overrides=["plan=saved.json", "effort="])
    assert job.quantized.read_bytes() == first
    job.convert()
    assert job.quantized.read_bytes() != first


def test_a_plan_for_something_else_is_refused(project, tmp_path):
    job = project(chain())
    job.convert()
    plan = job.read("plan")
    for content, cause in [
        (plan | {"graph": "0"}, "another graph"),
        (plan | {"format_version": 99}, "Upgrade"),
        ({"format_version": 1}, "damaged"),
        (plan | {"choices": {"equalized": {"t1": [1, 2]}}}, "another graph"),
        (plan | {"choices": {"per_row": ["t1"]}}, "another graph"),
    ]:
        (tmp_path / "saved.json").write_text(json.dumps(content))
        result = cli("convert", job.config, "--set", "plan=saved.json")
        assert result.exit_code == 2
        assert cause in result.stderr


def test_weights_keep_the_equalization_that_they_need_in_float(searched, monkeypatch):
    clock(monkeypatch, {"y"})
    loud = np.float32([300] + [1] * 63)
    model = build(
        "(float[8, 64] x) => (float[8, 64] y) { y = MatMul(x, w) }",
        w=weight(64, 64) / loud[:, None],
    )
    job = searched(model, lambda seed: {"x": normal(8, 64, seed=seed) * loud}, target="cpu")
    assert job.precisions()["y"] == "int8_weights"
    assert job.sqnr() > 35
    assert not any(step.kept and step.choice == "dynamic" for step in job.report.search)


@pytest.mark.parametrize("seed", range(4))
def test_a_search_on_little_data_is_no_worse_than_none(searched, seed):
    model = build(
        "(float[1, 16] x) => (float[1, 16] y) { m = MatMul(x, w) r = Relu(m) y = MatMul(r, v) }",
        w=weight(16, 16, seed=seed),
        v=weight(16, 16, seed=seed + 9),
    )
    job = searched(model)
    with_search = sqnr(*job.outputs(count=150))
    job.convert(overrides=["effort=fast"])
    assert with_search > sqnr(*job.outputs(count=150)) - 1
