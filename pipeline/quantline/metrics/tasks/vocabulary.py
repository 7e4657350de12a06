"""The symbols that a sequence model's classes stand for."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.text import read_text

Speller = Callable[[Sequence[int]], str]
_FORMS = "Give one symbol on each line, or a JSON file that maps symbols to indices."
_WORD_GAPS = str.maketrans("|▁", "  ")  # as wav2vec 2.0 and SentencePiece write them


def read_vocabulary(path: Path, classes: int, blank: int | None) -> tuple[Speller, list[str]]:
    """Read a list of symbols, which may leave out the CTC blank and a final space."""
    text = read_text(path, _FORMS)
    if path.suffix.lower() == ".json":
        symbols = [symbol.translate(_WORD_GAPS) for symbol in _json_symbols(path, text.content)]
    else:
        symbols = [line.replace("▁", " ") for line in text.content.split("\n") if line]
    if blank is not None and classes - len(symbols) in (1, 2):  # as PaddleOCR's lists do
        symbols += [" "] * (classes - len(symbols) - 1)
        symbols.insert(blank, "")
    if len(symbols) != classes:
        raise QuantlineError(
            f"{shown(path)} has {len(symbols)} symbol(s), but the model has {classes} classes. "
            + _FORMS
        )
    return lambda indices: "".join(symbols[index] for index in indices).strip(), text.notes


def _json_symbols(path: Path, text: str) -> list[str]:
    try:
        content = json.loads(text)
        return list(
            map(str, content if isinstance(content, list) else sorted(content, key=content.get))
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise QuantlineError(f"{shown(path)} is no vocabulary. {_FORMS}") from error
