"""What a user of each model acts on, and how much of it quantizing left unchanged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from benchmarks.cache import Feed
from benchmarks.models.yolo.detections import detect, share_found

MASK_THRESHOLD = 0.3
CTC_BLANK = 0

Reading = TypeVar("Reading")


@dataclass(frozen=True)
class Decision(Generic[Reading]):
    description: str
    # Reduces one sample's output to something small, so that outputs need not be kept.
    read: Callable[[np.ndarray, Feed], Reading]
    # From the float model's readings and the quantized model's, to a share in [0, 1].
    share_kept: Callable[[list[Reading], list[Reading]], float]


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


def _same_objects(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    """Classes are counted from the last, which means no object."""
    left, right = np.concatenate(expected), np.concatenate(actual)
    either = (left > 0) | (right > 0)
    return float((left == right)[either].mean()) if either.any() else 1.0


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
QUERY_CLASS = Decision(
    "the class of a query that finds an object",
    lambda logits, _: logits[0, :, ::-1].argmax(axis=1),
    _same_objects,
)
TEXT_MASK = Decision("the text mask, by IoU", lambda mask, _: mask > MASK_THRESHOLD, _mask_iou)
DECODED_LINE = Decision("the whole decoded line", _decoded_line, share_equal)
DETECTED_OBJECT = Decision(
    "a detection, matched by class at IoU 0.5", lambda output, _: detect(output[0]), share_found
)
