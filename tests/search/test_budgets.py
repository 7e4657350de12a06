"""Budgets steer the search, and hold on samples that the conversion never saw."""

import json

import numpy as np
import onnx
import pytest

from graphs import build, normal, run, weight
from projects import cli, target_file
from quantline.metrics.latency import Timing
from quantline.search.costs import Costs

WIDTH = 96


def noisy_classifier(lifts=(6, 12, 25, 50)):
    """Each layer's input rides on a constant, so each loses more in 8 bits than the one before."""
    body, constants = "", {}
    for n, lift in enumerate(lifts):
        body += (
            f" signs{n} = Mul(ones, lift{n}) up{n} = Add(t{n}, signs{n}) m{n} = MatMul(up{n}, w{n})"
            f" back{n} = Sub(m{n}, drop{n}) t{n + 1} = Sin(back{n})"
        )
        matrix = np.round(weight(WIDTH, WIDTH, seed=n) * 8) / 8
        constants |= {f"w{n}": matrix, f"lift{n}": float(lift), f"drop{n}": lift * matrix.sum(0)}
    return build(
        f"(float[N, {WIDTH}] t0) => (float[N, 10] logits) "
        f"{{{body} logits = MatMul(t{len(lifts)}, head)}}",
        ones=np.ones(WIDTH, np.float32),
        head=weight(WIDTH, 10),
        **constants,
    )


@pytest.fixture
def searched(project, tmp_path):
    def make(model=None, **keys):
        keys = {"effort": "default", "target": target_file(tmp_path), "quant_type": "static"} | keys
        return project(model or noisy_classifier(), count=120, **keys)

    return make


@pytest.fixture
def clock(monkeypatch):
    """Stands in for timing: a float layer takes 1 ms, and an integer one a quarter of that."""

    def costs(layers, *_):
        return Costs(dict.fromkeys(layers, 0.25), dict.fromkeys(layers, 1.0), 0, 0)

    def timing(evaluator, own, other, feed):
        def milliseconds(candidate):
            kernels = (
                evaluator.runtime.integer_kernels(candidate.load(), "") if candidate.is_ours else ()
            )
            names = ("m0", "m1", "m2", "m3", "logits")
            return sum(0.25 if any(k.startswith(n) for k in kernels) else 1 for n in names)

        return Timing.of([milliseconds(own)], [milliseconds(other)])

    monkeypatch.setattr("quantline.search.costs._on_this_cpu", costs)
    monkeypatch.setattr("quantline.metrics.evaluator.Evaluator.timing", timing)


def kept(job, count=4000):
    feed = {"t0": normal(count, WIDTH, seed=9999)}
    before, after = (run(model, feed)[0].argmax(1) for model in (job.model, job.quantized))
    return 100 * np.mean(before == after)


def test_a_tighter_budget_keeps_more_and_leaves_less_in_integers(searched):
    job, shares = searched(), []
    for least in (70, 90, 98):
        job.configure(min_agreement=least)
        result = job.convert()
        assert result.ok or result.report.task.agreement < least  # 20 samples can be unlucky
        assert kept(job) >= least - 1
        shares.append(result.report.integer_mac_share)
    assert shares[0] > shares[2] and shares[0] >= shares[1] >= shares[2]
    assert (result.report.task.metric, result.report.task.source) == ("top1", "held_out")
    assert result.report.task.samples == 20


def test_max_accuracy_drop_steers_without_reading_the_labels(searched):
    job = searched(data_dir="val", labels="labels.txt", max_accuracy_drop=25)
    (job.folder / "val").mkdir()
    inputs = normal(400, WIDTH, seed=77)
    for n, row in enumerate(inputs):
        np.save(job.folder / "val" / f"{n}.npy", row[None])
    labels = run(job.model, {"t0": inputs})[0].argmax(1)
    (job.folder / "labels.txt").write_text("".join(f"{n}.npy {c}\n" for n, c in enumerate(labels)))
    loose = job.convert().report
    job.configure(max_accuracy_drop=2)
    tight = job.convert()
    assert tight.ok and tight.report.evaluation.samples == 400
    assert tight.report.evaluation.figures[0].drop <= 2 < loose.evaluation.figures[0].drop
    assert tight.report.integer_mac_share < loose.integer_mac_share
    assert tight.report.evaluation.candidates_seen == 0


def test_a_function_that_compares_the_models_steers_with_no_data_dir(searched):
    job = searched(metric="own:same", min_agreement=97)
    (job.folder / "own.py").write_text(
        "def same(outputs, label, path, float_outputs):\n"
        "    agree = (outputs['logits'] > 0) == (float_outputs['logits'] > 0)\n"
        "    return agree.sum(), agree.size\n"
    )
    result = job.convert()
    before, after = job.outputs(count=300)
    assert result.ok and result.report.task.metric == "own:same"
    assert 96.5 < 100 * np.mean((before > 0) == (after > 0)) < 99.9


def test_a_function_that_needs_labels_steers_on_samples_that_are_not_reported(searched):
    job = searched(metric="mine:right", data_dir="val", labels="labels.txt", max_accuracy_drop=4)
    (job.folder / "mine.py").write_text(
        "def right(outputs, label, path):\n    return outputs['logits'].argmax() == label\n"
    )
    (job.folder / "val").mkdir()
    inputs = normal(300, WIDTH, seed=77)
    for n, row in enumerate(inputs):
        np.save(job.folder / "val" / f"{n}.npy", row[None])
    labels = run(job.model, {"t0": inputs})[0].argmax(1)
    (job.folder / "labels.txt").write_text("".join(f"{n}.npy {c}\n" for n, c in enumerate(labels)))
    printed = " ".join(cli("convert", job.config).output.split())
    evaluation = job.read("report")["evaluation"]
    assert (evaluation["samples"], evaluation["choosing_samples"]) == (150, 150)
    assert f"have seen {evaluation['candidates_seen']} candidates" in printed
    assert kept(job) > 95


def test_a_budget_on_an_unknown_task_is_refused_before_any_work(searched):
    model = build(
        "(float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Conv(x, w) }", w=weight(3, 3, 1, 1)
    )
    job = searched(model, min_agreement=95)
    for command in ("check", "convert"):
        result = cli(command, job.config)
        assert result.exit_code == 2
        assert "Set metric" in " ".join(result.output.split())
    assert not job.optimized.exists()


def test_a_budget_without_a_search_is_only_checked(searched):
    job = searched(noisy_classifier((300, 300)), effort="fast", min_agreement=99, run_on_bpu="m1")
    result = job.convert()
    assert "does not steer" in result.warnings[0]
    assert not result.ok and result.report.missed_limits[0].startswith("min_agreement is 99, but")


def test_a_low_limit_gives_up_no_accuracy_where_that_gains_nothing(searched):
    spread = np.geomspace(1, 300, 16, dtype=np.float32).reshape(16, 1, 1, 1)
    model = build(
        "(float[1, 16, 12, 12] x) => (float[1, 16, 12, 12] y) "
        "{ c = Conv(x, w) r = Relu(c) y = Conv<group = 16, pads = [1, 1, 1, 1]>(r, k) }",
        w=weight(16, 16, 1, 1) * spread / 150,
        k=weight(16, 1, 3, 3) / spread * 150,
    )
    job = searched(model)
    job.convert()
    by_default = job.sqnr()
    job.configure(min_sqnr_db=1)
    assert job.convert().report.integer_mac_share == 1
    assert job.sqnr() == pytest.approx(by_default) and by_default > 30


@pytest.mark.usefixtures("clock")
def test_min_speedup_gives_the_most_accurate_model_that_is_fast_enough(searched):
    job, found = searched(target="cpu"), []
    for least in (1.1, 1.7, 3.5):
        job.configure(min_speedup=least)
        report = job.convert().report
        assert not report.missed_limits
        found.append((report.latency.speedup, job.sqnr()))
    # With n of the five layers in integers, the model takes 5 − 0.75 n.
    assert [speedup for speedup, _ in found] == pytest.approx([5 / 4.25, 5 / 2.75, 4])
    assert found[0][1] > found[1][1] > found[2][1]


@pytest.mark.usefixtures("clock")
def test_a_speed_out_of_reach_gives_the_nearest_model_and_says_so(searched):
    job = searched(target="cpu", min_speedup=9)
    result = cli("convert", job.config)
    assert result.exit_code == 3
    assert "the model is 4.00× as fast as float. That is the fastest" in " ".join(
        result.output.split()
    )


def test_min_speedup_says_that_it_cannot_time_another_machine(searched):
    result = searched(min_speedup=9).convert()
    assert result.ok and "no effect, because this machine's timings" in result.warnings[0]


def test_max_size_mb_gives_the_most_accurate_model_that_fits(searched):
    model = build(
        "(float[N, 128] x) => (float[N, 128] y) "
        "{ a = MatMul(x, w0) b = MatMul(a, w1) c = MatMul(b, w2) y = MatMul(c, w3) }",
        **{f"w{n}": weight(128, 128, seed=n) for n in range(4)},
    )
    job, found = searched(model), []
    for most in (0.062, 0.09, 0.2):
        job.configure(max_size_mb=most)
        assert not job.convert().report.missed_limits
        assert job.quantized.stat().st_size <= most * 1e6
        found.append(job.sqnr())
    assert found[0] + 1 < found[1] < found[2] - 1
    job.configure(max_size_mb=0.01)
    (missed,) = job.convert().report.missed_limits
    assert f"has {job.quantized.stat().st_size / 1e6:.4g} MB. That is the smallest" in missed


def padded_encoder():
    """The embedding of the padding is so loud in one channel that it would drown the others."""
    return build(
        "(float[1, 8, 32] x, int64[1, 8] attention_mask) => (float[1, 8, 32] last_hidden_state) { "
        "a = MatMul(x, w) m = Cast<to = 1>(attention_mask) c = Unsqueeze(m, two) gap = Sub(one, c) "
        "loud = Mul(a, gain) wild = Sin(loud) junk = Mul(wild, gap) "
        "last_hidden_state = Add(a, junk) }",
        w=weight(32, 32),
        two=[2],
        one=1.0,
        gain=100.0,
    )


def test_noise_in_padding_costs_neither_speed_nor_the_verdict(project, tmp_path):
    def feed(seed):
        return {
            "x": normal(1, 8, 32, seed=seed),
            "attention_mask": np.int64([np.arange(8) < 3 + seed % 4]),
        }

    job = project(padded_encoder(), feed, effort="default", target=target_file(tmp_path))
    report = job.convert().report
    assert (report.verdict, report.integer_mac_share, report.task.metric) == (
        "good",
        1,
        "embedding",
    )
    assert report.outputs[0].sqnr_db < 15 and report.outputs[0].worst_slice.sqnr_db > 30
    assert "without padding" in report.verdict_reason


def test_padding_does_not_count_when_the_task_is_unknown_either(project, tmp_path):
    def feed(seed):
        return {"x": normal(1, 8, 32, seed=seed), "attention_mask": np.int64([np.arange(8) < 4])}

    model = padded_encoder()
    shape = onnx.numpy_helper.from_array(np.int64([1, 8, 2, 2, -1]), "shape")
    model.graph.initializer.append(shape)
    states = model.graph.output.pop().name
    model.graph.node.append(onnx.helper.make_node("Reshape", [states, "shape"], ["folded"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("folded", 1, [1, 8, 2, 2, None]))

    report = project(model, feed, effort="default", target=target_file(tmp_path)).convert().report
    assert (report.verdict, report.integer_mac_share, report.task) == ("good", 1, None)
    assert report.outputs[0].sqnr_db < 15 and "without padding" in report.verdict_reason


def test_an_accelerator_keeps_a_good_model_and_offers_the_more_accurate_one(searched):
    model = build(
        "(float[1, 16, 12, 12] x) => (float[1, 3, 12, 12] y) { a = Conv(x, w, lift) r = Relu(a) "
        "back = Sub(r, offset) y = Conv(back, v) }",
        w=weight(16, 16, 1, 1),
        v=weight(3, 16, 1, 1),
        lift=np.full(16, 55, np.float32),
        offset=55.0,
    )
    job = searched(model, target="tflite")
    printed = cli("convert", job.config).output
    report, before = job.read("report"), job.sqnr()
    assert (report["verdict"], report["integer_mac_share"]) == ("good", 1) and before < 25
    (offer,) = (step["offer"] for step in report["search"] if step["offer"])
    assert offer in printed
    assert cli("convert", job.config, "--set", offer.replace(": ", "=")).exit_code == 0
    assert job.sqnr() > before + 2 and job.read("report")["integer_mac_share"] < 1


@pytest.mark.parametrize("target", ["cpu", "qnn"])
@pytest.mark.usefixtures("clock")
def test_explore_gives_plans_that_replay_to_their_figures(searched, target, monkeypatch):
    job = searched(target=target, min_agreement=90)
    job.convert()
    chosen = job.quantized.read_bytes()
    monkeypatch.chdir(job.folder.parent)
    explored = cli("explore", job.config)
    assert explored.exit_code == 0 and job.quantized.read_bytes() == chosen
    hint = explored.output.partition("convert with --set ")[2].split()[0]
    assert cli("check", job.config, "--set", hint).exit_code == 0
    points = json.loads((job.output / "model_tradeoff.json").read_text())["points"]
    assert len(points) >= 5 and sum(point["chosen"] for point in points) == 1
    assert points[-1]["sqnr_db"] > points[0]["sqnr_db"] + 10
    assert (job.output / "model_tradeoff.html").read_text().count("<circle") == len(points)
    models = set()
    for point in points:
        job.configure(plan=f"model_output/{point['plan']}")
        report = job.convert().report
        assert report.task.agreement == point["agreement"]
        assert report.outputs[0].worst_slice.sqnr_db == pytest.approx(point["sqnr_db"], abs=0.01)
        assert report.sizes.quantized_bytes / 1e6 == pytest.approx(point["size_mb"], rel=0.01)
        assert not point["chosen"] or job.quantized.read_bytes() == chosen
        if target == "cpu":
            assert report.latency.speedup == point["speedup"]
        models.add(onnx.load(job.quantized).graph.SerializeToString())
    assert len(models) == len(points)


def test_explore_names_the_key_that_turns_the_search_off(searched):
    result = cli("explore", searched(effort="fast").config)
    assert result.exit_code == 2 and "effort" in result.output
