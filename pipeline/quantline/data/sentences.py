"""Sentences from a .txt, .csv, .tsv or .jsonl file.

A sentence stands among sample files as its *place*: a path such as `sentences.txt:12`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantline.data.text_tables import (
    Table,
    column_name,
    find_columns,
    has_tabbed_header,
    read_table,
)
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.text import read_text

TEXT_SUFFIXES = frozenset({".txt", ".csv", ".tsv", ".jsonl"})


@dataclass(frozen=True)
class Sentence:
    file: Path
    line: int
    parts: tuple[str, ...]  # two for a pair
    label: str = ""

    @property
    def place(self) -> Path:
        return self.file.with_name(f"{self.file.name}:{self.line}")

    @property
    def text(self) -> str:
        return " | ".join(self.parts)


def is_text(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES


def is_place(path: Path) -> bool:
    suffix, _, line = path.suffix.lower().partition(":")
    return suffix in TEXT_SUFFIXES and line.isdecimal()


def sentences_at(places: Sequence[Path]) -> dict[Path, Sentence]:
    files = dict.fromkeys(place.with_name(place.name.rpartition(":")[0]) for place in places)
    found = {sentence.place: sentence for file in files for sentence in read_sentences(file)[0]}
    return {place: found[place] for place in places}


def read_sentences(path: Path) -> tuple[list[Sentence], list[str]]:
    """Return the file's sentences, and notes on how they were found."""
    file = read_text(path, "In a config, a relative path starts at the config's own folder.")
    text, suffix, notes = file.content, path.suffix.lower(), list[str]()
    if suffix == ".txt" and not has_tabbed_header(text):
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        sentences = [Sentence(path, number, (line,)) for number, line in lines if line]
    else:
        table = _json_table(text, path) if suffix == ".jsonl" else read_table(text, path)
        sentences, notes = _from_table(table, path) if table.rows else ([], [])
    if not sentences:
        raise QuantlineError(
            f"{shown(path)} holds no sentences. Write 20 to 100 there, one a line."
        )
    return sentences, file.notes + notes


def _from_table(table: Table, path: Path) -> tuple[list[Sentence], list[str]]:
    columns, notes = find_columns(table, path), []
    found = [
        Sentence(
            path,
            line,
            tuple(cells[column] for column in columns.texts),
            "" if columns.label is None else cells[columns.label],
        )
        for line, cells in table.rows
    ]
    if columns.is_guess:
        notes.append(
            f"The sentences of {shown(path)} are taken from {column_name(table, columns.texts[0])}"
            f", starting on line {found[0].line}. Name it `text` in a header to confirm that."
        )
    if empty := [sentence for sentence in found if not all(sentence.parts)]:
        notes.append(f"Skipped {len(empty)} row(s) with no text, first {shown(empty[0].place)}.")
    return [sentence for sentence in found if all(sentence.parts)], notes


def _json_table(text: str, path: Path) -> Table:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    records = {number: _record(line, f"{shown(path)}:{number}") for number, line in lines if line}
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [(n, [_cell(record.get(key)) for key in header]) for n, record in records.items()]
    return Table(header, rows)


def _record(line: str, place: str) -> dict[str, object]:
    remedy = 'Write one object on each line, as in {"text": "A sentence."}.'
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise QuantlineError(f"{place} is not JSON ({error.msg}). {remedy}") from error
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise QuantlineError(f"{place} holds neither an object nor a string. {remedy}")
    return value


def _cell(value: object) -> str:
    """Write a JSON value as a table would hold it. A list is of words, or of their labels."""
    if isinstance(value, list):
        return " ".join(map(_cell, value)).strip()
    if value is None or isinstance(value, dict):
        return ""
    return str(int(value) if isinstance(value, bool) else value).strip()
