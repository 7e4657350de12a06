"""Text decoders with a cache, from a text file and a tokenizer."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from decoders import WIDTH, WORDS, decode, decoder, write_texts
from graphs import all_operators, all_stored, large_tensors
from projects import Project, cli
from streams import session

PROMPT = 7  # half of each text


def converted(folder, is_merged, loudness=0, **keys):
    keys |= {"cal_data_dir": "text.txt", "tokenizer": "tokenizer.json", "target": "arm"}
    job = Project(folder, decoder(is_merged, loudness), lambda _: {}, 0, **keys)
    job.ids = write_texts(folder)
    job.report = job.convert().report
    job.expected = log_shares(job.model, job.ids, job.ids.shape[1])  # this needs no cache
    job.actual = log_shares(job.quantized, job.ids, PROMPT)
    return job


def log_shares(model, texts, prompt):
    opened = session(model)
    logits = np.stack([decode(opened, ids, prompt) for ids in texts])
    return logits - np.log(np.exp(logits).sum(axis=2, keepdims=True))


def divergence(job):
    return np.mean(np.sum(np.exp(job.expected) * (job.expected - job.actual), axis=2))


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "merged"])
def job(request, tmp_path_factory):
    return converted(tmp_path_factory.mktemp("decoder"), request.param)


def test_the_figures_are_those_of_decoding_with_the_models_own_cache(job):
    was, now = (
        np.exp(-np.take_along_axis(logs[:, :-1], job.ids[:, 1:, None], 2).mean())
        for logs in (job.expected, job.actual)
    )
    figures = {figure.name: figure for figure in job.report.figures}
    perplexity, same = figures["perplexity"], job.expected.argmax(2) == job.actual.argmax(2)
    assert (perplexity.float_value, perplexity.value) == pytest.approx((was, now), rel=1e-5)
    assert figures["rise in perplexity (%)"].value == pytest.approx(100 * (now / was - 1), abs=1e-3)
    assert figures["KL divergence (nats a token)"].value == pytest.approx(divergence(job), rel=0.01)
    assert job.report.task.metric == "perplexity"
    assert job.report.task.agreement == pytest.approx(100 * same.mean(), abs=0.01)
    assert divergence(job) < 1e-3


def test_the_cache_is_state_without_the_key_and_is_not_judged(job):
    report = job.report
    assert [(one.output, one.input, one.empty_shape) for one in report.state] == [
        (f"present.0.{part}", f"past_key_values.0.{part}", [1, 1, 0, WIDTH])
        for part in ("key", "value")
    ]
    assert ([one.name for one in report.outputs], report.verdict) == (["logits"], "good")
    assert (report.step_errors.unit, report.step_errors.ends[-1]) == ("token", 14)
    assert not [text for text in report.warnings if "No sample reaches" in text]


def test_a_prompt_and_a_token_are_each_timed(job):
    page = (job.output / "model_report.html").read_text("utf-8")
    assert job.report.prefill.tokens == PROMPT
    assert job.report.prefill.latency != job.report.latency
    assert "Latency of a token" in page and f"A prompt of {PROMPT} tokens" in page


def test_the_tied_table_and_the_weights_of_both_halves_are_stored_once(job):
    assert large_tensors(job.model, WORDS * WIDTH) == {"float32": 2}
    assert large_tensors(job.quantized, WORDS * WIDTH) == {"int8": 1}
    assert large_tensors(job.quantized, WIDTH * WIDTH) == {"int8": 5}
    assert job.report.integer_mac_share > 0.8


def test_evaluate_gives_the_perplexity(job):
    result = cli("evaluate", job.config, "--set", "data_dir=text.txt")
    assert result.exit_code == 0, result.output
    was = np.exp(-np.take_along_axis(job.expected[:, :-1], job.ids[:, 1:, None], 2).mean())
    assert f"{was:.4g}" in result.output and "present" not in result.output


@pytest.mark.parametrize("is_merged", [False, True], ids=["plain", "merged"])
def test_4_bit_weights_are_blockwise_and_stored_once(tmp_path, is_merged):
    job = converted(tmp_path, is_merged, weight_dtype="int4")
    squares = [array for array in all_stored(job.quantized) if array.size == WIDTH * WIDTH]
    assert [array.dtype.name for array in squares] == ["int4"] * 4
    scales = [array for array in all_stored(job.quantized) if array.shape == (WIDTH // 32, WIDTH)]
    assert len(scales) == 4
    assert {one.domain for one in onnx.load(job.quantized).opset_import} == {""}
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = fused = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(job.quantized, options)
    assert all_operators(fused)["MatMulNBits"] == 4 * (1 + is_merged)
    assert large_tensors(job.quantized, WORDS * WIDTH) == {"int8": 1}  # the table and the head
    reported = next(one for one in job.report.figures if one.name.startswith("KL"))
    assert reported.value == pytest.approx(divergence(job), rel=0.01)
    assert divergence(job) < 0.02


@pytest.mark.parametrize("keys", [{}, {"weight_dtype": "int4"}], ids=["int8", "int4"])
def test_the_search_keeps_each_weight_of_a_merged_decoder_once(tmp_path, keys):
    job = converted(tmp_path, True, effort="default", **keys)
    sizes = [array.size for array in all_stored(job.quantized) if array.dtype != np.float32]
    assert sizes.count(WIDTH * WIDTH) == 4
    assert "float32" not in large_tensors(job.quantized, WIDTH * WIDTH)
    assert divergence(job) < 0.02


def test_nearly_constant_channels_are_centered_before_they_are_rounded(tmp_path):
    job = converted(tmp_path, False, loudness=30)
    plan, centered = json.loads((job.output / "model_plan.json").read_text()), divergence(job)
    assert (plan["choices"]["centered"], list(plan["offsets"])) == (["hidden"], ["logits"])
    plan["choices"]["centered"] = []
    (tmp_path / "plain.json").write_text(json.dumps(plan))
    job.convert(overrides=[f"plan={tmp_path / 'plain.json'}"])
    job.actual = log_shares(job.quantized, job.ids, PROMPT)
    assert centered < min(divergence(job) / 3, 1e-3)


def test_infer_spells_the_likeliest_next_token(tmp_path):
    job = converted(tmp_path, False, metric="perplexity")
    (tmp_path / "one.txt").write_text((tmp_path / "text.txt").read_text().splitlines()[0])
    last = job.expected[0, -1]
    printed = cli("infer", job.config, tmp_path / "one.txt").output
    assert f"'w{last.argmax()}' ({np.exp(last.max()):.1%})" in printed
