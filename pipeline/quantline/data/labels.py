"""Labels from a file, from the names of class folders, or from a column beside sentences."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantline.data.class_list import ClassList
from quantline.data.item_finder import ItemFinder, Match
from quantline.data.label_columns import read_table
from quantline.data.label_lines import Label as Label
from quantline.data.label_lines import is_label_header, lines_of, whole_numbers
from quantline.data.numpy_files import NumpyFiles
from quantline.data.samples import Item
from quantline.data.sentences import Sentence
from quantline.data.strays import NUMPY_SUFFIXES
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.text import read_text

_REMEDY = "Give a text file of `file label` lines."


@dataclass(frozen=True)
class Labels:
    by_item: dict[str, Label] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)  # in order, if they give the labels
    from_folders: bool = False
    class_list: ClassList | None = None  # if that numbers the folders
    notes: list[str] = field(default_factory=list)

    def for_classes(self, count: int | None) -> tuple["Labels", list[str]]:
        """Number the folders by the list, where the model's count of classes shows its titles."""
        if not (listed := self.class_list):
            return self, []
        index_of, notes = listed.indices(set(map(_folder, self.by_item)), count)
        by_item = {
            name: Label((str(index_of[folder]),), f"{listed.name}, class {folder}")
            for name in self.by_item
            if (folder := _folder(name)) in index_of
        }
        return replace(self, by_item=by_item), notes


def _folder(name: str) -> str:
    return name.partition("/")[0]


def _as_python_sorts(folder: str) -> str:
    """Undo `printable`, so that the order is that of the script that trained the model."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), folder)


def folder_labels(items: Sequence[Item]) -> Labels:
    """Label each item by its first subfolder, if all lie in one."""
    if not all("/" in item.name for item in items):
        return Labels()
    folder_of = {item.name: _folder(item.name) for item in items}
    by_item = {name: Label((folder,), f"folder {folder}") for name, folder in folder_of.items()}
    return Labels(by_item, sorted(set(folder_of.values()), key=_as_python_sorts), from_folders=True)


def column_labels(sentences: Mapping[str, Sentence]) -> Labels:
    """Label each item, given by name, whose sentence has a label beside it."""
    return Labels(
        {name: Label((s.label,), shown(s.place)) for name, s in sentences.items() if s.label}
    )


def loose_files(items: Sequence[Item]) -> list[str]:
    """Return a note if files that lie beside the subfolders keep those from giving labels."""
    loose = [item for item in items if "/" not in item.name]
    if len(loose) in (0, len(items)):
        return []
    return [
        f"The subfolders are not taken for classes, as {len(loose)} file(s) lie beside them, "
        f"first {shown(loose[0].path)}. If they are classes, move each such file into one, or away."
    ]


def read_labels(path: Path, items: Sequence[Item], joins_words: bool = False) -> Labels:
    """With `joins_words`, all the cells after a file's name may make up its label."""
    name, rows = shown(path), _rows_of_files(items)
    if path.suffix.lower() in NUMPY_SUFFIXES and path.is_file():
        array = NumpyFiles("labels", lambda sizes: len(sizes) == 1).whole(path)
        return Labels(_in_order([Label((str(value),), name) for value in array.flat], rows, name))
    text = read_text(path, _REMEDY)
    lines = lines_of(text.content)
    table = read_table(name, lines, ItemFinder(list(rows)), joins_words)
    matches = table.matches
    # In `0,cat`, the index of a class may be the stem of a file as well.
    is_doubtful = len(matches) < len(rows) and not any(match.rank[1] for match, _ in matches)
    folders = folder_labels(items)
    if folders.by_item and is_doubtful:
        listed = Labels(folders.by_item, [], True, ClassList(name, lines), text.notes)
        try:
            listed = listed.for_classes(None)[0]
        except QuantlineError:
            if not matches:
                raise
        else:
            if len(listed.by_item) > len(matches):
                return listed
    if table.doubt:
        raise QuantlineError(table.doubt)
    if by_file := _assign(matches):
        by_item: dict[str, Label] = {}
        for file in rows:
            by_item |= _shared(by_file[file.name], file, rows) if file.name in by_file else {}
        return Labels(by_item, notes=text.notes + table.notes)
    if len(rows) < len(items):
        return Labels(_in_order(_column(lines, name), rows, name), notes=text.notes)
    message = (
        f"{name} names none of the {len(items)} file(s) in data_dir beside a label. Write a file "
        f"and its class index on each line, as in `{items[0].name} 3`."
    )
    raise QuantlineError(" ".join([message, *loose_files(items), *text.notes]))


def _rows_of_files(items: Sequence[Item]) -> dict[Item, list[Item]]:
    """Return each file, as an item, with the items that it holds: several, if it is a stack."""
    rows: dict[Item, list[Item]] = defaultdict(list)
    for item in items:
        is_row = bool(re.search(r":\d+$", item.name)) and ":" not in item.path.suffix
        rows[replace(item, name=item.name.rpartition(":")[0]) if is_row else item].append(item)
    return rows


def _column(lines: Sequence[str], name: str) -> list[Label]:
    """Read labels that stand alone on their lines, below any titles and a header."""
    cells = ((number, line.strip(' \t,;|"')) for number, line in enumerate(lines, 1))
    labels = [Label((cell,), f"{name}:{n}") for n, cell in cells if cell and cell[0] != "#"]
    starts = (
        n + is_label_header(label.text)
        for n, label in enumerate(labels)
        if label.indices or is_label_header(label.text)
    )
    return labels[next(starts, 0) :]


def _in_order(labels: list[Label], rows: Mapping[Item, list[Item]], name: str) -> dict[str, Label]:
    (file, items), *others = rows.items()
    if others:
        raise QuantlineError(
            f"{name} names no files, so its order counts only if data_dir holds one stacked "
            f"file. Write each file and its labels on a line, as in `{file.name} 3`."
        )
    if len(labels) != len(items):
        raise QuantlineError(
            f"{name} has {len(labels)} label(s), and {file.name} has {len(items)} sample(s). "
            "Give one label for each, in the same order, and nothing else."
        )
    return {item.name: label for item, label in zip(items, labels, strict=True)}


def _shared(label: Label, file: Item, rows: Mapping[Item, list[Item]]) -> dict[str, Label]:
    """Deal a stacked file's class indices out to its rows. One label is that of them all."""
    items, indices = rows[file], whole_numbers(label.text) or []
    if len(items) == 1 or len(indices) <= 1:
        return dict.fromkeys((item.name for item in items), label)
    each, rest = divmod(len(indices), len(items))
    if rest:
        raise QuantlineError(
            f"{label.origin} gives {file.name} {len(indices)} labels, but it holds {len(items)} "
            "samples. Write one class index for each."
        )
    return {
        item.name: Label(tuple(map(str, indices[n * each : (n + 1) * each])), label.origin)
        for n, item in enumerate(items)
    }


def _assign(matches: Sequence[tuple[Match, Label]]) -> dict[str, Label]:
    """Give each item the label of the line that names it most closely."""
    if any(match.rank[0] for match, _ in matches):  # then train/1.jpg is not val/1.jpg
        matches = [pair for pair in matches if not pair[0].names_other_folder]
    best: dict[str, tuple[tuple[int, bool], Label]] = {}
    for match, label in sorted(matches, key=lambda pair: pair[0].rank, reverse=True):
        item, rank = match.items[0], match.rank
        if len(match.items) > 1:
            raise QuantlineError(
                f"{label.origin} could mean {item.name} or {match.items[1].name}. "
                "Write the file's subfolder and suffix too."
            )
        first_rank, first = best.setdefault(item.name, (rank, label))
        if first_rank == rank and (first.indices or first.text) != (label.indices or label.text):
            raise QuantlineError(
                f"{item.name} has the label {first.text} at {first.origin}, and {label.text} at "
                f"{label.origin}. Keep one, or write each file's folder before its name."
            )
    return {name: label for name, (_, label) in best.items()}
