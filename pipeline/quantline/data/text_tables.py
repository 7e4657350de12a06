"""Finding the rows of a delimited file, and the columns that hold its sentences and labels."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantline.errors import QuantlineError
from quantline.files import shown

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_DELIMITERS = "\t,;|"
_PAIRS = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "text", "question")),
    *((f"{name}a", f"{name}b") for name in ("sentence", "text")),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    *((a, b) for a in ("question", "query") for b in ("sentence", "context", "passage")),
)
# A name of the first group wins over any of the second.
_TEXT_NAMES = (
    ("text", "sentence", "texts", "sentences"),
    ("content", "review", "comment", "tweet", "message", "question", "query", "prompt", "caption"),
)
_LABEL_NAMES = ("label", "labels")
_KNOWN = {name for names in (*_PAIRS, *_TEXT_NAMES, _LABEL_NAMES) for name in names}
_TITLE_ROWS = 10  # the most that may stand above a header
_NAME_WORDS = 4  # a cell with more is a sentence, so its row is no header
_MOST = 0.8  # of the rows; the rest may be titles and totals


@dataclass(frozen=True)
class Table:
    header: list[str]  # empty if there is none
    rows: list[Row]


@dataclass(frozen=True)
class Columns:
    texts: list[int]  # two for sentence pairs
    label: int | None
    is_guess: bool


def has_tabbed_header(text: str) -> bool:
    """Tell a spreadsheet's "Unicode text" from one sentence a line."""
    cells = text.lstrip().partition("\n")[0].split("\t")
    return len(cells) > 1 and _known_names(cells) > 0


def read_table(text: str, path: Path) -> Table:
    delimiter, header_line = _headed(text) or (_steady_delimiter(text), None)
    rows = _rows(text, delimiter, path)
    if header_line is None:
        header, rows = _split_unknown_header(rows)
    else:
        header = next((cells for line, cells in rows if line == header_line), [])
        rows = [(line, cells) for line, cells in rows if line > header_line and cells != header]
    width = len(header) or _usual_width(rows)
    for line, cells in rows:
        if any(cells[width:]):
            raise QuantlineError(
                f"{shown(path)}:{line} has {len(cells)} cells, where the table has {width}. "
                f"Put double quotes around a sentence that holds {delimiter!r}."
            )
    return Table(header, [(line, (cells + [""] * width)[:width]) for line, cells in rows])


def find_columns(table: Table, path: Path) -> Columns:
    names = list(map(_plain, table.header))
    label = next((names.index(name) for name in _LABEL_NAMES if name in names), None)
    for pair in _PAIRS:
        if all(names.count(name) == 1 for name in pair):
            return Columns(list(map(names.index, pair)), label, is_guess=False)
    named = ([n for n, name in enumerate(names) if name in group] for group in _TEXT_NAMES)
    by_name = next(filter(None, named), [])
    found = by_name or [n for n in _prose_columns(table.rows) if n != label]
    if len(found) == 1:
        return Columns(found, label, is_guess=not by_name)
    listed = ", ".join(column_name(table, n) for n in found or range(len(table.rows[0][1])))
    cause = "several columns that could hold" if found else "no column that plainly holds"
    raise QuantlineError(
        f"{shown(path)} has {cause} the sentences: {listed}. Name one of them `text` in a header; "
        "for pairs, name two `text` and `text_pair`."
    )


def column_name(table: Table, column: int) -> str:
    is_named = table.header and table.header[column]
    return repr(table.header[column]) if is_named else f"column {column + 1}"


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _known_names(cells: Sequence[str]) -> int:
    if any(len(cell.split()) > _NAME_WORDS for cell in cells):
        return 0
    return sum(_plain(cell) in _KNOWN for cell in cells)


def _cells(line: str, delimiter: str) -> list[str]:
    """Cut one line roughly, which is enough to judge a delimiter by."""
    return re.sub(r'"[^"]*"', lambda quoted: quoted[0].replace(delimiter, ""), line).split(
        delimiter
    )


def _headed(text: str) -> tuple[str, int] | None:
    """Return the delimiter and the number of the line that has the most column names we know."""
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if _plain(line)]
    scores = {
        (delimiter, number): (_known_names(cells), len(cells))
        for number, line in lines[: _TITLE_ROWS + 1]
        for delimiter in _DELIMITERS
        if (cells := _cells(line, delimiter))
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best][0] else None


def _steady_delimiter(text: str) -> str:
    """Return the delimiter that cuts most lines alike. With none, a tab leaves them whole."""
    lines = list(filter(_plain, text.split("\n")))
    for delimiter in _DELIMITERS if lines else ():
        ((width, count),) = Counter(len(_cells(line, delimiter)) for line in lines).most_common(1)
        if width > 1 and count >= _MOST * len(lines):
            return delimiter
    return "\t"


def _rows(text: str, delimiter: str, path: Path) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = list[Row](), 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if delimiter != "\t":
            raise QuantlineError(
                f"{shown(path)}:{line} is not valid CSV ({error}). Put double quotes around the "
                "cell, and double those inside it."
            ) from error
        # Many TSV files, such as GLUE's, give quotes no meaning.
        rows = [(n, whole.split("\t")) for n, whole in enumerate(text.split("\n"), 1)]
    stripped = ((line, [cell.strip() for cell in cells]) for line, cells in rows)
    return [(line, cells) for line, cells in stripped if any(cells)]


def _usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0


def _split_unknown_header(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Drop titles, and take the first row for a header if it lacks the prose of those below."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    rows = rows[next((n for n, count in enumerate(filled[:_TITLE_ROWS]) if count > 1), 0) :]
    if len(rows) > 1 and not any(map(_is_prose, rows[0][1])):
        return rows[0][1], rows[1:]
    return [], rows


def _prose_columns(rows: Sequence[Row]) -> list[int]:
    columns = list(zip(*(cells for _, cells in rows), strict=True))
    if len(columns) == 1 and any(map(str.isalpha, "".join(columns[0]))):
        return [0]
    return [n for n, cells in enumerate(columns) if 2 * sum(map(_is_prose, cells)) > len(cells)]


def _is_prose(cell: str) -> bool:
    """Tell several words, or a run of Thai or East Asian script, from a name, number or date."""
    return bool(re.search(r"[^\W\d]\S*\s+[^\W\d]|[\u0e00-\u0e7f\u3040-\u9fff]{5}", cell))
