"""`quantline evaluate`, against onnxruntime run directly."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy import stats

import quantline
from graphs import build, normal, residual_net, run, sqnr, weight
from projects import cli, photo, write_photos
from quantline import QuantlineError
from quantline.data.labels import read_labels
from quantline.data.samples import Item
from quantline.graph import large
from scenes import SCENE, anchors

CLASSES = 8


def classifier(batch="N"):
    return build(
        f"(float[{batch}, 32] x) => (float[{batch}, {CLASSES}] y) {{ y = Gemm<transB = 1>(x, w) }}",
        w=weight(CLASSES, 32),
    )


def write_tensors(made, count, folder="val"):
    (made.folder / folder).mkdir(exist_ok=True)
    feeds = [made.feed(1000 + n) for n in range(count)]
    for n, feed in enumerate(feeds):
        np.save(made.folder / folder / f"s{n}.npy", feed["x"])
    return feeds


def scores_of(model, feeds):
    return np.concatenate([run(model, feed)[0] for feed in feeds])


def write_labels(made, labels, pattern="s{}.npy"):
    lines = [f"{pattern.format(n)} {label}" for n, label in enumerate(labels)]
    (made.folder / "labels.txt").write_text("\n".join(lines))


def evaluate(made, *options, status=0):
    result = cli("evaluate", made.config, *options)
    assert result.exit_code == status, result.output
    return result.output if status == 2 else made.read("evaluation")


def test_accuracy_is_what_onnxruntime_gives_on_every_file(project):
    made = project(classifier(), data_dir="val", labels="labels.txt")
    feeds = write_tensors(made, 300)
    before = scores_of(made.model, feeds)
    labels = np.where(np.arange(300) % 4, before.argmax(1), np.arange(300) % CLASSES)
    write_labels(made, labels)
    found = evaluate(made)
    after = scores_of(made.quantized, feeds)
    assert (found["format_version"], found["samples"], found["warnings"]) == (1, 300, [])
    for figure, top in zip(found["figures"], (1, 5), strict=True):
        was, now = (
            (np.argsort(-scores, 1, kind="stable")[:, :top] == labels[:, None]).any(1)
            for scores in (before, after)
        )
        assert figure["name"] == f"top-{top} (%)"
        assert figure["float_value"] == pytest.approx(100 * was.mean())
        assert figure["value"] == pytest.approx(100 * now.mean())
        assert figure["drop"] == pytest.approx(100 * (was.mean() - now.mean()))
        wilson = stats.binomtest(int(now.sum()), 300).proportion_ci(method="wilson")
        assert figure["interval"] == pytest.approx([100 * wilson.low, 100 * wilson.high])
    changed = np.flatnonzero((before.argmax(1) == labels) != (after.argmax(1) == labels))
    listed = [sample["sample"] for sample in found["changed_most"]]
    assert set(listed[: len(changed)]) == {f"s{n}.npy" for n in changed}

    alone = evaluate(made, "--float")
    assert alone["figures"][0]["value"] == found["figures"][0]["float_value"]
    assert alone["float_only"] and not alone["changed_most"]


def test_results_are_reused_until_a_label_changes(project):
    made = project(classifier(), data_dir="val", labels="labels.txt")
    right = scores_of(made.model, write_tensors(made, 40)).argmax(1)
    write_labels(made, right)
    assert "converted first" in cli("evaluate", made.config).output
    again = cli("evaluate", made.config).output
    assert "converted first" not in again and "evaluate     cached" in again
    write_labels(made, (right + 1) % CLASSES)
    found = evaluate(made)
    assert found["figures"][0]["float_value"] == 0
    assert "near chance" in found["warnings"][0]


def test_the_limit_gates_evaluate_and_convert(project):
    made = project(classifier(), data_dir="val", max_accuracy_drop=5)
    write_tensors(made, 40)
    assert evaluate(made)["missed_limits"] == []
    for n in range(40):  # far outside the calibrated range, so clipping changes the answers
        np.save(made.folder / "val" / f"s{n}.npy", normal(1, 32, seed=n) ** 5 * 50)
    assert "max_accuracy_drop is 5" in evaluate(made, status=3)["missed_limits"][0]
    assert evaluate(made, "--float")["missed_limits"] == []
    converted = cli("convert", made.config)
    assert converted.exit_code == 3 and "max_accuracy_drop is 5" in converted.output


@pytest.mark.parametrize(
    ("keys", "labels", "cause"),
    [
        ({"data_dir": None}, [], "nothing to evaluate on"),
        ({"data_dir": None, "max_accuracy_drop": 1}, [], "nothing to measure it on"),
        ({"data_dir": "absent"}, [], "does not exist"),
        ({"metric": "top2"}, [], "not a metric"),
        ({"metric": "detections"}, [], "y is 1x8"),
        ({"metric": "absent:score"}, [], "Cannot load absent:score"),
        ({"labels": "absent.txt"}, [], "Cannot read"),
        ({"labels": "labels.txt"}, [], "names none of the 3"),
        ({"labels": "labels.txt"}, [1, 2, 8], "labels.txt:3: s2.npy has the label 8"),
        ({"labels": "labels.txt"}, [1, -1, 2], "has classes 0 to 7"),
        ({"labels": "labels.txt"}, [1, "cat", 2], "'cat', is no class index"),
        ({"labels": "labels.txt"}, ["1 2", 1, 2], "2 label(s), but the file holds 1"),
    ],
)
def test_mistakes_are_told_before_converting(project, keys, labels, cause):
    made = project(classifier(), **({"data_dir": "val"} | keys))
    write_tensors(made, 3)
    write_labels(made, labels)
    assert cause in evaluate(made, status=2)
    assert not made.quantized.exists()


def test_unlabelled_and_repeated_files_are_told(project):
    made = project(classifier(), data_dir="val", labels="labels.txt")
    write_tensors(made, 5)
    np.load(made.folder / "x" / "3.npy").tofile(made.folder / "val" / "s0.bin")
    (made.folder / "val" / "s0.npy").unlink()
    write_labels(made, [0, 1, 2], "s{}")
    found = evaluate(made)
    warnings = " ".join(found["warnings"])
    assert found["samples"] == 3 and "2 of 5 files have no label" in warnings
    assert "1 of the 3 evaluation samples are calibration samples too, first s0.bin" in warnings


@pytest.mark.parametrize("names", [list("abcdefgh"), list(map(str, range(CLASSES)))])
def test_class_folders_in_a_zip(project, names):
    made = project(classifier(), data_dir="val.zip")
    for n in range(80):
        feed = made.feed(1000 + n)
        folder = made.folder / "val" / names[run(made.model, feed)[0].argmax()]
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{n}.npz", **feed)
    shutil.make_archive(made.folder / "val", "zip", made.folder, "val")
    assert evaluate(made)["figures"][0]["float_value"] == 100


def test_too_few_named_folders_are_not_taken_for_classes(project):
    made = project(classifier(), data_dir="val")
    (made.folder / "val").mkdir()
    for folder in ("val/day", "val/night"):
        write_tensors(made, 2, folder)
    found = evaluate(made)
    assert found["figures"][0]["name"] == "same top class (%)"
    assert "not taken for classes" in found["warnings"][0]


def test_a_batched_file_takes_a_label_for_each_item(project):
    made = project(classifier(4), data_dir="val", labels="labels.txt")
    labels = scores_of(made.model, write_tensors(made, 2)).argmax(1).reshape(2, 4)
    labels[1, 3] = (labels[1, 3] + 1) % CLASSES
    write_labels(made, [" ".join(map(str, row)) for row in labels])
    assert evaluate(made)["figures"][0]["float_value"] == 87.5


@pytest.mark.parametrize(
    "keys",
    [
        {"input_shape": "4x3x24x32"},
        {"input_batch": 4},
        {"input_type_rt": "nv12"},
        {"output_dtype": "int8", "remove_node_type": "Dequantize"},
    ],
)
def test_each_image_counts_once_whatever_the_model_takes(project, keys):
    common = {"input_type_train": "rgb", "std_value": 255, "preprocess_on": True, "max_samples": 8}
    made = project(residual_net("N, 3, 24, 32"), count=0, cal_data_dir="cal", **common, **keys)
    made.configure(data_dir="val", metric="own:score")
    write_photos(made.folder / "cal", 8)
    (made.folder / "val").mkdir()
    seeds = range(5, 16)
    for seed in seeds:
        Image.fromarray(photo(seed)).save(made.folder / "val" / f"{seed}.png")
    (made.folder / "own.py").write_text(
        "def score(outputs, label, path):\n    return outputs['y'][0, 0] * int(path.stem)"
    )
    pixels = np.stack([photo(seed) for seed in seeds]).transpose(0, 3, 1, 2) / np.float32(255)
    expected = np.mean(run(made.model, {"x": pixels})[0][:, 0] * np.array(seeds))
    found = evaluate(made)
    figure, tolerance = found["figures"][0], 0.02 if "input_type_rt" in keys else 1e-4
    assert found["samples"] == 11 and "3 of the 11" in " ".join(found["warnings"])
    assert figure["float_value"] == pytest.approx(expected, rel=tolerance)
    assert figure["value"] == pytest.approx(expected, abs=0.5)


def test_the_users_metric_gets_labels_and_its_failures_are_explained(project):
    made = project(classifier(), data_dir="val", labels="labels.txt", metric="own:score")
    write_tensors(made, 4)
    write_labels(made, ["cat", "cat", "a dog", 7])
    source = made.folder / "own.py"
    source.write_text(
        "def score(outputs, label, path):\n"
        "    return {'[red]cats': label == 'cat', 'length': len(str(label))}"
    )
    assert "[red]cats (%)" in cli("evaluate", made.config).output
    assert [figure["value"] for figure in made.read("evaluation")["figures"]] == [50, 3]
    source.write_text("def score(outputs, label, path):\n    return outputs['z']")
    assert "failed on s0.npy: KeyError" in evaluate(made, status=2)


@pytest.mark.parametrize(
    "content",
    [
        b"a b.jpg 3\nc.jpg 5\nother.jpg 9\n",
        b"\xef\xbb\xbffile,label\r\na b.jpg,3\r\nc.jpg,5\r\n",
        b'# made today\n\n"a b.jpg";"3"\nc.jpg;5.0;\n',
        "a b.jpg\t3\nc.jpg\t5".encode("utf-16"),
        b"id,label,filename,width\n0,3,a b.jpg,640\n1,5,c.jpg,640\n",
        b"3 a b.jpg\n5 c.jpg",
        "a\xa0b.jpg 3.000e+00\nc.jpg 5".encode(),
        b"D:\\old\\a b.JPEG 3\n/mnt/old/c.png 5",
        b"train/c.jpg 1\nval/c.jpg 5\nval/a b.jpg 3\ntrain/7.jpg 2",
        b"a b 3\nc 5\n1000 7",
    ],
)
def test_label_files_as_people_save_them(tmp_path, content):
    (tmp_path / "labels").write_bytes(content)
    items = [Item(name, (Path("/data/val", name),)) for name in ("a b.jpg", "c.jpg", "7.jpg")]
    labels = read_labels(tmp_path / "labels", items).by_item
    assert {name: label.indices for name, label in labels.items()} == {"a b.jpg": [3], "c.jpg": [5]}


def test_doubtful_labels_are_refused_and_a_list_of_classes_numbers_folders(tmp_path):
    items = [Item(name, (Path("/data", name),)) for name in ("n1/c.jpg", "n2/c.jpg")]
    path = tmp_path / "labels"
    for text, cause in (("c.jpg 1", "could mean"), ("n1/c.jpg 1\nn1/c.jpg 2", "Keep one")):
        path.write_text(text)
        with pytest.raises(QuantlineError, match=cause):
            read_labels(path, items)
    path.write_text("n2 goldfish\nn0 tench\nn1 white shark, man-eater")
    assert [label.indices for label in read_labels(path, items).by_item.values()] == [[2], [0]]


def test_a_detector_that_finds_nothing_misses_the_limit(project):
    model = build("(float[1, 7, 20] x) => (float[1, 7, 20] y) { y = Relu(x) }")
    scene = anchors(*SCENE).transpose(0, 2, 1)
    made = project(model, lambda seed: {"x": scene}, data_dir="val", max_accuracy_drop=1)
    write_tensors(made, 2)
    figure = evaluate(made)["figures"][0]
    assert (figure["name"], figure["value"]) == ("matching boxes (%)", 100)
    made.feed = lambda seed: {"x": anchors(SCENE[3]).transpose(0, 2, 1)}
    write_tensors(made, 2)
    assert "Neither model found a box" in evaluate(made, status=3)["warnings"][0]


def test_several_inputs_are_paired(project):
    model = build(
        "(float[1, 32] x, float[1, 8] z) => (float[1, 8] embedding) "
        "{ a = Gemm<transB = 1>(x, w) embedding = Add(a, z) }",
        w=weight(8, 32),
    )
    made = project(model, data_dir="val")
    feeds = [made.feed(1000 + n) for n in range(6)]
    for name in ("x", "z"):
        (made.folder / "val" / name).mkdir(parents=True)
        for n, feed in enumerate(feeds):
            np.save(made.folder / "val" / name / f"{n}.npy", feed[name])
    found = evaluate(made)
    before, after = scores_of(model, feeds), scores_of(made.quantized, feeds)
    cosines = (before * after).sum(1) / np.linalg.norm(before, axis=1)
    cosines /= np.linalg.norm(after, axis=1)
    assert found["figures"][0]["drop"] == pytest.approx(100 * (1 - cosines.mean()), abs=1e-4)


def test_an_own_metric_sees_changed_annotations(project):
    made = project(classifier(), data_dir="val", metric="noted:score")
    write_tensors(made, 2)
    (made.folder / "noted.py").write_text(
        "def score(outputs, label, path):\n"
        "    return float((path.parents[1] / 'note.txt').read_text())"
    )
    for value in (3, 7):
        (made.folder / "note.txt").write_text(str(value))
        assert evaluate(made, "--float")["figures"][0]["value"] == value


def test_new_external_weights_are_evaluated_and_compiled_anew(project, monkeypatch):
    monkeypatch.setattr(large, "LARGE_BYTES", 0)
    made = project(classifier(), data_dir="val", labels="labels.txt")
    feeds = write_tensors(made, 10)
    write_labels(made, scores_of(made.model, feeds).argmax(1))
    for sign, top1 in ((1, 100), (-1, 0)):
        signed = onnx.numpy_helper.from_array(sign * weight(CLASSES, 32), "w")
        made.model.graph.initializer[0].CopyFrom(signed)
        onnx.save(made.model, made.model_path)
        assert evaluate(made, "--float")["figures"][0]["value"] == top1
        made.convert()
        (y,) = quantline.load(made.output / "compiled").run(feeds[0])
        assert sqnr(run(made.model, feeds[0])[0], y) > 20


def test_a_file_beside_class_folders_is_named(project):
    made = project(classifier(), data_dir="val")
    write_tensors(made, 1)
    for folder in ("val/0", "val/1"):
        write_tensors(made, 2, folder)
    (note,) = [w for w in evaluate(made, "--float")["warnings"] if "not taken for classes" in w]
    assert str(Path("val/s0.npy")) in note
    (made.folder / "classes.txt").write_text("cat\ndog")
    assert "val/s0.npy" in evaluate(made, "--set", "labels=classes.txt", status=2)


def test_only_outputs_that_start_with_the_batch_are_cut(project):
    model = build(
        """(float[4, 3, 8, 8] x) => (float[4, 3] y, float[40, 4, 3] steps) {
            y = ReduceMean<axes = [2, 3], keepdims = 0>(x)
            steps = Mul(times, y)
        }""",
        times=normal(40, 1, 1),
    )
    made = project(
        model, calibration_type="skip", input_type_train="rgb", input_layout_train="NCHW"
    )
    write_photos(made.folder / "val", 4)
    dump = made.folder / "dump"
    result = cli("infer", made.config, made.folder / "val", "--float", "--dump", dump)
    assert result.exit_code == 0, result.output
    shapes = [np.load(dump / "float" / f"1.{name}.npy").shape for name in ("y", "steps")]
    assert shapes == [(1, 3), (40, 4, 3)]


@pytest.mark.parametrize("key", ["labels", "vocabulary"])
def test_a_fault_in_a_list_of_classes_blames_one_key_once(project, key):
    made = project(classifier(), data_dir="val", metric="top1", **{key: "classes.txt"})
    (made.folder / "val").mkdir()
    for folder in ("val/cat", "val/dog"):
        write_tensors(made, 2, folder)
    (made.folder / "classes.txt").write_text(f"cat 1\ndog {CLASSES}")
    printed = " ".join(evaluate(made, status=2).split())
    assert ("count from 1" in printed, f" {key}: " in printed) == (True, True)
    assert printed.count("config.yaml") == 1
