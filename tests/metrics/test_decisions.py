"""What each task decides and feels, against values worked by hand and plain recounts."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphs import normal
from quantline.config.load import config_from_options
from quantline.data.samples import Item
from quantline.metrics.amplification import estimate_share_lost
from quantline.metrics.tasks import find_decisions
from quantline.metrics.tasks.base import Task
from quantline.metrics.tasks.sequences import edit_distance
from scenes import SCENE, anchors

MASK = {"attention_mask": np.array([[1, 1, 1, 0]])}


def item(number=0, feed=None):
    return Item(str(number), (Path(str(number)),), feed=feed or {})


def task_of(outputs, feed=None, **keys):
    config, _ = config_from_options({"onnx_model": "m.onnx", "cal_data_dir": "d"} | keys)
    return find_decisions(Task(config, [], [(item(0, feed), outputs)]))


def evaluated(decisions, pairs, feed=None):
    rows = (decisions.compare(item(n, feed), *pair) for n, pair in enumerate(pairs))
    return decisions.summarize(rows)


def figures(evaluation):
    return {figure.name.removesuffix(" (%)"): figure.value for figure in evaluation.figures}


def steps(*classes, count=5):
    return {"logits": 9 * np.eye(count, dtype=np.float32)[list(classes)][None]}


def queries(*objects):
    """DETR's outputs for six queries and two classes. The third class is no object."""
    logits, boxes = np.zeros((1, 6, 3), np.float32), np.full((1, 6, 4), 0.2, np.float32)
    logits[..., 2], boxes[..., :2] = 8, 0.5
    for query, (x, kind) in enumerate(objects):
        logits[0, query, kind], boxes[0, query, 0] = 12, x
    return {"logits": logits, "pred_boxes": boxes}


@pytest.mark.parametrize(
    ("outputs", "feed", "metric", "is_known"),
    [
        ({"logits": normal(1, 10)}, None, "top1", True),
        ({"y": normal(1, 10)}, None, "top1", False),
        ({"last_hidden_state": normal(1, 4, 8)}, MASK, "embedding", True),
        ({"pooler_output": normal(1, 8)}, None, "embedding", True),
        (steps(0, 1, 0, 0, 2, 0), None, "ctc", True),
        (steps(1, 2, 3, 1, 2, 3), None, "tokens", True),
        ({"mask": np.float32(normal(1, 1, 8, 8) > 0)}, None, "masks", True),
        ({"score": normal(1, 1)}, None, "binary", True),
        ({"out": anchors(*SCENE).transpose(0, 2, 1)}, None, "detections", True),
        (queries((0.3, 0)), None, "detections", True),
        ({"price": 100 + normal(1, 1)}, None, None, None),
        ({"image": normal(1, 3, 8, 8)}, None, None, None),
    ],
)
def test_the_task_is_guessed_where_the_outputs_show_it(outputs, feed, metric, is_known):
    found = task_of(outputs, feed)
    assert (found and found.name, found and found.is_known) == (metric, is_known)


def test_ctc_collapses_repeats_and_blanks_before_it_compares():
    line = steps(1, 1, 0, 1, 2, 0)
    pairs = [(line, steps(0, 1, 0, 1, 2, 2)), (line, steps(1, 1, 1, 1, 2, 0))]
    found = evaluated(task_of(line, metric="ctc"), pairs)
    assert found.task.agreement == 50
    assert figures(found)["character error rate against float"] == pytest.approx(100 / 6)
    changed = found.changed_most[0]
    assert (changed.float_answer, changed.answer, changed.is_changed) == ("1 1 2", "1 2", True)


def test_tokens_at_padded_positions_do_not_count():
    line = steps(1, 2, 3, 4)
    pairs = [(line, steps(1, 2, 3, 0)), (line, steps(1, 2, 0, 4))]
    found = evaluated(task_of(line, MASK, metric="tokens"), pairs, MASK)
    assert found.task.agreement == 50
    assert figures(found)["same top class per position"] == pytest.approx(500 / 6)


@given(st.lists(st.integers(0, 3), max_size=9), st.lists(st.integers(0, 3), max_size=9))
def test_the_edit_distance_is_that_of_the_textbook_table(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        above, row = row, [i]
        for j, b in enumerate(second, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
    assert edit_distance(first, second) == row[-1]


def test_embeddings_are_pooled_under_the_mask():
    before = normal(40, 1, 4, 8)
    after = before + normal(40, 1, 4, 8, seed=1, scale=0.4)
    after[:, :, 3] = 1000

    def neighbours(states):
        pooled = states[:, 0, :3].mean(axis=1)
        pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
        return (pooled @ pooled.T - 9 * np.eye(40)).argmax(axis=1)

    pairs = [({"states": old}, {"states": new}) for old, new in zip(before, after, strict=True)]
    found = evaluated(task_of(pairs[0][0], MASK, metric="embedding"), pairs, MASK)
    assert 30 < found.task.agreement < 95
    assert found.task.agreement == pytest.approx(
        100 * np.mean(neighbours(before) == neighbours(after))
    )


@pytest.mark.parametrize(("threshold", "kept"), [(None, 50), (0.3, 100)])
def test_binary_scores_are_cut_at_the_threshold(threshold, kept):
    pairs = [tuple({"p": np.float32([[p]])} for p in pair) for pair in ((0.6, 0.4), (0.1, 0.2))]
    keys = {"score_threshold": threshold} if threshold else {}
    assert evaluated(task_of(pairs[0][0], metric="binary", **keys), pairs).task.agreement == kept


def test_masks_of_several_classes_overlap_without_the_background():
    def logits(*classes):
        return {"seg": steps(*classes, count=3)["logits"].reshape(1, 4, 4, 3).transpose(0, 3, 1, 2)}

    pair = logits(1, 1, 2, 2, *[0] * 12), logits(1, 2, 2, 0, *[0] * 12)
    # Class 1 shares 1 pixel of 2, and class 2 shares 1 of 3.
    assert evaluated(task_of(pair[0], metric="masks"), [pair]).task.agreement == 40


def test_queries_that_find_nothing_are_neither_counted_nor_felt():
    before, after = queries((0.3, 0), (0.7, 1)), queries((0.3, 0), (0.7, 1))
    after["pred_boxes"][0, 2:] = 0.9
    decisions = task_of(before)
    assert evaluated(decisions, [(before, after)]).task.agreement == 100
    wanted, found = decisions.felt(item(), before, after)
    np.testing.assert_array_equal(wanted["pred_boxes"], found["pred_boxes"])
    assert wanted["pred_boxes"][0, :2].all()


def test_the_estimate_amplifies_queries_near_the_threshold_and_not_empty_ones():
    before = queries((0.3, 0), (0.7, 1))
    decisions = task_of(before)

    def lost(query, change):
        after = {name: array.copy() for name, array in before.items()}
        after["logits"][0, query, 0] += change
        return estimate_share_lost([decisions.tally(item(), before, after)], decisions.decisive)

    assert lost(4, 3).value == 0  # from 0.03% to 0.7%
    assert lost(0, -3).value > 0.05  # from 98% to 73%


@pytest.mark.parametrize("objects", [[(0.3, 0)], [(0.3, 0), (0.7, 0)], [(0.3, 0), (0.9, 1)]])
def test_a_lost_or_changed_or_moved_query_is_a_lost_detection(objects):
    before = queries((0.3, 0), (0.7, 1))
    assert evaluated(task_of(before), [(before, queries(*objects))]).task.agreement == 50


def test_added_boxes_lower_the_agreement_too():
    before = queries((0.3, 0))
    assert evaluated(task_of(before), [(before, queries((0.3, 0), (0.7, 1)))]).task.agreement == 50


def test_listed_boxes_match_in_any_order():
    def listed(order):
        boxes = np.float32([[10, 10, 30, 30], [40, 40, 80, 90], [5, 50, 20, 70]])
        found = {
            "boxes": boxes,
            "labels": np.array([3, 1, 1]),
            "scores": np.float32([0.9, 0.8, 0.7]),
        }
        return {name: array[order] for name, array in found.items()}

    before = listed([0, 1, 2])
    found = evaluated(task_of(before), [(before, listed([2, 0]))])
    assert found.task.agreement == pytest.approx(200 / 3)


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1])
def test_thirty_samples_estimate_what_thousands_count(noise):
    before = normal(6000, 1, 10)
    after = before + normal(6000, 1, 10, seed=1, scale=noise)
    lost = np.mean(before.argmax(2) != after.argmax(2))
    decisions = task_of({"logits": before[0]})
    estimates, counts = [], []
    for start in range(0, 900, 30):
        pairs = zip(before[start : start + 30], after[start : start + 30], strict=True)
        tallies = [decisions.tally(item(), {"logits": a}, {"logits": b}) for a, b in pairs]
        estimates.append(estimate_share_lost(tallies, decisions.decisive).value)
        counts.append(np.mean([tally[0][0].loss for tally in tallies]))
    assert np.mean(estimates) == pytest.approx(lost, rel=0.35)
    assert np.std(estimates) < 0.9 * np.std(counts)
