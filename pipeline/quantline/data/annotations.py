"""The true objects in each image, from a COCO JSON file or from YOLO text files."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from quantline.data.decoding import read_rgb
from quantline.data.item_finder import ItemFinder
from quantline.data.listing import is_image
from quantline.data.samples import Item
from quantline.data.strays import files_under
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array
from quantline.text import Text, read_text

_REMEDY = "Set labels to a COCO instances .json file, or to a folder of YOLO .txt files."
_ROW = "Write `class cx cy w h`, or a class and a polygon's x y pairs, as shares of the image."
_NAMES_FILE = "classes.txt"
_OVERHANG = 0.5  # how far a share may lie outside 0–1, as a rotated box's corner does
# COCO numbered 90 categories, and labelled 80 of them.
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


@dataclass(frozen=True)
class Truth:
    """The objects in one image."""

    corners: Array  # [objects, 4]: left, top, right, bottom, as shares of the image
    classes: Array  # in the model's numbering
    crowd: Array
    size: tuple[int, int] | None = None  # width and height, if the file states them


@dataclass(frozen=True)
class Annotations:
    by_item: dict[str, Truth]  # COCO's come in the order of their ids, which breaks ties in mAP
    class_names: dict[int, str]
    notes: list[str]


def read_annotations(
    path: Path | None, items: Sequence[Item], class_count: int | None
) -> Annotations:
    """Read the items' labels from `path`, or from where YOLO's tools keep them if it is None."""
    if path is None:
        result = _read_yolo(_nearby_files(items), items, class_count)
    elif path.is_dir():
        result = _read_yolo(_folder_files(path, items), items, class_count)
    else:
        result = _read_coco(path, items, class_count)
    if all(truth.crowd.all() for truth in result.by_item.values()):
        raise QuantlineError(
            f"The labels give no object in the {len(result.by_item)} image(s) that they cover, "
            "so mAP is undefined. Add images that show labelled objects."
        )
    return result


def _paired(path: Path, names: Sequence[str], items: Sequence[Item]) -> dict[str, int]:
    """Give each item the index of the name that fits it most closely, if any does."""
    finder = ItemFinder(items)
    found = [(match, n) for n, name in enumerate(names) if (match := finder.find(name))]
    if any(match.rank[0] for match, _ in found):  # then train/1.jpg is not val/1.jpg
        found = [pair for pair in found if not pair[0].names_other_folder]
    best: dict[str, tuple[tuple[int, bool], int]] = {}
    for match, index in sorted(found, key=lambda pair: pair[0].rank, reverse=True):
        folder = PurePosixPath(names[index]).parent
        meant = [item for item in match.items if PurePosixPath(item.name).parent == folder]
        item, *others = meant or match.items
        if others:
            raise QuantlineError(
                f"{names[index]} in {shown(path)} could mean {item.name} or {others[0].name}. "
                "Give the labels the same subfolders as the images, or rename one image."
            )
        rank, first = best.setdefault(item.name, (match.rank, index))
        if first != index and rank == match.rank:
            raise QuantlineError(
                f"{shown(path)} has both {names[first]} and {names[index]} for {item.name}. "
                "Keep one, or give the labels the same subfolders as the images."
            )
    return {name: index for name, (_, index) in best.items()}


def _is_label_file(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and path.name.lower() != _NAMES_FILE and path.is_file()


def _folder_files(folder: Path, items: Sequence[Item]) -> dict[str, Path]:
    files = sorted(filter(_is_label_file, files_under(folder)))
    names = [file.relative_to(folder).as_posix() for file in files]
    if not (paired := _paired(folder, names, items)):
        raise QuantlineError(
            f"{shown(folder)} has no label file for any of the {len(items)} image(s), such as "
            f"{items[0].path.stem}.txt for {items[0].name}. {_REMEDY}"
        )
    return {name: files[index] for name, index in paired.items()}


def _twin(folder: Path) -> Path:
    """Follow Ultralytics' layout, in which the innermost `images` becomes `labels`."""
    for parent in (folder, *folder.parents):
        if parent.name.lower() == "images":
            twins = (path for path in parent.parent.glob("*") if path.name.lower() == "labels")
            return max(twins, default=parent.with_name("labels")) / folder.relative_to(parent)
    return folder


def _nearby_files(items: Sequence[Item]) -> dict[str, Path]:
    homes = {item.name: item.path.absolute().parent for item in items}
    twins = {home: _twin(home) for home in set(homes.values())}
    for places in (twins, {home: home for home in twins}):
        listed = {
            home: {file.stem: file for file in sorted(place.glob("*")) if _is_label_file(file)}
            for home, place in places.items()
        }
        files = {item.name: listed[homes[item.name]].get(item.path.stem) for item in items}
        if any(files.values()):
            return {name: file for name, file in files.items() if file}
    raise QuantlineError(
        f"mAP needs labels, and there is no {items[0].path.stem}.txt beside "
        f"{shown(items[0].path)}, nor in a folder `labels` that mirrors `images`. {_REMEDY}"
    )


def _read_yolo(
    files: Mapping[str, Path], items: Sequence[Item], class_count: int | None
) -> Annotations:
    by_item, guessed = {}, list[str]()
    for item in items:
        file = files.get(item.name)
        text = read_text(file, _REMEDY) if file else Text("", [])
        guessed = guessed or text.notes
        rows = [
            _yolo_row(line, f"{shown(file)}:{number}", class_count)
            for number, line in enumerate(text.content.splitlines(), start=1)
            if file and line.strip(" \t\xa0,;") and not line.lstrip().startswith("#")
        ]
        table = np.array(rows, float).reshape(-1, 5)
        by_item[item.name] = Truth(table[:, 1:], table[:, 0].astype(int), np.zeros(len(rows), bool))
    names, notes = _yolo_names(min(files.values()).parent)
    notes += guessed
    if missing := [item.name for item in items if item.name not in files]:
        notes.append(
            f"{len(missing)} of {len(items)} image(s) have no label file, first {missing[0]}. "
            "They count as showing no object."
        )
    return Annotations(by_item, names, notes)


def _yolo_names(folder: Path) -> tuple[dict[int, str], list[str]]:
    for path in (*folder.glob("*"), *folder.parent.glob("*")):
        if path.name.lower() == _NAMES_FILE:
            text = read_text(path, _REMEDY)
            names = filter(None, map(str.strip, text.content.splitlines()))
            return dict(enumerate(names)), text.notes
    return {}, []


def _yolo_row(line: str, origin: str, class_count: int | None) -> list[float]:
    """Return the class and the corners."""
    # If blanks or semicolons separate the numbers, a comma inside one is its decimal mark.
    words = re.sub(r";|,(?!\d)", " ", line).split()
    words = words if len(words) >= 5 else re.findall(r"[^\s,;]+", line)
    numbers = []
    for word in words:
        try:
            numbers.append(float(word.replace(",", ".")))
        except ValueError:
            numbers.append(math.nan)
        if not math.isfinite(numbers[-1]):
            raise QuantlineError(f"{origin}: {word[:40]!r} is not a number. {_ROW}")
    index, *values = numbers or [0]
    if len(values) < 4 or len(values) % 2:
        hint = " A sixth is often a prediction's score." if len(numbers) == 6 else ""
        raise QuantlineError(f"{origin} has {len(numbers)} number(s).{hint} {_ROW}")
    if not index.is_integer() or not 0 <= index < (class_count or 2**31):
        known = f"the model's are 0 to {class_count - 1}" if class_count else "they count from 0"
        raise QuantlineError(
            f"{origin} has the class {index:g}, but {known}. Number the classes as the model does."
        )
    if max(values) > 1 + _OVERHANG:
        raise QuantlineError(
            f"{origin} has the coordinate {max(values):g}, which looks like pixels. "
            "Divide x and w by the image's width, and y and h by its height."
        )
    if min(values) < -_OVERHANG or (len(values) == 4 and min(values[2:]) < 0):
        raise QuantlineError(f"{origin} has the negative value {min(values):g}. {_ROW}")
    if len(values) > 4:
        return [index, min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    x, y, width, height = values
    return [index, x - width / 2, y - height / 2, x + width / 2, y + height / 2]


_Extent = Annotated[FiniteFloat, Field(ge=0)]


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: _Extent | None = None
    height: _Extent | None = None


class _Object(BaseModel):
    id: int | str | None = None
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, _Extent, _Extent]
    iscrowd: bool | None = None
    area: _Extent | None = None  # only checked: any area lies in the range "all"


class _Category(BaseModel):
    id: int
    name: str = ""


class _Instances(BaseModel):
    images: list[_Image]
    annotations: list[_Object]
    categories: list[_Category]


def _instances(path: Path, text: str) -> _Instances:
    try:
        return _Instances.model_validate_json(text)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
        cause = f"{where[1:]}: {first['msg']}" if where else first["msg"]
        raise QuantlineError(
            f"{shown(path)} is not a COCO instances file ({cause}). "
            f"{'Correct that entry. ' if len(first['loc']) > 1 else ''}{_REMEDY}"
        ) from error


def _read_coco(path: Path, items: Sequence[Item], class_count: int | None) -> Annotations:
    text = read_text(path, _REMEDY)
    file = _instances(path, text.content)
    images = sorted(file.images, key=lambda image: (isinstance(image.id, str), image.id))
    if len({str(image.id) for image in images}) < len(images):
        raise QuantlineError(f"{shown(path)} gives two images one id. Give each its own.")
    if not (paired := _paired(path, [image.file_name for image in images], items)):
        raise QuantlineError(
            f"{shown(path)} names none of the {len(items)} image(s), such as {items[0].name}. "
            "Give the file that labels these images."
        )
    class_of, notes = _numbering(path, file, class_count)
    listed = [entry for entry in file.annotations if entry.category_id in class_of]
    objects: dict[str, list[_Object]] = defaultdict(list)
    for entry in listed:
        objects[str(entry.image_id)].append(entry)
    if listed and max(max(entry.bbox) for entry in listed) <= 1:
        raise QuantlineError(
            f"No box in {shown(path)} goes beyond 1, so they look like shares of the image. "
            "Write each bbox in pixels, as [left, top, width, height]."
        )
    by_item = {}
    for item in sorted((i for i in items if i.name in paired), key=lambda i: paired[i.name]):
        image = images[paired[item.name]]
        by_item[item.name] = _coco_truth(path, item, image, objects[str(image.id)], class_of)

    if missing := [item.name for item in items if item.name not in paired]:
        notes.append(
            f"Left out {len(missing)} of {len(items)} image(s) that {shown(path)} does not list, "
            f"first {missing[0]}."
        )
    if unlisted := len(file.annotations) - len(listed):
        notes.append(f"Left out {unlisted} object(s) whose category {shown(path)} does not list.")
    if any(entry.id == 0 for entry in listed):
        notes.append(
            f"An object in {shown(path)} has the id 0. It counts here, but pycocotools takes its "
            "detection for a false one, and may give a lower mAP."
        )
    names = {class_of[c.id]: c.name for c in file.categories if c.name and c.id in class_of}
    return Annotations(by_item, names, text.notes + notes)


def _coco_truth(
    path: Path, item: Item, image: _Image, objects: Sequence[_Object], class_of: Mapping[int, int]
) -> Truth:
    size = (round(image.width), round(image.height)) if image.width and image.height else None
    if not size and not is_image(item.path):
        raise QuantlineError(
            f"{shown(path)} gives no width and height for {image.file_name}, and {item.name} is "
            "no image to take them from. Add them."
        )
    corners = np.array([entry.bbox for entry in objects], float).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    return Truth(
        corners / np.tile(size or read_rgb(item.path).shape[1::-1], 2),
        np.array([class_of[entry.category_id] for entry in objects], int),
        np.array([entry.iscrowd for entry in objects], bool),
        size,
    )


def _numbering(path: Path, file: _Instances, count: int | None) -> tuple[dict[int, int], list[str]]:
    """Map category ids to the model's classes, with a note unless there is only one way."""
    ids = sorted({category.id for category in file.categories})
    if not ids:
        raise QuantlineError(f"{shown(path)} lists no categories. Add each with its id and name.")
    by_position = {category: index for index, category in enumerate(ids)}
    if count == len(ids) or (count is None and ids == list(range(len(ids)))):
        return by_position, []
    if count is None:
        class_of, rule = by_position, "in the order of their ids"
    elif count == len(ids) - 1 and all(entry.category_id != ids[0] for entry in file.annotations):
        # Roboflow puts a parent of all categories first.
        class_of = {category: index for index, category in enumerate(ids[1:])}
        rule = f"in the order of their ids, without the unused id {ids[0]}"
    elif count == len(_COCO_IDS) and set(ids) < set(_COCO_IDS):
        class_of = {category: _COCO_IDS.index(category) for category in ids}
        rule = "by their places among COCO's 80"
    elif ids[0] >= 0 and ids[-1] < count:
        class_of, rule = {category: category for category in ids}, "by their ids as they are"
    elif ids[0] >= 1 and ids[-1] == count:
        class_of, rule = {category: category - 1 for category in ids}, "by their ids less 1"
    else:
        raise QuantlineError(
            f"{shown(path)} has {len(ids)} categories with ids from {ids[0]} to {ids[-1]}, but the "
            f"model has {count} classes. List exactly the model's classes, or use its class "
            "indices as ids."
        )
    last = max(class_of)
    return class_of, [
        f"The model has {count or 'an unknown number of'} classes and {shown(path)} has "
        f"{len(ids)} categories. They are numbered {rule}, so id {last} is class {class_of[last]}."
    ]
