"""What the `Evaluator` runs, what it remembers, and what a `Metric` gets to see."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from graphs import build
from quantline.data.dataset import Dataset, ReadOptions
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.figures import Score
from quantline.metrics.metric import Metric
from quantline.metrics.tasks.base import TaskMetric
from quantline.progress import Progress
from quantline.signature import InputSpec
from reference_runtime import ReferenceRuntime, samples_of

SAMPLES = samples_of([np.full((1, 3), n, np.float32) for n in range(12)])


def adding(offset, label, key=None):
    text = "(float[N, 3] x) => (float[N, 3] y, float[3] same) { y = Add(x, b) same = Identity(b) }"
    return Candidate(
        build(text, b=np.float32(offset) + np.zeros(3, np.float32)).SerializeToString, label, key
    )


@pytest.fixture
def evaluator():
    return Evaluator(ReferenceRuntime(), adding(0, "float"), Progress())


class Firsts(Metric):
    """Each item's name, with the first value that each model gives."""

    def compare(self, item, expected, actual):
        return item.name, expected["y"].flat[0], actual["y"].flat[0]

    def summarize(self, rows):
        return list(rows)


def firsts(numbers, offset):
    return [(str(n), n, n + offset) for n in numbers]


def test_a_keyed_candidate_is_loaded_once_for_the_same_samples(evaluator):
    metric, loads = Firsts(), []
    model = adding(10, "ten", key="ten")
    counted = replace(model, load=lambda: loads.append(None) or model.load())
    assert evaluator.score(counted, SAMPLES[:4], metric) == firsts(range(4), 10)
    assert evaluator.score(replace(counted), SAMPLES[3:0:-1], metric) == firsts([3, 2, 1], 10)
    assert (len(loads), evaluator.runtime.runs["ten"]) == (1, 4)


def test_a_keyed_candidate_runs_only_the_samples_that_are_new_to_it(evaluator):
    metric, candidate = Firsts(), adding(10, "ten", key="ten")
    evaluator.score(candidate, SAMPLES[2:4], metric)
    assert evaluator.score(candidate, SAMPLES[:6], metric) == firsts(range(6), 10)
    assert evaluator.runtime.runs == {"float": 6, "ten": 6}


def test_scores_are_not_shared_between_keys_or_metrics(evaluator):
    class Count(Firsts):
        def compare(self, item, expected, actual):
            return 1

    metric = Firsts()
    for offset in (10, 20):
        candidate = adding(offset, "candidate", key=str(offset))
        assert evaluator.score(candidate, SAMPLES[:2], metric) == firsts(range(2), offset)
    assert evaluator.score(candidate, SAMPLES[:2], Count()) == [1, 1]


def test_nothing_is_remembered_without_a_key_or_a_samples_digest(evaluator):
    metric, unhashed = Firsts(), [replace(sample, digest="") for sample in SAMPLES]
    for offset in (10, 20):
        assert evaluator.score(adding(offset, "a"), SAMPLES[:2], metric) == firsts([0, 1], offset)
    for n in (3, 4):
        assert evaluator.score(adding(1, "b", "b"), [unhashed[n]], metric) == firsts([n], 1)


def test_float_outputs_are_computed_once_for_all_candidates(evaluator):
    for offset in (10, 20, 30):
        evaluator.score(adding(offset, "candidate"), SAMPLES, Firsts())
    assert [outputs["y"][0, 0] for outputs in evaluator.float_outputs(SAMPLES)] == list(range(12))
    assert evaluator.runtime.runs == {"float": 12, "candidate": 36}
    assert evaluator.runtime.opened["float"] == 1


def test_past_its_memory_the_evaluator_keeps_only_what_it_is_asked_to(monkeypatch):
    monkeypatch.setattr("quantline.metrics.evaluator._REMEMBERED_BYTES", 0)
    evaluator = Evaluator(ReferenceRuntime(), adding(0, "float"), Progress())
    evaluator.float_outputs(SAMPLES[:2])
    for _ in range(2):
        assert evaluator.score(adding(1, "one"), SAMPLES[:5], Firsts()) == firsts(range(5), 1)
    assert evaluator.runtime.runs["float"] == 2 + 2 * 3


@pytest.mark.parametrize("key", [None, "one"])
@pytest.mark.parametrize("is_safe", [False, True])
def test_only_a_thread_safe_metric_leaves_the_callers_thread(evaluator, is_safe, key):
    calls = []

    class Watching(Firsts):
        is_thread_safe = is_safe

        def compare(self, item, expected, actual):
            calls.append((int(item.name), threading.current_thread()))
            return super().compare(item, expected, actual)

    assert evaluator.score(adding(1, "one", key), SAMPLES, Watching()) == firsts(range(12), 1)
    in_order_here = [(n, threading.current_thread()) for n in range(12)]
    assert (calls == in_order_here) != is_safe


def test_batches_are_cut_by_item_and_their_filling_is_not_scored(evaluator, tmp_path):
    files = [tmp_path / f"{n}.npy" for n in range(5)]
    for n, path in enumerate(files):
        np.save(path, np.full((1, 3), n, np.float32))
    spec = InputSpec("x", np.dtype("float32"), (1, 3))
    dataset = Dataset([spec], [files], ReadOptions("opencv", list, [None]))
    samples = dataset.samples(dataset.items, input_batch=2)
    assert [sample.feed()["x"][:, 0].tolist() for sample in samples] == [[0, 1], [2, 3], [4, 0]]
    found = [
        (item.name, expected["y"].tolist(), actual["y"].tolist(), actual["same"].tolist())
        for item, expected, actual in evaluator.infer(adding(10, "ten"), samples)
    ]
    assert found == [(f"{n}.npy", [[n] * 3], [[n + 10] * 3], [10] * 3) for n in range(5)]
    assert evaluator.runtime.runs == {"float": 3, "ten": 3}


class Signs(TaskMetric):
    def scores(self, item, expected, actual):
        wanted, found = expected["y"] > 0, actual["y"] > 0
        yield Score("same signs", "share", wanted.size, int(np.sum(wanted == found)))
        yield Score("any positive", "correct", bool(wanted.any()), bool(found.any()))


def test_a_new_task_metric_needs_only_its_scores(evaluator):
    # Taking 1.5 off flips each 1: two in the second row, which loses all, and one in the third.
    rows = np.float32([[2, 3, -1], [1, 1, -1], [1, 2, -2], [-1, -1, -1]])
    samples, metric = samples_of(rows[:, None]), Signs({"y": "classes"})
    found = evaluator.score(adding(-1.5, "lower"), samples, metric)
    assert [(f.name, f.float_value, f.value, f.drop) for f in found.figures] == [
        ("same signs (%)", None, 75, 25),
        ("any positive (%)", 75, 50, 25),
    ]
    assert [changed.sample for changed in found.changed_most[:2]] == ["1", "2"]
    assert (found.samples, found.warnings[0][:22]) == (4, "4 sample(s) say little")
    alone = evaluator.score(None, samples, metric)
    assert ([figure.value for figure in alone.figures], alone.changed_most) == ([100, 75], [])
