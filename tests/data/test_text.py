"""Sentences as a model's samples, against the tokenizers package itself."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import run, sqnr
from projects import Project, cli, target_file
from quantline.config.load import load_config
from quantline.data.dataset import Dataset, ReadOptions
from quantline.data.listing import list_inputs
from quantline.errors import QuantlineError
from quantline.progress import Progress
from quantline.signature import InputSpec
from quantline.workflow.runner import new_run
from sequences import encoder, sentences, tokenizer

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer().save("tokenizer.json")
    Path("sentences.txt").write_text("\n".join(sentences(40)), "utf-8")
    keys = {"cal_data_dir": "sentences.txt", "tokenizer": "tokenizer.json"}
    return Project(tmp_path, encoder(), feed=lambda seed: {}, **keys)


def expected(*parts, length, direction="right"):
    oracle = tokenizer()
    oracle.enable_truncation(length)
    oracle.enable_padding(length=length, pad_id=3, direction=direction)
    encoding = oracle.encode(*parts)
    rows = (encoding.ids, encoding.attention_mask, encoding.type_ids)
    return {name: [row] for name, row in zip(INPUTS, rows, strict=True)}


def listed(feed):
    return {name: array.tolist() for name, array in feed.items()}


def preprocessed(job, *overrides):
    with new_run(*load_config(job.config, overrides), Progress()) as stages:
        return stages.preprocessed.samples, " ".join(stages.warnings)


def items_of(split):
    return {item.name: item for s in split.all() for item, _ in s.by_item(s.feed(), {})}


def feeds(specs, name="sentences.txt"):
    inputs = [InputSpec(name, np.dtype(dtype), shape) for name, dtype, shape in specs]
    columns = [listing.files for listing in list_inputs([Path(name)], inputs)]
    dataset = Dataset(inputs, columns, ReadOptions("", list, [], tokenizer=Path("tokenizer.json")))
    return [sample.feed() for sample in dataset.samples(dataset.items)]


def said(result):
    return " ".join(result.output.split())


def test_calibration_items_have_their_line_their_text_and_the_tokenizers_values(job):
    split, warnings = preprocessed(job, "max_samples=20")
    items = items_of(split)
    assert (len(items), warnings) == (20, "")
    for line, text in list(enumerate(sentences(40), 1))[::2]:
        item = items[f"sentences.txt:{line}"]
        assert (item.text, listed(item.feed)) == (text, expected(text, length=16))


@pytest.mark.parametrize(("shape", "length"), [("1x9", 9), ("4x20", 20)])
def test_a_fixed_shape_pads_truncates_and_gathers(job, shape, length):
    split, warnings = preprocessed(job, f"input_shape={shape}", "max_samples=39")
    assert len(items := items_of(split)) == 39
    assert all(listed(i.feed) == expected(i.text, length=length) for i in items.values())
    assert ("are cut to 9 tokens" in warnings) == (length == 9)


@pytest.mark.parametrize(("rows", "own", "limit"), [(24, None, 24), (34, 99, 32), (24, 20, 20)])
def test_one_long_sentence_is_cut_to_the_limit_and_lengthens_no_other(job, rows, own, limit):
    onnx.save(encoder(positions=rows), job.model_path)
    if own:
        limited = tokenizer()
        limited.enable_truncation(own)
        limited.save("tokenizer.json")
    Path("sentences.txt").write_text("\n".join(["cat " * 50, *sentences(20)]), "utf-8")
    split, warnings = preprocessed(job)
    items = items_of(split)
    long = items.pop("sentences.txt:1")
    assert listed(long.feed) == expected("cat " * 50, length=limit)
    assert {item.feed["input_ids"].shape for item in items.values()} == {(1, 16)}
    assert split.fit[0].feed()["input_ids"].shape == (1, 16)
    assert f"1 of 21 sentences are cut to {limit} tokens" in warnings


def test_pairs_left_padding_and_other_names(job):
    left = tokenizer()
    left.enable_padding(direction="left", pad_id=3, length=99)
    left.save("tokenizer.json")
    Path("pairs.csv").write_text("sentence1,sentence2\nthe cat,sat\n")
    names = ("serving_input_word_ids:0", "input_mask", "segment_ids", "position_ids")
    (feed,) = feeds([(name, "int32", (8,)) for name in names], "pairs.csv")
    wanted = [rows[0] for rows in expected("the cat", "sat", length=8, direction="left").values()]
    assert list(listed(feed).values()) == [*wanted, [0, 0, 0, 1, 2, 3, 4, 5]]
    assert {array.dtype.name for array in feed.values()} == {"int32"}


def test_a_model_without_a_mask_gets_no_padding(job):
    found = [feed["x"].tolist() for feed in feeds([("x", "int64", (None, None))])]
    assert found == [[tokenizer().encode(text).ids] for text in sentences(40)]


@pytest.mark.parametrize(
    "other", [("pixels", "float32", (1, 8)), ("decoder_input_ids", "int64", (1, 8))]
)
def test_an_input_that_no_tokenizer_feeds_is_named(job, other):
    with pytest.raises(QuantlineError, match=f"cannot feed the input '{other[0]}'"):
        feeds([("input_ids", "int64", (1, 8)), other])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tokenizer=", "holds text, which needs the key tokenizer"),
        ("tokenizer=sentences.txt", "Cannot read the tokenizer sentences.txt"),
        ("tokenizer=larger.json", "the model's table has 12 rows"),
        ("cal_data_dir=absent.txt", "Cannot read absent.txt"),
        ("cal_data_dir=texts", "give their file, such as texts/a.txt"),
        ("input_shape=1x30", "only 24 positions"),
        ("input_shape=1x8;1x9;1x8", "they take 8 and 9"),
    ],
)
def test_bad_input_is_exit_2_with_its_cause(job, override, message):
    larger = tokenizer()
    larger.add_tokens(["cat sat"])
    larger.save("larger.json")
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("the cat")
    result = cli("check", job.config, "--set", override)
    assert (result.exit_code, message in said(result)) == (2, True), result.output


def test_a_missing_extra_gives_the_install_command(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    result = cli("check", job.config)
    assert (result.exit_code, 'pip install ".[text]"' in said(result)) == (2, True)


@pytest.mark.parametrize(
    ("override", "key"),
    [("cal_data_dir=tensors", "tokenizer"), ("sample_rate=8000", "sample_rate")],
)
def test_a_key_without_its_data_has_no_effect(job, override, key):
    (warning,) = load_config(job.config, [override])[1]
    assert f"{key}: no effect" in warning


def test_a_label_column_gives_the_accuracy(job):
    texts = sentences(20, seed=1)
    best = [run(job.model, expected(text, length=16))[0].argmax() for text in texts]
    rows = [f"{texts[n]},{(best[n] + (n < 5)) % 3}" for n in range(20)]
    Path("test.csv").write_text("\n".join(["text,label", *rows, "the cat,"]), "utf-8")
    result = cli("evaluate", job.config, "--float", "--set", "data_dir=test.csv")
    assert "1 of 21 sentences have no label and are left out, first test.csv:22" in said(result)
    assert job.read("evaluation")["figures"][0]["float_value"] == 75


def test_a_cached_evaluation_follows_the_text_and_the_tokenizer(job):
    def is_cached():
        lines = cli("evaluate", job.config, "--float").output.splitlines()
        (line,) = (line for line in lines if "samples in sentences.txt" in line)
        return "cached" in line

    job.configure(data_dir="sentences.txt", calibration_type="skip")
    assert [is_cached(), is_cached()] == [False, True]
    Path("sentences.txt").write_text("\n".join(sentences(40, seed=1)), "utf-8")
    assert [is_cached(), is_cached()] == [False, True]
    other = tokenizer()
    other.enable_truncation(4)
    other.save("tokenizer.json")
    assert not is_cached()


def test_only_sentences_that_calibrated_count_as_shared(job):
    result = cli(
        "evaluate", job.config, "--set", "data_dir=sentences.txt", "--set", "max_samples=8"
    )
    assert "8 of the 40 evaluation samples are calibration samples too" in said(result)


@pytest.mark.parametrize("mapping", ["sentences.txt", "input_ids;sentences.txt"])
def test_quantize_takes_a_text_file(job, mapping):
    flags = ("-c", mapping, "--set", "tokenizer=tokenizer.json", "--effort", "fast")
    assert (result := cli("quantize", "model.onnx", *flags)).exit_code == 0, result.output
    feed = expected("the dog sat , a cat ran", length=11)
    assert sqnr(run(job.model, feed), run("model_quant.onnx", feed)) > 20


@pytest.mark.parametrize("form", ["dynamic", "input_batch", "static target"])
def test_infer_names_each_sentence_by_its_line(job, form):
    if form == "static target":
        job.configure(target=target_file(job.folder, static_graph=True))
    job.configure(input_batch=3 if form == "input_batch" else 1)
    Path("new.txt").write_text("the cat\n\na dog sat\n")
    assert (result := cli("infer", job.config, "new.txt")).exit_code == 0, result.output
    assert [word for word in said(result).split() if "new.txt" in word] == [
        "new.txt:1",
        "new.txt:3",
    ]


@pytest.mark.parametrize("data", ["texts", "texts/mine.txt"])
def test_init_finds_the_tokenizer_above_the_model(job, data):
    for old, new in (("model.onnx", "onnx/model.onnx"), ("sentences.txt", "texts/mine.txt")):
        Path(new).parent.mkdir()
        Path(old).rename(new)
    assert cli("init", "onnx/model.onnx", "--data", data).exit_code == 0
    assert "  # metric: top1" in Path("model.yaml").read_text()
    job.config = job.folder / "model.yaml"
    split, warnings = preprocessed(job)
    assert (split.total, warnings) == (40, "")
