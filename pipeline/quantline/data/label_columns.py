"""A table of labels whose header gives none of its columns a label's name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from quantline.data.item_finder import ItemFinder, Match
from quantline.data.label_lines import (
    DELIMITERS,
    FILE_HEADER,
    SUFFIX,
    Label,
    cells_of,
    is_label_header,
    labelled_files,
    plain_name,
    whole_numbers,
)

_COUNTER_HEADER = re.compile(r"(row|line|seq|sample|image|img|file)?(id|idx|index|no|nr|num)?")
_LEAST_TO_COUNT = 5  # rows; fewer labels may well rise by chance
_RENAME = "Rename the column that holds the label to `label`."


@dataclass(frozen=True)
class Reading:
    matches: list[tuple[Match, Label]]
    notes: list[str]
    doubt: str = ""  # why the labels cannot be used


@dataclass(frozen=True)
class _Table:
    number: int  # of the header's line
    delimiter: str
    titles: list[str]
    file: int  # the column


def read_table(name: str, lines: Sequence[str], finder: ItemFinder, joins_words: bool) -> Reading:
    """Label the files that the lines name. With `joins_words`, a label may span any columns."""
    table = _unnamed_table(lines, finder)
    rows = list(_rows(table, lines, finder)) if table else []
    if not (table and rows and (columns := _candidates(table, [row for *_, row in rows], finder))):
        return Reading(*labelled_files(name, lines, finder))
    listed = " and ".join(f"`{table.titles[n] or n + 1}`" for n in columns)
    cause = f"{name}:{table.number} names no column `label`"
    if len(columns) == 1:
        note = (
            f"{cause}, so the labels are taken from the column {listed}. "
            "If that is right, rename it `label`."
        )
        if len(table.titles) == 2 and '"' not in lines[table.number - 1]:
            # Without quotes, a name or a transcript may hold the delimiter.
            return Reading(labelled_files(name, lines, finder)[0], [note])
        cells = ((match, row[columns[0]], number) for number, match, row in rows)
        return Reading([(m, Label((c,), f"{name}:{n}")) for m, c, n in cells if c], [note])
    # A batch, a model with many yes-or-no scores and a user's metric take several values.
    are_numbers = all(whole_numbers(row[n]) for *_, row in rows for n in columns)
    if columns[0] > table.file and (are_numbers or joins_words):
        note = f"{cause}, so a label is all of {listed}. If it is one of them, rename that `label`."
        return Reading(labelled_files(name, lines, finder)[0], [note])
    doubt = f"{cause}, and each of {listed} could hold the label. {_RENAME}"
    return Reading([(match, Label((), name)) for _, match, _ in rows], [], doubt)


def _unnamed_table(lines: Sequence[str], finder: ItemFinder) -> _Table | None:
    """Find the header nearest above the first row, unless it names the label's column."""
    start, delimiter, titles = 0, ",", list[str]()
    for number, line in enumerate(lines, start=1):
        cells = cells_of(line, delimiter)
        if titles and len(cells) == len(titles) + 1 and cells[0].isdecimal():
            file = _file_column(titles, cells[1:], finder)
            if file is not None and _names_file(titles[file]):
                titles = ["", *titles]  # R's header skips the rows' numbers
        file = _file_column(titles, cells, finder) if len(cells) >= len(titles) else None
        if file is not None:
            is_named = any(map(is_label_header, titles))
            return None if is_named else _Table(start, delimiter, titles, file)
        own = next((d for d in DELIMITERS if d in line.strip(d)), " ")
        cells = cells_of(line.lstrip("# "), own)
        if any(SUFFIX.search(cell) and finder.find(cell) for cell in cells):
            return None
        is_data = any(whole_numbers(cell) or SUFFIX.search(cell) for cell in cells)
        # Without a suffix, a row for a file that is not in the data looks like a header.
        is_row = (own, len(cells)) == (delimiter, len(titles)) and any(map(_names_file, titles))
        is_remark = (own == " " or line.startswith("#")) and not any(map(_names_file, cells))
        if sum(map(bool, cells)) > 1 and not (is_data or is_remark):
            if is_row and (_names_both(titles) or not any(map(_names_file, cells))):
                continue
            start, delimiter, titles = number, own, cells
    return None


def _names_file(title: str) -> bool:
    return bool(FILE_HEADER.fullmatch(plain_name(title))) and not re.search(r"\d", title)


def _names_both(titles: Sequence[str]) -> bool:
    return any(map(is_label_header, titles)) and any(map(_names_file, titles))


def _file_column(titles: Sequence[str], cells: Sequence[str], finder: ItemFinder) -> int | None:
    """Without a suffix, only a column's title tells a file from a number or a class."""
    with_suffix = [n for n, cell in enumerate(cells) if SUFFIX.search(cell)]
    titled = [n for n, title in enumerate(titles) if _names_file(title)]
    titled = [n for n in titled if plain_name(titles[n])[-2:] != "id"] or titled
    found = (n for n in with_suffix or titled if n < len(titles) and finder.find(cells[n]))
    return next(found, None)


def _rows(
    table: _Table, lines: Sequence[str], finder: ItemFinder
) -> Iterator[tuple[int, Match, list[str]]]:
    width = len(table.titles)
    for number, line in enumerate(lines[table.number :], start=table.number + 1):
        cells = cells_of(line, table.delimiter) + [""] * width
        match = finder.find(cells[table.file])
        if match and not (line.startswith("#") and "#" not in match.items[0].name):
            last = " ".join(filter(None, cells[width - 1 :]))  # a transcript may hold delimiters
            yield number, match, [*cells[: width - 1], last]


def _candidates(table: _Table, rows: Sequence[list[str]], finder: ItemFinder) -> list[int]:
    """Return the columns that could hold the label, less any copies and counts of the rows."""
    columns: dict[tuple[str, ...], int] = {}
    for n, cells in enumerate(zip(*rows, strict=True)):
        are_files = all(SUFFIX.search(cell) and finder.find(cell) for cell in cells)
        if n != table.file and any(cells) and not are_files:
            columns.setdefault(cells, n)
    others = [
        n for cells, n in columns.items() if n > table.file or not _counts(table.titles[n], cells)
    ]
    return others or list(columns.values())


def _counts(title: str, cells: Sequence[str]) -> bool:
    numbers = whole_numbers(" ".join(cells)) or []
    rises = len(numbers) == len(cells) and all(a < b for a, b in pairwise(numbers))
    is_titled = _COUNTER_HEADER.fullmatch(plain_name(title).removeprefix("unnamed0"))
    return rises and (bool(is_titled) or len(cells) >= _LEAST_TO_COUNT)
