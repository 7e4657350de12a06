import json

import numpy as np
import pytest
from PIL import Image

from quantline import QuantlineError
from quantline.data.annotations import read_annotations
from quantline.data.samples import Item

ROWS = "1 0.5 0.5 0.5 0.25\n0 0.25 0.75 0.5 0.5\n"
CORNERS = [[0.25, 0.375, 0.75, 0.625], [0, 0.5, 0.5, 1]]
COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def items_in(folder, *names):
    return [Item(name, (folder / name,)) for name in names]


def written(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def coco(folder, ids=(1, 2), names=("a.jpg",), size=(200, 100), encoding="utf-8", **changes):
    """Write a file in which the first image shows one object, of the last category."""
    entry = {"id": 1, "image_id": 0, "category_id": ids[-1], "bbox": [50, 25, 100, 50], "area": 9}
    sides = dict(zip(("width", "height"), size, strict=False))
    content = {
        "images": [{"id": n, "file_name": name} | sides for n, name in enumerate(names)],
        "annotations": [entry | changes, entry | {"id": 2, "iscrowd": 1}],
        "categories": [{"id": n, "name": f"thing {n}"} for n in reversed(ids)],
    }
    return written(folder / "instances.JSON", json.dumps(content), encoding)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (ROWS, "utf-8-sig"),
        (ROWS.replace("\n", "\r\n\r\n"), "utf-16"),
        (ROWS.replace(" ", "\t").replace("\n", " \r"), "utf-8"),
        (ROWS.replace(" ", ","), "utf-8"),
        (ROWS.replace(" ", ", "), "utf-8"),
        (ROWS.replace(".", ","), "utf-8"),
        (ROWS.replace(".", ",").replace(" ", ";") + ";;;;", "utf-8"),
        ("# é\n1.0e+00 5e-1 .5 .5 .25\n0 0 0.5 0.5 0.75 0.25 1", "cp1252"),
    ],
)
def test_yolo_files_as_people_save_them(tmp_path, text, encoding):
    items = items_in(tmp_path, "a.jpg")
    result = read_annotations(written(tmp_path / "other/a.TXT", text, encoding).parent, items, 2)
    truth = result.by_item["a.jpg"]
    assert (truth.corners.tolist(), truth.classes.tolist(), truth.size) == (CORNERS, [1, 0], None)
    assert [encoding in note for note in result.notes] == [True] * (encoding == "cp1252")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 320 240 50 50", "320, which looks like pixels"),
        ("0 0.5 0.5 0.1 0.1 0.9", "prediction's score"),
        ("0 0.5 0.5", "3 number"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' is not a number"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not a number"),
        ("2 0.5 0.5 0.1 0.1", "the model's are 0 to 1"),
        ("0.5 0.5 0.1 0.1 1", "class 0.5"),
        ("0 0.5 0.5 -0.1 0.1", "negative"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    written(tmp_path / "a.txt", f"{ROWS}\n{row}")
    with pytest.raises(QuantlineError, match=rf"a\.txt:4.*{cause}"):
        read_annotations(tmp_path, items_in(tmp_path, "a.jpg"), 2)


@pytest.mark.parametrize(
    ("folder", "given"), [("labels/val", True), ("labels/val", False), ("images/val", False)]
)
def test_yolo_layouts(tmp_path, folder, given):
    labels = tmp_path / "images" / folder
    for name, text in {"a": ROWS, "x/a": ROWS[:19], "b.v2": "", "classes": "cat\ndog\n"}.items():
        written(labels / f"{name}.txt", text)
    names = ("a.jpg", "x/a.npy", "b.v2.png", "classes.jpg", "y/a.jpg")
    items = items_in(tmp_path / "images/images/val", *names)
    result = read_annotations(labels if given else None, items, None)
    assert [len(result.by_item[name].classes) for name in names] == [2, 1, 0, 0, 0]
    assert result.class_names == {0: "cat", 1: "dog"}
    assert "2 of 5 image(s) have no label file" in result.notes[0]


def test_absent_labels_get_a_remedy(tmp_path):
    items = items_in(tmp_path / "images", "a.jpg")
    results = written(tmp_path / "results.json", "[]")
    for path in (None, tmp_path, tmp_path / "none", results, written(tmp_path / "b.txt", ROWS)):
        with pytest.raises(QuantlineError, match="Set labels to a COCO"):
            read_annotations(path, items, 2)
    written(tmp_path / "a.txt", "\n")
    with pytest.raises(QuantlineError, match="no object"):
        read_annotations(tmp_path, items, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("listed", "name"), [("a.jpg", "a.jpg"), ("C:\\val\\a.JPG", "a.jpg"), ("a.jpg", "x/a.npy")]
)
def test_coco_files(tmp_path, encoding, listed, name):
    path = coco(tmp_path, names=(listed, "empty.jpg", "absent.jpg"), encoding=encoding)
    result = read_annotations(path, items_in(tmp_path, "new.jpg", "empty.jpg", name), 2)
    assert list(result.by_item) == [name, "empty.jpg"]
    truth = result.by_item[name]
    assert truth.corners.tolist() == [[0.25, 0.25, 0.75, 0.75]] * 2
    assert (truth.crowd.tolist(), truth.size) == ([False, True], (200, 100))
    assert result.by_item["empty.jpg"].corners.shape == (0, 4)
    assert "Left out 1 of 3 image(s)" in result.notes[0]


@pytest.mark.parametrize(
    ("ids", "count", "expected", "note"),
    [
        (COCO_IDS, 80, 79, ""),
        (COCO_IDS, 91, 90, "as they are"),
        (COCO_IDS, 90, 89, "less 1"),
        (COCO_IDS, None, 79, "in the order of their ids"),
        ([1, 18], 80, 16, "among COCO's 80"),
        ([0, 1, 2], None, 2, ""),
        ([0, 1, 2], 2, 1, "without the unused id 0"),
        ([1, 2], 3, 2, "as they are"),
    ],
)
def test_category_ids_become_the_models_classes(tmp_path, ids, count, expected, note):
    result = read_annotations(coco(tmp_path, ids), items_in(tmp_path, "a.jpg"), count)
    assert result.by_item["a.jpg"].classes[0] == expected
    assert result.class_names[expected] == f"thing {ids[-1]}"
    assert [note in text for text in result.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ids": COCO_IDS}, "80 categories with ids from 1 to 90, but the model has 2"),
        ({"names": ["b.jpg"]}, "names none of the 1 image"),
        ({"names": ["x/a.jpg", "y/a.jpg"]}, "both x/a.jpg and y/a.jpg"),
        ({"bbox": [1, 2, 3]}, r"annotations\[0\].bbox"),
        ({"bbox": [1, 2, -3, 4]}, r"annotations\[0\].bbox\[2\]"),
        ({"size": ()}, "no width and height"),
    ],
)
def test_a_bad_coco_file_is_named(tmp_path, options, cause):
    with pytest.raises(QuantlineError, match=f"instances.JSON.*{cause}"):
        read_annotations(coco(tmp_path, **options), items_in(tmp_path, "a.npy"), 2)


def test_broken_json_is_named_by_line(tmp_path):
    with pytest.raises(QuantlineError, match=r"a\.json.*line 2"):
        read_annotations(written(tmp_path / "a.json", '{"images":\n[,'), [], 2)


def test_a_name_that_fits_two_images_is_refused(tmp_path):
    with pytest.raises(QuantlineError, match=r"could mean x/a\.jpg or y/a\.jpg"):
        read_annotations(coco(tmp_path), items_in(tmp_path, "x/a.jpg", "y/a.jpg"), 2)


def test_a_size_that_is_not_stated_comes_from_the_image(tmp_path):
    Image.new("RGB", (400, 100)).save(tmp_path / "a.jpg")
    result = read_annotations(coco(tmp_path, size=()), items_in(tmp_path, "a.jpg"), 2)
    np.testing.assert_array_equal(result.by_item["a.jpg"].corners[0], [0.125, 0.25, 0.375, 0.75])
