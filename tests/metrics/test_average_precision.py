import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from quantline import QuantlineError
from quantline.data.annotations import read_annotations
from quantline.data.samples import Item
from quantline.metrics import average_precision
from quantline.metrics.average_precision import map_figures, match_image, mean_average_precision
from quantline.metrics.boxes import Boxes

pytestmark = pytest.mark.filterwarnings("error:::quantline")

BOX = np.array([[0, 0, 10, 10]])


def scene(random, whole=False, ties=False, clutter=8, classes=4):
    """Return one image's detections and truth. Whole coordinates put IoUs on the thresholds."""

    def boxes(count):
        starts = random.uniform(0, 12, (count, 2))
        return np.hstack([starts, starts + random.uniform(2, 12, (count, 2))])

    true = boxes(random.integers(9))
    true_classes, crowd = random.integers(classes, size=len(true)), random.random(len(true)) < 0.2
    copied = np.repeat(np.arange(len(true)), random.integers(4, size=len(true)))
    strays = random.integers(clutter + 1)
    found = np.vstack([true[copied] + random.normal(0, 0.6, (len(copied), 4)), boxes(strays)])
    found_classes = np.append(true_classes[copied], random.integers(classes + 1, size=strays))
    scores = random.random(len(found)).round(1 if ties else 9)
    if whole:
        true, found = true.round(), found.round()
    return Boxes(found, scores, found_classes), true, true_classes, crowd


def entries(image, corners, classes, **columns):
    return [
        {"image_id": image, "category_id": int(index) + 1, "bbox": [x, y, right - x, bottom - y]}
        | {name: values[row].item() for name, values in columns.items()}
        for row, ((x, y, right, bottom), index) in enumerate(zip(corners, classes, strict=True))
    ]


def by_pycocotools(scenes, path):
    objects, results = [], []
    for image, (found, corners, classes, crowd) in enumerate(scenes):
        objects += entries(image, corners, classes, iscrowd=crowd.astype(int))
        results += entries(image, found.corners, found.classes, score=found.scores)
    images = [
        {"id": n, "file_name": f"{n}.jpg", "width": 31, "height": 27} for n in range(len(scenes))
    ]
    content = {
        "images": images[::-1],
        "annotations": [entry | {"id": n + 1, "area": 9} for n, entry in enumerate(objects)],
        "categories": [{"id": n} for n in range(1, 7)],
    }
    path.write_text(json.dumps(content))
    truth = COCO(path)
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return pytest.approx(tuple(evaluation.stats[:2]), abs=1e-9)


def matched(scenes):
    return [match_image(*image) for image in scenes]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ties": True},
        {"ties": True, "whole": True, "classes": 1},
        {"ties": True, "clutter": 400, "classes": 1},
    ],
    ids=["plain", "tied scores", "tied overlaps", "over 100 of a class"],
)
def test_random_scenes_equal_pycocotools(tmp_path, seed, options):
    random = np.random.default_rng(seed)
    scenes = [scene(random, **options) for _ in range(30)]
    assert mean_average_precision(matched(scenes)) == by_pycocotools(scenes, tmp_path / "a.json")


@pytest.mark.parametrize("count", [10, 20, 50, 100])
def test_recalls_that_lie_on_a_step_equal_pycocotools(tmp_path, count):
    both = np.vstack([BOX, BOX + 50]).astype(float)
    scenes = [
        (Boxes(both, np.array([-n, -n - 0.5]), np.zeros(2)), both[:1], [0], np.array([False]))
        for n in range(count)
    ]
    assert mean_average_precision(matched(scenes)) == by_pycocotools(scenes, tmp_path / "a.json")


def test_equal_overlaps_and_inverted_boxes_equal_pycocotools(tmp_path):
    true = np.array([[0.0, 0, 10, 10], [4, 0, 14, 10]])
    found = np.array([[9.0, 0, 3, 5], [2, 0, 12, 10], [0, 0, 10, 10]])
    scenes = [(Boxes(found, np.array([3.0, 2, 1]), np.zeros(3)), true, [0, 0], np.zeros(2, bool))]
    assert mean_average_precision(matched(scenes)) == by_pycocotools(scenes, tmp_path / "a.json")


def test_labels_read_from_the_file_equal_pycocotools_in_any_order_of_items(tmp_path):
    random = np.random.default_rng(0)
    scenes = [scene(random, ties=True) for _ in range(30)]
    expected = by_pycocotools(scenes, tmp_path / "a.json")
    items = [Item(f"{n}.jpg", (Path(f"{n}.jpg"),)) for n in random.permutation(30)]
    images = [
        match_image(scenes[int(name[:-4])][0], t.corners * (t.size * 2), t.classes, t.crowd)
        for name, t in read_annotations(tmp_path / "a.json", items, 6).by_item.items()
    ]
    assert mean_average_precision(images) == expected


def test_a_model_that_finds_nothing_scores_zero():
    nothing = Boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    assert mean_average_precision([match_image(nothing, BOX, [0], [False])]) == (0, 0)


def test_images_without_objects_are_refused():
    crowded = match_image(Boxes(BOX, np.ones(1), np.zeros(1)), BOX, [0], [True])
    for images in ([], [crowded]):
        with pytest.raises(QuantlineError, match="no object"):
            map_figures(images, images)


def test_a_resample_equals_repeating_the_images(monkeypatch):
    monkeypatch.setattr(average_precision, "_BLOCK", 50)
    random = np.random.default_rng(1)
    images = matched(scene(random) for _ in range(8))
    weights = random.integers(3, size=(20, 8))
    expected = [
        mean_average_precision([images[n] for n in np.repeat(range(8), w)]) for w in weights
    ]
    np.testing.assert_allclose(average_precision._weighted_means(images, weights), expected)


def test_the_figures_pair_the_two_models():
    random = np.random.default_rng(2)
    scenes = [scene(random) for _ in range(200)]
    before = matched(scenes)
    after = matched((replace(found, corners=found.corners + 0.3), *rest) for found, *rest in scenes)
    figures = map_figures(before, after)
    assert figures == map_figures(before, after)
    assert [figure.name for figure in figures] == ["mAP 50-95 (%)", "mAP 50 (%)"]
    exact = zip(mean_average_precision(before), mean_average_precision(after), strict=True)
    for figure, (reference, value) in zip(figures, exact, strict=True):
        assert (figure.float_value, figure.value) == pytest.approx((100 * reference, 100 * value))
        assert figure.interval[0] < figure.value < figure.interval[1]
        assert 0 < figure.drop_interval[0] < figure.drop < figure.drop_interval[1]
    assert map_figures(before, before)[0].drop_interval == (0, 0)


def test_the_interval_is_as_wide_as_new_data_varies():
    random = np.random.default_rng(3)
    sets = [matched(scene(random) for _ in range(40)) for _ in range(40)]
    deviation = 100 * np.std([mean_average_precision(images)[0] for images in sets])
    widths = [np.ptp(map_figures(images, images)[0].interval) for images in sets[:5]]
    assert np.mean(widths) == pytest.approx(2 * 1.96 * deviation, rel=0.3)


def test_one_image_bounds_nothing():
    images = [match_image(Boxes(BOX, np.ones(1), np.zeros(1)), BOX, [0], [False])]
    figure = map_figures(images, images)[0]
    assert (figure.value, figure.interval) == (100, (0, 100))
