"""Labels from a file, from the names of class folders, or from a column beside sentences."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from quantline.data.samples import Item
from quantline.data.sentences import Sentence
from quantline.errors import QuantlineError
from quantline.files import decode_text, shown, unreadable

# Spreadsheets write 3,0 and numpy.savetxt writes 3.000e+00.
_NUMBER = re.compile(r"[-+]?\d+(\.\d*|,0{1,2})?(e[-+]?\d+)?", re.IGNORECASE)
_FILE_HEADERS = re.compile(r"(image|img|file|sample)?[ _-]?(path|name|file|filename|id)?")
_LABEL_HEADERS = re.compile(r"(label|class|target|category)s?[ _-]?(index|idx|id)?")
_DELIMITERS = "\t;,|"


@dataclass(frozen=True)
class Label:
    words: tuple[str, ...]
    origin: str  # for messages

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def indices(self) -> list[int] | None:
        """The class indices, or None unless the label is made of whole numbers."""
        words = self.text.split()
        if not words or not all(map(_NUMBER.fullmatch, words)):
            return None
        values = [float(word.replace(",", ".")) for word in words]
        return list(map(int, values)) if all(map(float.is_integer, values)) else None


@dataclass(frozen=True)
class Labels:
    by_item: dict[str, Label] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)  # in order, if they give the labels
    from_folders: bool = False


def folder_labels(items: Sequence[Item]) -> Labels:
    """Label each item by its first subfolder, if all lie in one."""
    if not all("/" in item.name for item in items):
        return Labels()
    folder_of = {item.name: item.name.partition("/")[0] for item in items}
    by_item = {name: Label((folder,), f"folder {folder}") for name, folder in folder_of.items()}
    return Labels(by_item, sorted(set(folder_of.values())), from_folders=True)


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


def read_labels(path: Path, items: Sequence[Item]) -> Labels:
    lines = [line.strip() for line in _text(path).splitlines()]
    by_item = _assign(list(_matches(path, lines, ItemFinder(items))))
    if by_item:
        return Labels(by_item)
    if listed := _listed_classes(path, lines, folder_labels(items)):
        return listed
    message = (
        f"{shown(path)} names none of the {len(items)} file(s) in data_dir. Write a file and its "
        f"class index on each line, as in `{items[0].name} 3`."
    )
    raise QuantlineError(" ".join([message, *loose_files(items)]))


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error, "Give a text file of `file label` lines.") from error
    if (text := decode_text(content, "cp1252")) is None:
        raise QuantlineError(f"{shown(path)} is not text. Save it as UTF-8.")
    return text.replace("\0", "").rstrip("\x1a")


def _parts(name: str) -> list[str]:
    """Split a path into its parts, from the file's name outwards."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFKC", name.strip(" \xa0\"'")))
    return [part for part in reversed(parts) if part not in ("", ".", "..")]


@dataclass(frozen=True)
class _Match:
    items: list[Item]  # more than one is ambiguous
    rank: tuple[int, bool]  # the folders shared; whether suffix and letter case are exact
    names_other_folder: bool


class ItemFinder:
    """An index of items by name. `cat.jpg` and `cat` also mean `cat.bin` and `cat.jpg.npy`."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._by_name: dict[str, list[tuple[Item, list[str]]]] = defaultdict(list)
        for item in items:
            parts = _parts(item.path.absolute().as_posix())
            for key in {parts[0].casefold(), Path(parts[0]).stem.casefold()}:
                self._by_name[key].append((item, parts))

    def find(self, name: str) -> _Match | None:
        if not (parts := _parts(name)):
            return None
        key = parts[0].casefold()
        stem = re.sub(r"\.[a-z]\w{0,7}$", "", key)
        ranked: dict[tuple[int, bool], list[Item]] = defaultdict(list)
        for item, own in self._by_name.get(key) or self._by_name.get(stem) or []:
            agree = [a == b for a, b in zip(parts[1:], own[1:], strict=False)]
            ranked[[*agree, False].index(False), own[0] == parts[0]].append(item)
        if not ranked:
            return None
        best = max(ranked)
        return _Match(ranked[best], best, len(parts) > 1 and not best[0])


def _tables(line: str) -> Iterator[list[str]]:
    """Yield the line's cells under each delimiter that it might use."""
    for delimiter in _DELIMITERS:
        if delimiter in line:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                yield [cell.strip() for cell in cells]


def _header(line: str) -> tuple[int, int] | None:
    """Return the columns of the file and of the label, if the line names them."""
    for cells in _tables(line.lower()):
        files = [n for n, cell in enumerate(cells) if cell and _FILE_HEADERS.fullmatch(cell)]
        labels = [n for n, cell in enumerate(cells) if _LABEL_HEADERS.fullmatch(cell)]
        if files and len(labels) == 1:
            return min(files, key=lambda n: cells[n].endswith("id")), labels[0]
    return None


def _readings(line: str, header: tuple[int, int] | None) -> Iterator[tuple[str, list[str]]]:
    """Yield the ways to cut a line into a file's name and its label, the likeliest first."""
    for cells in _tables(line):
        if header and max(header) < len(cells):
            yield cells[header[0]], [cells[header[1]]]
        cells = [cell for cell in cells if cell]
        # A bare number after the first cell is a label, even if some file has it for a stem.
        named = [n for n, cell in enumerate(cells) if re.search(r"\.[A-Za-z]\w*$", cell)]
        for column in named[:1] or [0][: len(cells)]:
            yield cells[column], cells[column + 1 :] or cells[:column]
    if found := re.fullmatch(r"(.+?\.[A-Za-z]\w*[\"']?)[\s,;:]+(\S.*)", line):
        yield found[1], [found[2]]
    elif found := re.fullmatch(r"([-+]?\d+)\s+(.+\.[A-Za-z]\w*)", line):
        yield found[2], [found[1]]
        return
    for gap in reversed(list(re.finditer(r"\s+", line))):
        name, rest = line[: gap.start()], line[gap.end() :]
        if Label((rest,), "").indices:
            yield name, [rest]


def _matches(
    path: Path, lines: Sequence[str], finder: ItemFinder
) -> Iterator[tuple[_Match, Label]]:
    header = None
    for number, line in enumerate(lines, start=1):
        for name, words in _readings(line, header):
            if any(words) and (match := finder.find(name)):
                yield match, Label(tuple(words), f"{shown(path)}:{number}")
                break
        else:
            header = header or _header(line)


def _assign(matches: Sequence[tuple[_Match, Label]]) -> dict[str, Label]:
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


def _listed_classes(path: Path, lines: Sequence[str], folders: Labels) -> Labels | None:
    """Label items from a file that lists the model's classes in order, by folder name."""
    index_of: dict[str, int] = {}
    for index, line in enumerate(filter(None, lines)):
        index_of.setdefault(re.split(r"[\s,]", line)[0], index)
        index_of[line] = index
    by_item = {
        name: Label((str(index_of[label.text]),), f"{shown(path)}, class {label.text}")
        for name, label in folders.by_item.items()
        if label.text in index_of
    }
    return Labels(by_item, from_folders=True) if by_item else None
