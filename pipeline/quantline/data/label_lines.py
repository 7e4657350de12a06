"""Cutting the lines of a label file into the names of files and their labels."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from quantline.data.item_finder import ItemFinder, Match
from quantline.errors import QuantlineError

# Spreadsheets write 3,0 and numpy.savetxt writes 3.000e+00.
_NUMBER = re.compile(r"[-+]?\d+(\.\d*|,0{1,2})?(e[-+]?\d+)?", re.IGNORECASE)
FILE_HEADER = re.compile(r".*(file|path|fname|image|img|sample|photo|picture).*|name|id")
_LABEL_HEADER = re.compile(
    r"(true|gt|image|img)?(label|class|classes|target|category|y|gt|groundtruth|truth)s?"
    r"(index|idx|id|no|num|number|name|true)?"
)
SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
DELIMITERS = "\t;,|"
_ADD_HEADER = "Add a header that names one column `file` and one `label`."


@dataclass(frozen=True)
class Label:
    words: tuple[str, ...]
    origin: str  # for messages

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def indices(self) -> list[int] | None:
        return whole_numbers(self.text)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    names: list[str]
    labels: list[int]  # the columns
    names_files: bool  # if not, it may be a title such as `Labels, second try`


def whole_numbers(text: str) -> list[int] | None:
    """Return the numbers in a text, or None unless it is made of whole numbers."""
    words = text.split()
    if not words or not all(map(_NUMBER.fullmatch, words)):
        return None
    values = [float(word.replace(",", ".")) for word in words]
    return list(map(int, values)) if all(map(float.is_integer, values)) else None


def lines_of(text: str) -> list[str]:
    """Return a file's lines. The entries of a JSON list or map become lines of cells."""
    try:
        content = json.loads(text) if text.lstrip().startswith(("[", "{")) else None
    except (ValueError, RecursionError):
        content = None
    if isinstance(content, dict):
        classes = content.get("id2label")  # as in a Hugging Face config
        pairs = (classes if isinstance(classes, dict) else content).items()
        content = [[key, *(value if isinstance(value, list) else [value])] for key, value in pairs]
    if content is None:
        return [line.strip(" \xa0") for line in text.split("\n")]
    return ["\t".join(map(str, row if isinstance(row, list) else [row])) for row in content]


def plain_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def is_label_header(cell: str) -> bool:
    return bool(_LABEL_HEADER.fullmatch(plain_name(cell)))


def labelled_files(
    name: str, lines: Sequence[str], finder: ItemFinder
) -> tuple[list[tuple[Match, Label]], list[str]]:
    """Return the items and the label of each line that names some, and notes on any guess."""
    found, header = list[tuple[Match, Label]](), None
    row_numbers: list[tuple[str, int]] = []  # what stands before a file whose label follows it
    ignored: list[str] = []  # the lines with any other cell there
    for number, line in enumerate(lines, start=1):
        origin = f"{name}:{number}"
        if not found and (named := _header(line, finder)):
            header = named
            continue
        for file, words, before in _readings(line, header, origin):
            if not (match := finder.find(file)):
                continue
            is_comment = line.startswith("#") and "#" not in match.items[0].name
            if any(words) and not is_comment:
                found.append((match, Label(tuple(words), origin)))
                row_numbers += [(origin, n) for cell in before for n in whole_numbers(cell) or ()]
                ignored += [origin for cell in before if not whole_numbers(cell)]
            break
    if any(first >= second for (_, first), (_, second) in pairwise(row_numbers)):
        raise QuantlineError(
            f"{row_numbers[0][0]} has a number before the file's name and a cell after it, and "
            f"either could be the label. {_ADD_HEADER}"
        )
    notes = [
        f"The labels are taken from after the files' names, and the number before, as at {origin}, "
        f"is taken to count the rows. {_ADD_HEADER}"
        for origin, _ in row_numbers[:1]
    ]
    return found, notes or [
        f"The labels are taken from after the files' names, and what stands before, as at "
        f"{origin}, is ignored. {_ADD_HEADER}"
        for origin in ignored[:1]
    ]


def cells_of(line: str, delimiter: str) -> list[str]:
    line = " ".join(line.split()) if delimiter == " " else line
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return [cell.strip() for cell in cells]
    return []


def _header(line: str, finder: ItemFinder) -> _Header | None:
    """Return the columns, if the line names that of the label beside others."""
    line = line.lstrip("# ")
    for delimiter in [d for d in DELIMITERS if d in line.strip(d)] or [" "]:
        cells = cells_of(line, delimiter)
        names = list(map(plain_name, cells))
        labels = [n for n, cell in enumerate(cells) if is_label_header(cell)]
        others = [name for n, name in enumerate(names) if name and n not in labels]
        names_files = any(map(FILE_HEADER.fullmatch, others))
        is_data = any(SUFFIX.search(cell) and finder.find(cell) for cell in cells)
        if labels and others and (names_files or delimiter != " ") and not is_data:
            return _Header(delimiter, names, labels, names_files)
    return None


def _by_header(cells: list[str], header: _Header, origin: str) -> tuple[str, list[str], list[str]]:
    others = [n for n, cell in enumerate(cells) if cell and n not in header.labels]
    named = [n for n in others if FILE_HEADER.fullmatch(header.names[n])]
    file = min(
        others,
        key=lambda n: (not SUFFIX.search(cells[n]), n not in named, header.names[n][-2:] == "id"),
        default=None,
    )
    # Beside a class's name, its index is the label.
    given = [cells[n] for n in header.labels if cells[n]]
    labels = [cell for cell in given if whole_numbers(cell)] or given
    if len({str(whole_numbers(cell) or cell) for cell in labels}) > 1:
        listed = " and ".join(header.names[n] for n in header.labels)
        raise QuantlineError(
            f"{origin}: the columns {listed} differ, and each could hold the label. Rename all "
            "but one, as to `other`."
        )
    return "" if file is None else cells[file], labels[:1], []


def _readings(
    line: str, header: _Header | None, origin: str
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield the ways to cut a line, likeliest first: a file, its label, and any cells before."""
    if header and len(cells := cells_of(line, header.delimiter)) > 1:
        width = len(header.names)
        with_suffix = {n for n, cell in enumerate(cells) if SUFFIX.search(cell)}
        is_title = with_suffix and with_suffix <= set(header.labels) and not header.names_files
        if not (is_title or any(cells[width:])):
            yield _by_header((cells + [""] * width)[:width], header, origin)
            if header.delimiter != " ":
                return
        elif len(cells) == width + 1 and 0 not in with_suffix:
            yield _by_header(cells[1:], header, origin)  # R's header skips the rows' numbers
    for delimiter in filter(line.__contains__, DELIMITERS):
        cells = list(filter(None, cells_of(line, delimiter)))
        # A bare number after the first cell is a label, even if some file has it for a stem.
        named = [n for n, cell in enumerate(cells) if SUFFIX.search(cell)]
        for column in (named[:1] or [0]) if len(cells) > 1 else ():
            before, after = cells[:column], cells[column + 1 :]
            yield (cells[column], after, before) if after else (cells[column], before, [])
    line = line.strip().rstrip(DELIMITERS)
    if found := re.fullmatch(r"(.+?\.[A-Za-z]\w*[\"']?)[\s,;:=]+(\S.*)", line):
        yield found[1], [found[2]], []
    elif found := re.fullmatch(r"([-+]?\d+)\s+(.+\.[A-Za-z]\w*)", line):
        yield found[2], [found[1]], []
        return
    for gap in reversed(list(re.finditer(r"\s+", line))):
        if whole_numbers(rest := line[gap.end() :]):
            yield line[: gap.start()], [rest], []
