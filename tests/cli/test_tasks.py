"""Tasks with labels of their own form, through `evaluate` and the report."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from graphs import build, normal, run, weight
from projects import cli, photo

DECODER = """
import numpy as np

def decode(outputs):
    cells = outputs["grid"][0].reshape(7, -1).T
    rows, columns = np.divmod(np.arange(16), 4)
    centres = (np.stack([columns, rows], 1) + 0.5) * 8 + cells[:, :2]
    halves = 3 + np.tanh(cells[:, 2:4]) / 2
    return np.hstack([centres - halves, centres + halves]), 1 / (1 + np.exp(-cells[:, 4:]))
"""
PIXELS = {"input_type_train": "rgb", "input_layout_train": "NCHW", "std_value": 255}


def grid_head():
    return build(
        "(float[1, 3, 32, 32] x) => (float[1, 7, 4, 4] grid) "
        "{ grid = Conv<strides = [8, 8]>(x, w, b) }",
        w=3 * weight(7, 3, 8, 8),
        b=np.float32([0, 0, 0, 0, -1, -1, -1]),
    )


def pixels(seed):
    return {"x": np.float32(photo(seed, 32, 32).transpose(2, 0, 1)[None])}


def write_images(job, count):
    """Return what the float model takes for each."""
    (job.folder / "val").mkdir()
    for n in range(count):
        Image.fromarray(photo(500 + n, 32, 32)).save(job.folder / "val" / f"{n}.png")
    return [{"x": pixels(500 + n)["x"] / 255} for n in range(count)]


def evaluate(job, *options):
    result = cli("evaluate", job.config, *options)
    assert result.exit_code == 0, result.output
    return job.read("evaluation")


@pytest.mark.parametrize("form", ["coco", "yolo"])
def test_the_map_of_a_decoded_grid_is_that_of_pycocotools(project, form):
    labels = {"coco": "instances.json", "yolo": "labels"}[form]
    job = project(
        grid_head(), pixels, decoder="head:decode", data_dir="val", labels=labels, **PIXELS
    )
    (job.folder / "head.py").write_text(DECODER)
    (job.folder / "labels").mkdir()
    exec(DECODER, scope := {})
    objects, results, random = [], [], np.random.default_rng(0)
    for image, feed in enumerate(write_images(job, 30)):
        corners, scores = scope["decode"]({"grid": run(job.model, feed)[0]})
        lines = []
        for box, by_class in zip(corners, scores, strict=True):
            entry = {"image_id": image, "category_id": int(by_class.argmax()) + 1}
            (x, y), (width, height) = box[:2], box[2:] - box[:2]
            results.append(entry | {"bbox": [x, y, width, height], "score": float(by_class.max())})
            x, y = x + random.normal(0, 0.5), y + random.normal(0, 0.5)
            if (
                random.random() < by_class.max()
                and min(x, y) > 0
                and max(x + width, y + height) < 32
            ):
                known = {"id": len(objects) + 1, "area": 36, "iscrowd": 0}
                objects.append(entry | known | {"bbox": [x, y, width, height]})
                shares = np.array([x + width / 2, y + height / 2, width, height]) / 32
                lines.append(" ".join(map(str, [by_class.argmax(), *shares])))
        (job.folder / "labels" / f"{image}.txt").write_text("\n".join(lines))
    content = {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": 32, "height": 32} for n in range(30)
        ],
        "annotations": objects,
        "categories": [{"id": n} for n in (1, 2, 3)],
    }
    (job.folder / "instances.json").write_text(json.dumps(content, default=float))
    truth = COCO(job.folder / "instances.json")
    oracle = COCOeval(truth, truth.loadRes(results), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    found = evaluate(job)
    assert 0.1 < oracle.stats[0] < 0.9 and found["task"]["metric"] == "map"
    floats = [figure["float_value"] for figure in found["figures"][:2]]
    assert floats == pytest.approx(100 * oracle.stats[:2], abs=0.05)


def test_raw_grids_without_a_decoder_take_no_budget(project):
    job = project(grid_head(), pixels, data_dir="val", max_accuracy_drop=1, **PIXELS)
    write_images(job, 3)
    for options in ((), ("--set", "metric=detections")):
        result = cli("convert", job.config, *options)
        assert result.exit_code == 2 and "set decoder" in " ".join(result.output.split())
    assert not job.optimized.exists()


def test_changed_boxes_are_drawn_on_the_photo(project):
    job = project(grid_head(), pixels, decoder="head:decode", data_dir="val", **PIXELS)
    (job.folder / "head.py").write_text(DECODER)
    write_images(job, 120)
    report = job.convert().report
    changed = [sample for sample in report.evaluation.changed_most if sample.is_changed]
    assert changed and report.task.agreement < 100
    page = (job.output / "model_report.html").read_text()
    for float_picture, picture in (sample.pictures for sample in changed):
        assert float_picture != picture and float_picture in page and picture in page


def test_masks_are_scored_against_label_images(project):
    model = build(
        "(float[1, 3, 32, 32] x) => (float[1, 1, 32, 32] mask) { mask = Conv(x, w, b) }",
        w=np.float32([1, -1, 0]).reshape(1, 3, 1, 1),
        b=np.float32([-0.1001]),
    )
    job = project(model, pixels, data_dir="val", labels="masks", **PIXELS)
    (job.folder / "masks").mkdir()
    shared = either = 0
    for n, feed in enumerate(write_images(job, 6)):
        found, truth = run(model, feed)[0][0, 0] > 0, feed["x"][0, 0] > 0.5
        Image.fromarray(np.uint8(255 * truth)).save(job.folder / "masks" / f"{n}.png")
        shared, either = shared + np.sum(found & truth), either + np.sum(found | truth)
    figure = evaluate(job)["figures"][0]
    assert figure["name"] == "IoU with the labels (%)"
    assert figure["float_value"] == pytest.approx(100 * shared / either)


def test_transcripts_give_character_and_word_error_rates(project):
    model = build(
        "(float[1, 7, 4] x) => (float[1, 7, 4] logits) { logits = MatMul(x, w) }",
        w=np.eye(4, dtype=np.float32),
    )
    keys = {"metric": "ctc", "vocabulary": "keys.txt", "data_dir": "val", "labels": "texts.txt"}
    job = project(model, **keys)
    (job.folder / "keys.txt").write_text("a\nb\n")  # the blank comes before, and a space after
    (job.folder / "val").mkdir()
    for name, steps in {"one": [1, 1, 0, 2, 3, 2, 0], "two": [0, 1, 0, 1, 0, 0, 0]}.items():
        np.save(job.folder / "val" / f"{name}.npy", np.eye(4, dtype=np.float32)[steps][None])
    (job.folder / "texts.txt").write_text("one.npy ab a\ntwo.npy aa\n")
    found = evaluate(job)
    assert {figure["name"]: figure["value"] for figure in found["figures"]} == pytest.approx(
        {
            "character error rate (%)": 100 / 6,
            "word error rate (%)": 100 / 3,
            "wholly right lines (%)": 50,
        }
    )
    assert {sample["answer"] for sample in found["changed_most"]} == {"ab b", "aa"}


def test_the_summary_leads_with_the_task_and_says_what_was_guessed(project):
    model = build(
        "(float[1, 32] x) => (float[1, 8] logits) { logits = MatMul(x, w) }", w=weight(32, 8)
    )
    job = project(model, count=60)
    printed = " ".join(cli("convert", job.config).output.split())
    task = job.read("report")["task"]
    assert printed.index(f"{task['agreement']:.1f}% of the top classes are kept") < printed.index(
        "Size"
    )
    assert "guessed to be top1" in printed and "Set metric" in printed
    assert task["interval"][0] < task["agreement"] <= task["interval"][1]
    assert "guessed" not in cli("convert", job.config, "--set", "metric=top5").output


def test_lost_decisions_lower_the_verdict_of_a_clean_signal(project):
    model = build(
        "(float[1, 32] x) => (float[1, 8] logits) { a = MatMul(x, w) logits = Add(a, b) }",
        w=weight(32, 1) + normal(32, 8, scale=1e-4),  # the classes all but tie
        b=np.zeros(8, np.float32),
    )
    report = project(model, count=120, run_on_bpu="a").convert().report
    assert report.outputs[0].worst_slice.sqnr_db > 30
    assert report.verdict != "good" and "of the top classes are kept" in report.verdict_reason


def test_a_metric_that_does_not_fit_and_decides_nothing_is_a_warning(project):
    result = project(grid_head(), metric="ctc").convert()
    assert result.ok and "ctc needs an output of" in result.warnings[0]
