"""distilgpt2 with a KV cache, in the two forms that optimum exports, and passages to read."""

import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.cache import Feed, ModelFolder
from benchmarks.models.english import sentences
from benchmarks.models.exporting import export
from benchmarks.stepwise.merging import merged

REPOSITORY = "distilbert/distilgpt2"
TOKENIZER, CALIBRATION, EVALUATION = "tokenizer.json", "calibration.txt", "evaluation.txt"
COUNTS = {CALIBRATION: 64, EVALUATION: 100}
LEAST_TOKENS, MOST_TOKENS = 40, 100
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
CACHE = {
    f"present.{layer}.{part}": f"past_key_values.{layer}.{part}"
    for layer in range(LAYERS)
    for part in ("key", "value")
}
CONFIG = {"cal_data_dir": CALIBRATION, "tokenizer": TOKENIZER, "metric": "perplexity"}


def prepare(folder: ModelFolder) -> None:
    _export(folder.float_model, with_past=True)
    _write_texts(folder.root)


def prepare_merged(folder: ModelFolder) -> None:
    branches = []
    for with_past in False, True:
        _export(folder.float_model, with_past)
        branches.append(onnx.load(folder.float_model))
    onnx.save(merged(*branches), folder.float_model)
    _write_texts(folder.root)


def blank_cache(length: int) -> Feed:
    return {name: np.zeros((1, HEADS, length, HEAD_SIZE), np.float32) for name in CACHE.values()}


def token_feed(tokens: np.ndarray, past: int) -> Feed:
    return {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": np.arange(past, past + len(tokens))[None],
    }


def _export(destination: Path, with_past: bool) -> None:
    past = 5 if with_past else 0
    example = token_feed(np.arange(3), past) | (blank_cache(past) if with_past else {})
    new, total = "sequence_length", "past_sequence_length + sequence_length"
    lengths = {name: {1: new} for name in ("input_ids", "position_ids", "logits")}
    lengths["attention_mask"] = {1: total}
    lengths |= {name: {2: total} for name in CACHE}
    lengths |= {name: {2: "past_sequence_length"} for name in CACHE.values() if with_past}
    dynamic = {name: {0: "batch_size"} | axis for name, axis in lengths.items()}
    export(_decoder(), example, ["logits", *CACHE], destination, dynamic)


def _decoder() -> Any:
    import torch

    from transformers import DynamicCache, GPT2LMHeadModel

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = GPT2LMHeadModel.from_pretrained(REPOSITORY)

        def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, **past: Any):
            cache, tensors = DynamicCache(), list(past.values())
            for layer in range(len(tensors) // 2):
                cache.update(*tensors[2 * layer : 2 * layer + 2], layer)
            # Made here, as the library's own mask would be traced for the example's lengths.
            places = torch.arange(attention_mask.shape[1])
            causal = places <= places[attention_mask.shape[1] - input_ids.shape[1] :, None]
            seen = causal & attention_mask.bool()[:, None, None]
            mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
            logits = self.network(
                input_ids, attention_mask=mask, position_ids=position_ids, past_key_values=cache
            ).logits
            present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
            return {"logits": logits, **dict(zip(CACHE, present, strict=True))}

    return Decoder()


def _write_texts(root: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(REPOSITORY, TOKENIZER), root / TOKENIZER)
    passages = _passages(root / TOKENIZER)
    for name, count in COUNTS.items():
        (root / name).write_text("\n".join(islice(passages, count)) + "\n", encoding="utf-8")


def _passages(vocabulary: Path) -> Iterator[str]:
    from tokenizers import Tokenizer

    tokenizer, random = Tokenizer.from_file(str(vocabulary)), np.random.default_rng(0)
    unused = iter(sentences(seed=0))
    while True:
        passage = " ".join(islice(unused, random.integers(3, 7)))
        if LEAST_TOKENS <= len(tokenizer.encode(passage).ids) <= MOST_TOKENS:
            yield passage
