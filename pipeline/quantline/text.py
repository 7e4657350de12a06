"""The text of a user's file, in whichever encoding it was saved."""

import re
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from quantline.errors import QuantlineError
from quantline.files import shown, unreadable

LEGACY_ENCODINGS = {"gb18030": "GB18030 (GBK)", "cp1252": "Windows-1252 (cp1252)"}
_ENCODINGS = ["utf_8", "utf_16", *LEGACY_ENCODINGS]
_HAN = r"[\u3400-\ufaff]"
# What each legacy encoding makes of the other: R閟ultats for Résultats, and ½á¹û for 结果.
_GARBLED = re.compile(rf"[A-Za-z](?={_HAN})|{_HAN}(?=[A-Za-z])|[\x80-\xff](?=[\x80-\xff])")


@dataclass(frozen=True)
class Text:
    content: str  # its lines end in \n
    notes: list[str]


def read_text(path: Path, remedy: str) -> Text:
    """Read a file. `remedy` says what to give instead, if it cannot be opened."""
    try:
        return decode(path.read_bytes(), shown(path))
    except OSError as error:
        raise unreadable(path, error, remedy) from error


def decode(content: bytes, name: str) -> Text:
    readings = from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=float("inf"), preemptive_behaviour=False
    )
    # The library scores a few excerpts, so a file with one foreign word gets an arbitrary order.
    in_unicode = (reading for reading in readings if reading.encoding not in LEGACY_ENCODINGS)
    best = next(in_unicode, None) or min(readings, key=_garbled_places, default=None)
    text = str(best).rstrip("\0\x1a")  # the padding and the end mark of old tools
    if best is None or "\0" in text:
        cause = "it holds zero bytes" if best else "it is not in UTF-8, UTF-16, GBK or cp1252"
        raise QuantlineError(f"{name} is not text: {cause}. Save it as UTF-8.")
    notes = [
        f"{name} is not Unicode, and was read as {encoding}. If that is wrong, save it as UTF-8."
        for encoding in filter(None, [LEGACY_ENCODINGS.get(best.encoding)])
    ]
    # Files that were joined keep their byte order marks inside.
    return Text(re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")), notes)


def _garbled_places(reading: CharsetMatch) -> int:
    return len(_GARBLED.findall(str(reading)))
