"""The sample's own scripts and config, on a tiny encoder so that nothing is downloaded."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from graphs import build, normal, run, sqnr, weight
from projects import snapshot

ROOT = Path(__file__).parents[2]
WORDS = [
    "[PAD]",
    "[UNK]",
    "the",
    "a",
    "is",
    "of",
    "to",
    "in",
    "and",
    "object",
    "class",
    "name",
    "if",
    "be",
    "are",
    "an",
    "for",
    "that",
]
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def encoder():
    return build(
        """(int64[N, L] input_ids, int64[N, L] attention_mask, int64[N, L] token_type_ids)
            => (float[N, L, 32] y) {
            word = Gather(words, input_ids)
            segment = Gather(segments, token_type_ids)
            position = Gather(masks, attention_mask)
            both = Add(word, segment)
            embedded = Add(both, position)
            y = MatMul(embedded, w)
        }""",
        words=normal(len(WORDS), 32),
        segments=normal(2, 32, seed=1),
        masks=normal(2, 32, seed=2),
        w=weight(32, 32),
    )


@pytest.fixture
def sample(tmp_path):
    root = tmp_path / "my checkout"
    made = ("*.onnx", "images", "calibration_data*", "tokenizer.json", "*.txt")
    for folder in ("samples", "configs"):
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns(*made))
    (tmp_path / "my files").mkdir()
    onnx.save(encoder(), tmp_path / "my files" / "model.onnx")
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "my files" / "tokenizer.json"))
    return root / "samples" / "minilm"


def script(sample, name, *arguments, **variables):
    defaults = {
        "QUANTLINE_PYTHON": sys.executable,
        "MINILM_FILES": "my files",
        "HF_HUB_OFFLINE": "1",
    }
    return subprocess.run(
        [sample / name, *arguments],
        env=os.environ | defaults | variables,
        cwd=sample.parents[2],
        capture_output=True,
        text=True,
    )


def test_the_sample_builds_a_model_that_takes_other_shapes(sample):
    assert script(sample, "00_init.sh").returncode == 0
    assert len(set((sample / "sentences.txt").read_text("utf-8").splitlines())) == 100
    before = snapshot(sample)
    for name in ("00_init.sh", "01_check.sh", "02_preprocess.sh"):
        assert script(sample, name).returncode == 0
    assert snapshot(sample) == before

    built = script(sample, "03_build.sh", "--set", "effort=fast")
    assert built.returncode == 0, built.stderr
    quantized = sample.parents[1] / "model_output" / "minilm" / "minilm_quantized_model.onnx"
    ids = np.random.default_rng(0).integers(1, len(WORDS), (4, 10))
    batch = dict(zip(INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))
    assert sqnr(run(encoder(), batch), run(quantized, batch)) > 25

    assert "sentences.txt:1" in script(sample, "04_inference.sh", "the class is new").stdout
    evaluated = script(sample, "05_evaluate.sh")
    assert evaluated.returncode == 0, evaluated.stderr
    assert "calibration samples too" not in " ".join((evaluated.stdout + evaluated.stderr).split())


def test_the_users_text_replaces_the_sentences_and_is_kept(sample, tmp_path):
    script(sample, "00_init.sh")
    (tmp_path / "mine.txt").write_text("the class is new\n")
    assert script(sample, "00_init.sh", "mine.txt").returncode == 0
    assert script(sample, "00_init.sh").returncode == 0
    assert (sample / "sentences.txt").read_text() == "the class is new\n"
    assert script(sample, "05_evaluate.sh", "origin", "mine.txt").returncode == 0


def test_a_failed_download_says_what_to_do(sample, tmp_path):
    result = script(sample, "00_init.sh", MINILM_FILES="", HF_HUB_CACHE=str(tmp_path / "hub"))
    assert result.returncode == 2
    assert "MINILM_FILES=" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(sample.glob("*.onnx"))
