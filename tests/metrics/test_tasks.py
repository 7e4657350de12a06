"""Evaluation's intervals, boxes and agreement, against SciPy and values worked by hand."""

import numpy as np
import pytest
from scipy import stats

from graphs import normal
from quantline.metrics import intervals
from quantline.metrics.boxes import detect, form_of, match_overlaps
from quantline.metrics.figures import Score, figure_of
from quantline.metrics.output_kinds import channel_axis, kind_of
from quantline.metrics.tasks.agreement import agreement
from scenes import SCENE, anchors


@pytest.mark.parametrize("count", [2, 5, 6, 40])
def test_the_mean_has_students_interval(count):
    values = normal(count).astype(float)
    expected = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    assert intervals.mean_interval(values) == pytest.approx(expected)


def test_the_paired_interval_covers_the_true_drop():
    draws = np.random.default_rng(0).multinomial(400, [0.02, 0.01, 0.97], 2000)
    low, high = np.array([intervals.paired_shares(a, b, 400) for a, b, _ in draws]).T
    assert 0.94 < np.mean((low <= 0.01) & (high >= 0.01)) < 0.985
    assert intervals.paired_shares(0, 0, 98) == pytest.approx((-0.02772, 0.02772), abs=1e-5)


def test_boxes_that_fail_together_count_as_one():
    figure = figure_of([Score("boxes", "share", 50, 50 * (n > 1)) for n in range(20)])
    wilson = stats.binomtest(18, 20).proportion_ci(method="wilson")
    assert figure.value == 90
    assert figure.interval == pytest.approx((100 * wilson.low, 100 * wilson.high))


def test_three_forms_give_the_same_boxes():
    final = np.array([[15, 15, 25, 25, 0.9, 0], [15, 15, 25, 25, 0.7, 1], [0] * 6], np.float32)
    forms = {
        "v8": anchors(*SCENE).transpose(0, 2, 1),
        "v5": np.insert(anchors(*SCENE), 4, 0.9, axis=2),
        "final": final,
    }
    for form, output in forms.items():
        assert (form_of(output), kind_of("out", output)) == (form, "boxes")
        (boxes,) = detect(output, form)
        assert boxes.corners.tolist() == [[15, 15, 25, 25]] * 2
        assert boxes.classes.tolist() == [0, 1]


def test_boxes_match_by_class_and_overlap():
    wanted = anchors(*SCENE).transpose(0, 2, 1)
    # IoU 7/13 matches and 6/14 does not; the third is new.
    found = anchors((23, 20, 10, 10, 0, 0.9), (24, 20, 10, 10, 1, 0.7), (20, 20, 10, 10, 2, 0.3))
    found = found.transpose(0, 2, 1)
    overlaps = match_overlaps(*detect(wanted, "v8"), *detect(found, "v8"))
    assert overlaps == pytest.approx([7 / 13, 0])


@pytest.mark.parametrize(
    ("name", "expected", "actual", "title", "value"),
    [
        ("embedding", [[3, 4]], [[4, 3]], "mean cosine", 24 / 25),
        ("out", [[[1, 0], [0, 2]]], [[[1, 0], [2, 0]]], "mean cosine", 0.5),
        ("logits", [[[1, 0], [0, 2]]], [[[1, 0], [2, 0]]], "same top class per position", 0.5),
        ("mask", [[[[1, 1], [0, 0]]]], [[[[1, 0], [1, 0]]]], "mask IoU", 1 / 3),
        ("price", [[10]], [[9]], "1 - relative error", 0.9),
        (
            "seg",
            [[[[1, 1], [1, 1]], [[0, 0], [0, 0]]]],
            [[[[1, 1], [1, 1]], [[0, 2], [0, 0]]]],
            "same top class per pixel",
            0.75,
        ),
    ],
)
def test_agreement_suits_the_output(name, expected, actual, title, value):
    expected, actual = np.float32(expected), np.float32(actual)
    (score,) = agreement(kind_of(name, expected), expected, actual)
    assert (score.name, score.value / score.reference) == (title, pytest.approx(value))


@pytest.mark.parametrize("classes", [1, 2, 19, 21, 150])
@pytest.mark.parametrize(
    "sides", [(128, 128), (65, 65), (128, 256), (96, 128), (160, 120), (512, 1024)]
)
def test_the_class_axis_is_found_in_both_layouts(classes, sides):
    assert channel_axis(np.broadcast_to(0, (1, classes, *sides))) == 1
    assert channel_axis(np.broadcast_to(0, (1, *sides, classes))) == -1


def test_pixels_are_counted_where_classes_outnumber_them():
    logits = normal(1, 150, 8, 8)
    changed = logits.copy()
    changed[0, logits[0, :, 0, 0].argmin(), 0, 0] = 99
    assert list(agreement("pixels", logits, changed)) == [
        Score("same top class per pixel", "share", 64, 63)
    ]
