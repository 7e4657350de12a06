"""What an output seems to be, and a short text for its value."""

import math
import re
from typing import Literal

import numpy as np

from quantline.metrics.boxes import detect, form_of, looks_like_boxes
from quantline.metrics.signal import holds_labels
from quantline.signature import Array

Kind = Literal["classes", "boxes", "labels", "pixels", "mask", "tokens", "vectors", "values"]

_STRIDE = 8
_FEATURE_NAME = re.compile(r"emb|feat|hidden|pooler|vector|descriptor|latent", re.IGNORECASE)
_SCORE_NAME = re.compile(r"logit|prob|score|class|softmax", re.IGNORECASE)
_MASK_NAME = re.compile(r"mask|seg", re.IGNORECASE)


def class_scores(output: Array) -> Array | None:
    """Return the output as [rows, classes], if it has that shape but for axes of size 1."""
    if holds_labels(output) or not output.size or not output.ndim:
        return None
    output = np.atleast_2d(output)
    classes = max(output.shape[1:])
    is_flat = classes > 1 and len(output) * classes == output.size
    return output.reshape(-1, classes) if is_flat else None


def channel_axis(output: Array) -> int:
    """Guess 1 or -1 for four axes. There may be more classes than pixels along a side."""
    _, first, middle, last = output.shape
    if (first == middle) != (middle == last):  # one reading leaves a square
        return 1 if middle == last else -1
    smaller = 1 if first <= last else -1
    if 2 * min(first, last) < min(middle, max(first, last)):
        return smaller
    # Sides are mostly multiples of a network's stride, and counts of classes are not.
    before, after = (math.gcd(middle, side, _STRIDE) for side in (first, last))
    return smaller if before == after else 1 if after > before else -1


def kind_of(name: str, output: Array) -> Kind:
    """Guess what an output is from its name, its shape and one sample's values."""
    if holds_labels(output):
        return "labels"
    if looks_like_boxes(output):
        return "boxes"
    if not output.size:
        return "values"
    is_feature = bool(_FEATURE_NAME.search(name)) and not _SCORE_NAME.search(name)
    if (scores := class_scores(output)) is not None:
        lengths = np.linalg.norm(scores.astype(np.float64), axis=1)  # float16 would overflow
        has_unit_length = np.allclose(lengths, 1, atol=1e-3)
        is_vector = is_feature or (has_unit_length and not sums_to_one(scores, 1))
        return "vectors" if is_vector else "classes"
    if output.ndim == 3 and output.shape[-1] > 1:
        are_scores = _SCORE_NAME.search(name) or sums_to_one(output, -1)
        return "tokens" if are_scores else "vectors"
    if output.ndim == 4 and not is_feature:
        axis = channel_axis(output)
        channels, *sides = np.moveaxis(output, axis, 1).shape[1:]
        if channels == 1:
            is_decided = are_shares(output) and np.mean(np.abs(output - 0.5) > 0.4) > 0.9
            return "mask" if _MASK_NAME.search(name) or is_decided else "values"
        is_named = _MASK_NAME.search(name) or _SCORE_NAME.search(name)
        if is_named or sums_to_one(output, axis) or 3 != channels < min(sides):  # 3: a picture
            return "pixels"
    return "values"


def is_named_as_scores(name: str) -> bool:
    return bool(_SCORE_NAME.search(name))


def is_named_as_mask(name: str) -> bool:
    return bool(_MASK_NAME.search(name))


def are_shares(output: Array) -> bool:
    return bool(output.min(initial=0) >= 0 and output.max(initial=0) <= 1)


def top_classes(scores: Array, count: int) -> Array:
    """Return the best classes first; a tie goes to the lower index, as with argmax."""
    return np.argsort(-scores.astype(np.float64), axis=-1, kind="stable")[..., :count]


def probabilities(scores: Array) -> Array:
    """Apply softmax to logits, and leave scores that are 0–1 already as they are."""
    if scores.min() >= 0 and scores.max() <= 1.01:
        return scores
    return softmax(scores)


def softmax(scores: Array) -> Array:
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores.astype(np.float64) - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def answer(kind: Kind, output: Array, float_output: Array) -> str:
    if kind == "classes" and (scores := class_scores(output)) is not None:
        return "class " + _first(top_classes(scores, 1))
    if kind == "boxes" and (form := form_of(float_output)):
        count = sum(map(len, detect(output, form)))
        return f"{count} box" + "es" * (count != 1)
    if kind == "labels":
        return _first(output)
    if output.size == 1:
        return f"{output.item():.4g}"
    return f"norm {np.linalg.norm(output.astype(np.float64).ravel()):.4g}"


def _first(values: Array, count: int = 8) -> str:
    return " ".join(map(str, values.ravel()[:count].tolist())) + " …" * (values.size > count)


def sums_to_one(output: Array, axis: int) -> bool:
    return are_shares(output) and np.allclose(output.sum(axis), 1, atol=1e-2)
