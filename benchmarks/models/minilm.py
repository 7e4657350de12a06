"""The MiniLM sentence encoder, as published, on English sentences."""

import shutil
from collections.abc import Iterator

import numpy as np

from benchmarks.cache import Feed, ModelFolder
from benchmarks.models.english import sentences

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CALIBRATION_COUNT = 64
EVALUATION_COUNT = 400
LENGTH = 64
OTHER_BATCH, OTHER_LENGTH = 4, 128
OTHER_SHAPE = f"{OTHER_BATCH}x{OTHER_LENGTH}"


def prepare(folder: ModelFolder) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), folder.float_model)
    vocabulary = hf_hub_download(REPOSITORY, "tokenizer.json")
    texts = sentences(seed=0)
    calibration, unseen = texts[:CALIBRATION_COUNT], texts[CALIBRATION_COUNT:]
    folder.calibration.write(token_feeds(vocabulary, calibration, 1, LENGTH))
    folder.evaluation.write(token_feeds(vocabulary, unseen[:EVALUATION_COUNT], 1, LENGTH))

    # Passages of one to five sentences, so that the added positions hold words, not only padding.
    passages = [" ".join(unseen[5 * n : 5 * n + 1 + n % 5]) for n in range(EVALUATION_COUNT)]
    folder.evaluation_at(OTHER_SHAPE).write(
        token_feeds(vocabulary, passages, OTHER_BATCH, OTHER_LENGTH)
    )


def token_feeds(vocabulary: str, texts: list[str], batch: int, length: int) -> Iterator[Feed]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    for start in range(0, len(texts), batch):
        rows = [tokenizer.encode(text) for text in texts[start : start + batch]]
        yield {
            "input_ids": np.array([row.ids for row in rows], np.int64),
            "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
            "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
        }
