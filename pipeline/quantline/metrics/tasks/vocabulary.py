"""The symbols that a sequence model's classes stand for."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from quantline.errors import QuantlineError
from quantline.files import decode_text, shown, unreadable

Speller = Callable[[Sequence[int]], str]
_FORMS = "Give one symbol on each line, or a JSON file that maps symbols to indices."
_WORD_GAPS = str.maketrans("|▁", "  ")  # as wav2vec 2.0 and SentencePiece write them


def read_vocabulary(path: Path, classes: int, blank: int | None) -> Speller:
    """Read a list of symbols, which may leave out the CTC blank and a final space."""
    try:
        text = decode_text(path.read_bytes(), "cp1252") or ""
    except OSError as error:
        raise unreadable(path, error, _FORMS) from error
    if path.suffix.lower() == ".json":
        symbols = [symbol.translate(_WORD_GAPS) for symbol in _json_symbols(path, text)]
    else:
        symbols = [line.replace("▁", " ") for line in text.splitlines() if line]
    if blank is not None and classes - len(symbols) in (1, 2):  # as PaddleOCR's lists do
        symbols += [" "] * (classes - len(symbols) - 1)
        symbols.insert(blank, "")
    if len(symbols) != classes:
        raise QuantlineError(
            f"{shown(path)} has {len(symbols)} symbol(s), but the model has {classes} classes. "
            + _FORMS
        )
    return lambda indices: "".join(symbols[index] for index in indices).strip()


def _json_symbols(path: Path, text: str) -> list[str]:
    try:
        content = json.loads(text)
        return list(
            map(str, content if isinstance(content, list) else sorted(content, key=content.get))
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise QuantlineError(f"{shown(path)} is no vocabulary. {_FORMS}") from error
