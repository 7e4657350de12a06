"""What a user of each model acts on, and how much of it quantizing left unchanged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from benchmarks.cache import Feed
from benchmarks.models.yolo.detections import Detections, detect, share_found

MASK_THRESHOLD = 0.3
CTC_BLANK = 0
QUERY_SCORE = 0.5

Reading = TypeVar("Reading")


@dataclass(frozen=True)
class Decision(Generic[Reading]):
    description: str
    # Reduces one sample's output to something small, so that outputs need not be kept.
    read: Callable[[np.ndarray, Feed], Reading]
    # From the float model's readings and the quantized model's, to a share in [0, 1].
    share_kept: Callable[[list[Reading], list[Reading]], float]
    outputs: int = 1  # it reads so many of the model's, joined along their last axis


def share_equal(expected: list[Reading], actual: list[Reading]) -> float:
    return sum(left == right for left, right in zip(expected, actual, strict=True)) / len(expected)


def _embeddings(tokens: np.ndarray, feed: Feed) -> np.ndarray:
    # The sum has the mean's direction, which is all that cosine similarity sees.
    pooled = (tokens * feed["attention_mask"][..., None]).sum(axis=1)
    return pooled / np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-12)


def _direction(features: np.ndarray, _: Feed) -> np.ndarray:
    pooled = features.reshape(1, -1, features.shape[-1]).mean(axis=1)
    return pooled / np.linalg.norm(pooled)


def _same_neighbours(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    return share_equal(_neighbours(expected), _neighbours(actual))


def _queries(output: np.ndarray, _: Feed) -> Detections:
    """Read rows of class logits, the logit of no object, and a box's centre and size."""
    logits, centres, sizes = np.split(output[0], [-4, -2], axis=1)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    found = odds[:, :-1].max(axis=1) > QUERY_SCORE * odds.sum(axis=1)
    boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
    return Detections(boxes[found], logits[found].argmax(axis=1))


def _neither_lost_nor_added(expected: list[Detections], actual: list[Detections]) -> float:
    return min(share_found(expected, actual), share_found(actual, expected))


def _neighbours(batches: list[np.ndarray]) -> list[int]:
    embeddings = np.concatenate(batches)
    similarity = embeddings @ embeddings.T
    np.fill_diagonal(similarity, -np.inf)
    return similarity.argmax(axis=1).tolist()


def _mask_iou(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    left, right = np.stack(expected), np.stack(actual)
    return int(np.count_nonzero(left & right)) / max(1, int(np.count_nonzero(left | right)))


def _decoded_line(probabilities: np.ndarray, _: Feed) -> list[int]:
    steps = probabilities[0].argmax(axis=1)
    starts_run = np.diff(steps, prepend=CTC_BLANK) != 0
    return steps[starts_run & (steps != CTC_BLANK)].tolist()


TOP_CLASS = Decision("the top class", lambda logits, _: int(logits.argmax()), share_equal)
NEAREST_SENTENCE = Decision(
    "a sentence's nearest neighbour",
    _embeddings,
    _same_neighbours,
)
NEAREST_SAMPLE = Decision("a sample's nearest neighbour", _direction, _same_neighbours)
QUERY_OBJECT = Decision(
    "a detection scoring over 0.5, matched both ways", _queries, _neither_lost_nor_added, outputs=2
)
TEXT_MASK = Decision("the text mask, by IoU", lambda mask, _: mask > MASK_THRESHOLD, _mask_iou)
DECODED_LINE = Decision("the whole decoded line", _decoded_line, share_equal)
DETECTED_OBJECT = Decision(
    "a detection, matched by class at IoU 0.5", lambda output, _: detect(output[0]), share_found
)
