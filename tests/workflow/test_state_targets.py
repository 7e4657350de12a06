"""A model with state, on each target and through each door."""

import numpy as np
import pytest
import yaml

import quantline
from compilers import needs_litert, needs_openvino, needs_tvm, needs_vela
from graphs import build, normal, run, sqnr, weight
from projects import Project, cli
from sequences import WORDS, sentences, tokenizer

STEPS = 12


def leaky_sum():
    """Its state decays slowly, so rounding errors build up over the steps."""
    return build(
        """(float[N, 16] x, float[N, 32] h) => (float[N, 8] y, float[N, 32] next_h) {
            heard = MatMul(x, w1)
            kept = MatMul(h, w2)
            next_h = Add(heard, kept)
            y = MatMul(next_h, w3)
        }""",
        w1=weight(16, 32),
        w2=np.linalg.qr(normal(32, 32))[0] * np.float32(0.98),
        w3=weight(32, 8),
    )


def stream(folder, **keys):
    def feed(seed):
        return {"x": normal(STEPS, 16, seed=seed)}

    return Project(folder, leaky_sum(), feed, count=6, state={"next_h": "h"}, **keys)


def decoder(folder, **keys):
    model = build(
        """(int64[batch, length] input_ids, float[batch, 1, past, 32] "past_key_values.0.key")
            => (float[batch, length, 12] logits, float[batch, 1, total, 32] "present.0.key") {
            word = Gather(words, input_ids)
            key = MatMul(word, w1)
            keys = Unsqueeze(key, one)
            "present.0.key" = Concat<axis = 2>("past_key_values.0.key", keys)
            recalled = ReduceMean<axes = [2], keepdims = 0>("present.0.key")
            both = Add(word, recalled)
            logits = MatMul(both, w2)
        }""",
        words=normal(len(WORDS), 32),
        w1=weight(32, 32),
        w2=weight(32, len(WORDS)),
        one=[1],
    )
    job = Project(folder, model, lambda _: {}, count=0, tokenizer="tokenizer.json")
    tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text("\n".join(sentences(6)))
    job.configure(cal_data_dir="text.txt", **keys)
    return job


def streamed(model, seed):
    state, results = np.zeros((1, 32), np.float32), []
    for step in normal(STEPS, 16, seed=seed):
        result, state = run(model, {"x": step[None], "h": state})
        results.append(result)
    return results


@pytest.mark.parametrize("target", ["arm", "qnn", "ryzenai"])
def test_the_report_has_the_error_of_the_model_on_its_own_state(target, tmp_path):
    job = stream(tmp_path, target=target)
    job.convert()
    report = job.read("report")
    own = sqnr(*([streamed(m, seed) for seed in range(6)] for m in (job.model, job.quantized)))
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(own, abs=0.1)
    assert (report["verdict"], report["violations"]) == ("good", [])


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("openvino", marks=needs_openvino),
        pytest.param("llvm", marks=needs_tvm),
        pytest.param("tflite", marks=needs_litert),
        pytest.param("ethos-u", marks=needs_vela),
    ],
)
def test_a_compiled_folder_is_judged_on_its_own_state(target, tmp_path):
    job = stream(tmp_path, target=target)
    job.convert()
    folder, results = quantline.load(job.output / "compiled"), []
    for seed in range(6):
        state = np.zeros((1, 32), np.float32)
        for step in normal(STEPS, 16, seed=seed):
            result, state = folder.run({"x": step[None], "h": state})
            results.append(result)
    own = sqnr([y for seed in range(6) for y in streamed(job.model, seed)], results)
    assert job.read("report")["device_check"]["sqnr_db"] == pytest.approx(own, abs=0.1)


def test_the_bpu_folder_has_single_steps_with_the_float_state(tmp_path):
    job = stream(tmp_path, target="bpu")
    job.convert()
    folder = job.output / "compiled"
    keys = yaml.safe_load((folder / "config.yaml").read_text())["input_parameters"]
    assert (keys["input_name"], keys["input_shape"]) == ("x;h", "1x16;1x32")
    steps, states = (
        [np.fromfile(path, np.float32)[None] for path in sorted((folder / name).iterdir())]
        for name in ("calibration_0", "calibration_1")
    )
    assert len(steps) == len(states) == 6 * STEPS
    assert not states[0].any()
    assert sqnr(run(job.model, {"x": steps[3], "h": states[3]})[1], states[4]) > 100


@pytest.mark.parametrize(
    "target",
    ["qnn", pytest.param("llvm", marks=needs_tvm), pytest.param("tflite", marks=needs_litert)],
)
@pytest.mark.parametrize("command", ["check", "convert"])
def test_a_growing_cache_is_refused_where_sizes_are_fixed(command, target, tmp_path):
    result = cli(command, decoder(tmp_path, target=target).config)
    assert result.exit_code == 2
    assert "grows with each step. Export the model" in " ".join(result.output.split())


def test_a_growing_cache_costs_only_the_folder_that_nobody_asked_for(tmp_path):
    job = decoder(tmp_path, target="bpu")
    job.convert()
    assert "grows with each step" in job.read("report")["device_check"]["reason"]
    assert not (job.output / "compiled").exists()


def test_explore_judges_on_the_models_own_state(tmp_path):
    job = stream(tmp_path, effort="default")
    assert cli("explore", job.config).exit_code == 0
    point = min(job.read("tradeoff")["points"], key=lambda point: point["sqnr_db"])
    job.configure(plan=str(job.output / point["plan"]))
    job.convert()
    assert job.read("report")["outputs"][0]["sqnr_db"] == pytest.approx(point["sqnr_db"], abs=0.1)


@pytest.mark.filterwarnings("ignore")
def test_single_steps_from_a_program_are_not_taken_for_sequences():
    model = quantline.from_onnx(leaky_sum())
    model.calibrate([{"x": normal(1, 16, seed=n), "h": normal(1, 32, seed=n)} for n in range(4)])
    with pytest.raises(quantline.QuantlineError, match=r"use quantline\.convert"):
        model.quantize(state={"next_h": "h"})
