"""Finding the sample that a label file means by a name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantline.data.samples import Item
from quantline.files import printable
from quantline.text import LEGACY_ENCODINGS


@dataclass(frozen=True)
class Match:
    items: list[Item]  # more than one is ambiguous
    rank: tuple[int, bool]  # the folders shared; whether suffix and letter case are exact
    names_other_folder: bool


class ItemFinder:
    """An index of items by name. `cat.jpg` and `cat` also mean `cat.bin` and `cat.jpg.npy`."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._by_name: dict[str, list[tuple[Item, list[str]]]] = defaultdict(list)
        for item in items:
            for parts in map(_parts, _spellings(item.path.absolute().as_posix())):
                for key in {parts[0].casefold(), Path(parts[0]).stem.casefold()}:
                    self._by_name[key].append((item, parts))

    def find(self, name: str) -> Match | None:
        if not (parts := _parts(name)):
            return None
        key = parts[0].casefold()
        stem = re.sub(r"\.[a-z]\w{0,7}$", "", key)
        ranked: dict[tuple[int, bool], dict[Item, None]] = defaultdict(dict)
        for item, own in self._by_name.get(key) or self._by_name.get(stem) or []:
            agree = [a.casefold() == b.casefold() for a, b in zip(parts[1:], own[1:], strict=False)]
            ranked[[*agree, False].index(False), own[0] == parts[0]][item] = None
        if not ranked:
            return None
        best = max(ranked)
        return Match(list(ranked[best]), best, len(parts) > 1 and not best[0])


def _spellings(path: str) -> list[str]:
    """Return how a list may spell a path, which an old archive can leave in a legacy encoding."""

    def spelled(part: str, encoding: str) -> str:
        return part if printable(part) == part else os.fsencode(part).decode(encoding, "replace")

    if printable(path) == path:
        return [path]
    return [
        "/".join(spelled(p, encoding) for p in path.split("/")) for encoding in LEGACY_ENCODINGS
    ]


def _parts(name: str) -> list[str]:
    """Split a path into its parts, from the file's name outwards."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFKC", name.strip(" \xa0\"'")))
    return [part for part in reversed(parts) if part not in ("", ".", "..")]
