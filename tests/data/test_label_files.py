"""Label files and class lists, as people save them, give the right labels or name the doubt."""

import json
import os
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from quantline import QuantlineError
from quantline.config.load import config_from_options
from quantline.data.labels import folder_labels, read_labels
from quantline.data.samples import Item
from quantline.metrics.tasks.base import GroundTruth, Task
from quantline.metrics.tasks.classes import make_metric

INDEX = {"cat": 0, "dog": 2, "fox": 1}
NAMES = ["cat/Müller.jpg", "cat/a b.jpg", "dog/0.jpg", "dog/1.jpg", "fox/2.jpg", "fox/e.jpg"]
ITEMS = [Item(name, (Path("/data", name),)) for name in NAMES]
TRUTH = [INDEX[name[:3]] for name in NAMES]


@cache
def configured(**keys):
    return config_from_options({"onnx_model": "m", "cal_data_dir": "c", "metric": "top1", **keys})[
        0
    ]


def top1(path, content, items=ITEMS, classes=3, **keys):
    """Return the index that top1 takes each item to have, and the warnings."""
    path.unlink(missing_ok=True)  # some file systems flush a file that is overwritten
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    labels = read_labels(path, items)
    config = configured(**keys)
    examples = [(items[0], {"y": np.eye(classes, dtype=np.float32)[:1]})]
    metric = make_metric(Task(config, [], examples, GroundTruth(items, labels, path)), "top1")
    found = [metric.label(item) for item in items]
    return [label and int(label) for label in found], [*labels.notes, *metric.notes]


def saved(rows, header, draw):
    """Write a table in one of the ways that spreadsheets and people do."""
    delimiter, quote = draw.choice([",", ";", "\t", "|", ", "]), draw.choice(["", '"'])
    case = draw.choice([str.lower, str.upper, str.title])
    table = [list(map(case, header))] * bool(header) + rows
    lines = [delimiter.join(f"{quote}{cell}{quote}" for cell in row) for row in table]
    for _ in range(draw.randrange(3)):
        empty = draw.choice(["", "  ", delimiter * (len(rows[0]) - 1)])
        lines.insert(draw.randrange(len(lines) + 1), empty)
    titles = ["Pets of spring", "# made by hand", f"Labels{delimiter}second try", "sep=;"]
    text = draw.choice(["\n", "\r\n", "\r"]).join(draw.sample(titles, draw.randrange(3)) + lines)
    return text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def test_any_way_of_saving_gives_the_same_labels(tmp_path):
    for seed in range(100):
        draw = random.Random(seed)
        columns = {
            draw.choice(["file", "fname", "image_path"]): [name[4:] for name in NAMES],
            draw.choice(["label", "class_id", "target"]): TRUTH,
        }
        extras = {"fold": [1, 0, 1, 1, 2, 2], "category": [n[:3] for n in NAMES], "id": range(6)}
        columns |= dict(draw.sample(list(extras.items()), draw.randrange(4)))
        header = draw.sample(list(columns), len(columns))
        rows = [list(row) for row in zip(*map(columns.get, header), strict=True)]
        for table, names in (
            (rows, header),
            ([[name[4:], INDEX[name[:3]]][:: seed % 2 or -1] for name in NAMES], []),
            ([[*pair][:: seed % 2 or -1] for pair in INDEX.items()], []),
            ([[n, 70 + n, name] for name, n in INDEX.items()], ["index", "count", "name"]),
            ([["cat"], ["fox"], ["dog"]], draw.choice([[], ["class"], ["animal"]])),
        ):
            content = saved(table, names, draw)
            assert top1(tmp_path / "labels", content)[0] == TRUTH, content


@pytest.mark.parametrize(
    "content",
    [
        "cat 0\ndog 2\nfox 1",
        "2: dog\n0: cat\n1: fox",
        "0 Cat\n2 Dog\n1 Fox",
        "# classes\ncat\nfox\ndog",
        "class_name\ncat\nfox\ndog",
        "cat, fox, dog",
        "names:\n  - cat\n  - fox\n  - dog",
        "path: data\nnames:\n  0: cat\n  2: dog\n  1: fox",
        "cat house cat\nfox Vulpes, red fox\ndog 101 dalmatians",
        json.dumps(["cat", "fox", "dog"], indent=1),
        json.dumps(INDEX),
        json.dumps({"id2label": {index: name for name, index in INDEX.items()}}),
        "label fname fold\n0 Müller.jpg 1\n0 'a b' 1\n2 0.jpg 1\n2 1.jpg 0\n1 2.jpg 2\n1 e.jpg 2",
        '"file","label"\n' + "\n".join(f'"{n}","{f}",{TRUTH[n]}' for n, f in enumerate(NAMES)),
        "#old/e.jpg 0\n" + "\n".join(f"{name[4:]} {INDEX[name[:3]]}" for name in NAMES),
    ],
)
def test_forms_that_leave_no_doubt(tmp_path, content):
    assert top1(tmp_path / "labels", content.replace("'", '"')) == (TRUTH, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0,e.jpg,1\n0,0.jpg,2", "either could be the label"),
        ("file,label,target\ne.jpg,1,2", "label and target differ"),
        ("cat 1\ndog 3\nfox 2", "count from 1"),
        ("cat 0\ndog\nfox 1", ":2 has no index"),
        ("cat,0,9\ndog,2,9\nfox,1,9", "several numbers"),
        ("My pets\ncat\nfox\ndog\nowl", "5 classes, and the model has 3"),
        ("cat\ncat\nfox\ndog", "on line 1 and on line 2"),
        ("e.jpg fox\n0.jpg dog", "Set vocabulary"),
    ],
)
def test_doubts_are_named(tmp_path, content, cause):
    with pytest.raises(QuantlineError, match=cause):
        top1(tmp_path / "labels", content)


def test_a_class_that_has_no_samples_keeps_its_place(tmp_path):
    shifted = [index + 2 for index in TRUTH]
    assert top1(tmp_path / "labels", "x\ny\ncat\nfox\ndog", classes=5) == (shifted, [])
    found, (warning,) = top1(tmp_path / "labels", "target\nowl\ncat\nfox\ndog", classes=5)
    assert (found, "'target', is taken for class 0" in warning) == (shifted, True)


def test_an_empty_label_is_not_taken_from_another_column(tmp_path):
    found, _ = top1(tmp_path / "labels", "label,fname,fold\n,e.jpg,2\n1,2.jpg,2")
    assert found == [None] * 4 + [1, None]


def test_names_are_numbered_by_the_vocabulary_or_else_in_sorted_order(tmp_path):
    content = "\n".join(f"{name},{name[:3]}" for name in NAMES)
    found, (warning,) = top1(tmp_path / "labels", content)
    assert (found, "sorted order" in warning) == ([0, 0, 1, 1, 2, 2], True)
    (listed := tmp_path / "classes.txt").write_text("Cat\nFox\nDog\nOwl\n")
    assert top1(tmp_path / "labels", content, classes=4, vocabulary=listed) == (TRUTH, [])


@pytest.mark.parametrize("content", ["all.npy 0 2 1", "label\n0\n2\n\n1\n", "cat\nfox\ndog"])
def test_a_stack_takes_its_labels_in_order(tmp_path, content):
    items = [Item(f"all.npy:{row}", (Path("/data/all.npy"),)) for row in range(3)]
    assert top1(tmp_path / "labels", content, items)[0] == [0, 2, 1]
    with pytest.raises(QuantlineError, match=r"3 label.*2 sample"):
        top1(tmp_path / "labels", content, items[:2])


@pytest.mark.parametrize(("name", "encoding"), [("Müller", "cp1252"), ("猫咪", "gbk")])
def test_legacy_names_are_found_in_a_long_file_and_on_the_disk(tmp_path, name, encoding):
    others = "".join(f"other{n}.jpg,0\n" for n in range(400))
    content = f"{others}{name}.jpg,2\n{others}".encode(encoding)
    for stem in (name, os.fsdecode(name.encode(encoding))):
        items = [Item("a.jpg", (Path("/data", f"{stem}.jpg"),))]
        found, (warning,) = top1(tmp_path / "labels", content, items)
        assert (found, encoding in warning.lower()) == ([2], True)


def test_folders_with_legacy_names_sort_as_python_sorts_them():
    items = [Item(f"{folder}/a.jpg", (Path("a.jpg"),)) for folder in ("b\\xe4r", "bison")]
    assert folder_labels(items).folders == ["bison", "b\\xe4r"]


def table(header, delimiter=",", cut=0):
    """Write the columns that the header names. `cut` takes the suffix off each file."""
    files = [name[4 : len(name) - cut] for name in NAMES]
    columns = {"species": TRUTH, "label": TRUTH, "copy": TRUTH, "fold": [1, 0, 1, 1, 2, 2]}
    columns |= {"fname": files, "clip": files, "path": NAMES, "notes": [""] * 6, "": range(6)}
    columns |= {"id": range(6), "split": ["val"] * 6}
    names = header.split(",")
    rows = zip(*map(columns.get, names), strict=True)
    return "\n".join(delimiter.join(f'"{cell}"' for cell in row) for row in (names, *rows))


@pytest.mark.parametrize("delimiter", ",;\t ")
@pytest.mark.parametrize(
    "header",
    ["species,fname,fold", "fold,species,fname", "fname,species,split", "id,species,path,fold"],
)
def test_several_columns_that_could_be_the_label_are_refused(tmp_path, header, delimiter):
    for title, cut in (("", 0), ("Sample labels\n\n", 0), ("Labels,second try\n", 4)):
        with pytest.raises(QuantlineError, match=r"species.*could hold the label.*`label`"):
            top1(tmp_path / "labels", title + table(header, delimiter, cut))
        renamed = title + table(header.replace("species", "label"), delimiter, cut)
        assert top1(tmp_path / "labels", renamed) == (TRUTH, [])


@pytest.mark.parametrize(
    "content",
    [
        table("fname,species"),
        table("fname,species", " "),
        table("fname,species", " ").replace('"', ""),
        table("species,clip"),
        table(",fname,species"),
        table("id,species,fname,notes", ";"),
        table("path,fname,species,copy"),
        table("species,fname,notes", cut=4),
        table("id,fname,species").replace('"id",', ""),
    ],
)
def test_the_only_column_that_can_be_the_label_is_named(tmp_path, content):
    found, (warning,) = top1(tmp_path / "labels", content)
    assert (found, "from the column `species`" in warning) == (TRUTH, True)


def test_columns_without_a_known_name_are_never_dropped_in_silence(tmp_path):
    with pytest.raises(QuantlineError, match="`species` and `fold`"):
        top1(tmp_path / "labels", table("species,clip,fold"))
    found, (warning,) = top1(tmp_path / "labels", table("split,fname,species").partition("\n")[2])
    assert (found, "is ignored" in warning) == (TRUTH, True)


def test_several_columns_can_make_one_label(tmp_path):
    (path := tmp_path / "labels").write_text("file,cat,dog\ne.jpg,0,1\n0.jpg,1,1")
    labels = read_labels(path, ITEMS)
    assert (labels.by_item["fox/e.jpg"].indices, len(labels.notes)) == ([0, 1], 1)
    path.write_text("file,animal,colour\ne.jpg,fox,red")
    assert read_labels(path, ITEMS, joins_words=True).by_item["fox/e.jpg"].text == "fox red"


def test_a_list_of_classes_is_no_table_of_files_with_numbers_for_names(tmp_path):
    content = "id,name,legs\n0,cat,four\n1,fox,four\n2,dog,four"
    assert top1(tmp_path / "labels", content) == (TRUTH, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("cat,2\nfox,2\ndog,1", "the same number"),
        ("cat 0\nfox 1\ndog 1", "the same number"),
        ("7;cat\n7;fox\n5;dog", "the same number"),
        (json.dumps({"cat": 50, "fox": 50, "dog": 50}), "the same number"),
        ("cat,2\nfox,0\ndog,1\nowl,5\nbat,5", "the same number"),
        ("name,count\ncat,2\nfox,2\ndog,1", "`count`"),
        ("name,count\ncat,2\nfox,0\ndog,1", "`count`"),
        ("class num_images\ncat 7\nfox 8\ndog 9", "`num_images`"),
    ],
)
def test_counts_in_a_list_of_classes_are_no_indices(tmp_path, content, cause):
    with pytest.raises(QuantlineError, match=cause):
        top1(tmp_path / "labels", content)
    (listed := tmp_path / "classes.txt").write_text(content)
    with pytest.raises(QuantlineError, match=cause):
        top1(tmp_path / "labels", "\n".join(f"{n},{n[:3]}" for n in NAMES), vocabulary=listed)


def test_names_may_share_a_class(tmp_path):
    path, merged = tmp_path / "labels", [0, 0, 1, 1, 1, 1]
    assert top1(path, "cat 0\nfox 1\ndog 1", classes=2) == (merged, [])
    assert top1(path, "name,index\ncat,0\nfox,1\ndog,1", classes=9) == (merged, [])
    assert top1(path, "version: 1\ncat: 0\nfox: 1\ndog: 2\ndog: 2") == (TRUTH, [])


@pytest.mark.parametrize(
    "content",
    [
        "Pet images\ncat 0\nfox 1\ndog 2",
        "0: cat\n1: fox\n2: dog\nnc: 9\nversion: 1",
        "0,cat\n1,fox\n2,dog\n3,1",
    ],
)
def test_other_numbers_and_titles_leave_the_indices_alone(tmp_path, content):
    assert top1(tmp_path / "labels", content, classes=4) == (TRUTH, [])
