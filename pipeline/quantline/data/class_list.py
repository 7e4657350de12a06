"""A list of a model's classes, which gives each its index by a number or by its position."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from quantline.data.label_lines import is_label_header, plain_name, whole_numbers
from quantline.errors import QuantlineError

_COMMENT = re.compile(r"#|//|sep=.$|[\s,;|\"\[\]{}-]*$", re.IGNORECASE)
_TITLE_ROWS = 3
_INDEX_HEADERS = ("index", "idx", "id")
_COUNT_HEADER = re.compile(
    r".*counts?|freq|frequency|size|total|support|"
    r"(n|nb|no|num|number|total|train|val|test)?(of)?(images|samples|files|items|instances|examples)"
)
_LIST_IN_ORDER = "If they are counts, remove them, and list the classes in the model's order."
_WRITE_INDICES = "Write each class's index beside its name, as in `cat 0`, and no other number."


@dataclass(frozen=True)
class _Naming:
    """One way in which a line names a class."""

    doubt: int  # 0 if the name is the whole line
    position: int
    numbers: tuple[int, ...]  # those beside the name


class ClassList:
    def __init__(self, name: str, lines: Sequence[str]) -> None:
        self.name = name
        self._all = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
        if len(self._all) == 1:
            self._all = [(self._all[0][0], cell) for cell in _cells(self._all[0][1])]

    def indices(
        self, names: Collection[str], count: int | None
    ) -> tuple[dict[str, int], list[str]]:
        """Return the index of each name that is listed, and notes. `count` is the model's."""
        lines = [(n, line) for n, line in self._all if line in names or not _COMMENT.match(line)]
        found = self._namings(lines, names)
        numbered = [naming for naming in found.values() if naming.numbers]
        if not found:
            return {}, []
        if len(numbered) == len(found):
            return self._own_indices(lines, found, count), []
        with_numbers = sum(any(numbers for _, _, numbers in _ways(line)) for _, line in lines)
        if numbered and 2 * with_numbers > len(lines):
            bare = next(naming for naming in found.values() if not naming.numbers)
            raise QuantlineError(
                f"{self.name}:{lines[bare.position][0]} has no index, unlike most lines. "
                + _WRITE_INDICES
            )
        if all(map(str.isdecimal, found)) and _counts_from_zero(lines):
            return {name: int(name) for name in found}, []
        used = {naming.position for naming in found.values()}
        first, notes = self._first_class(lines, used, count)
        return {name: naming.position - first for name, naming in found.items()}, notes

    def _namings(
        self, lines: Sequence[tuple[int, str]], names: Collection[str]
    ) -> dict[str, _Naming]:
        by_key: dict[str, list[tuple[str, _Naming]]] = defaultdict(list)
        for position, (_, line) in enumerate(lines):
            for spelled, doubt, numbers in _ways(line):
                by_key[_key(spelled)].append((spelled, _Naming(doubt, position, numbers)))
        found: dict[str, _Naming] = {}
        for name in sorted(names):
            ranked = [((n.doubt, spelled != name), n) for spelled, n in by_key.get(_key(name), ())]
            best = min((rank for rank, _ in ranked), default=None)
            tied = [naming for rank, naming in ranked if rank == best]
            if others := [n for n in tied if (n.numbers or n) != (tied[0].numbers or tied[0])]:
                raise QuantlineError(
                    f"{self.name} lists {name} on line {lines[tied[0].position][0]} and on line "
                    f"{lines[others[0].position][0]}. Give each class a name of its own."
                )
            if tied:
                found[name] = tied[0]
        return found

    def _own_indices(
        self, lines: Sequence[tuple[int, str]], found: dict[str, _Naming], count: int | None
    ) -> dict[str, int]:
        first = min(naming.position for naming in found.values())
        headers = [_titles(line) for number, line in self._all if number < lines[first][0]]
        indices, are_titled = {}, False
        for name, naming in found.items():
            number, line = lines[naming.position]
            cells = _columns(line)
            titled = [
                (title, cell)
                for header in headers
                if len(header) == len(cells)
                for title, cell in zip(header, cells, strict=True)
                if whole_numbers(cell)
            ]
            named = [
                cell
                for title, cell in titled
                if is_label_header(title) or plain_name(title) in _INDEX_HEADERS
            ]
            given = set(whole_numbers(" ".join(named)) or naming.numbers)
            if len(given) > 1:
                raise QuantlineError(f"{self.name}:{number} has several numbers. {_WRITE_INDICES}")
            counts = [title for title, _ in titled if _COUNT_HEADER.fullmatch(plain_name(title))]
            if counts and not named:
                raise QuantlineError(
                    f"{self.name} has numbers under `{counts[0]}`, and no indices. "
                    f"{_LIST_IN_ORDER} If they are indices, rename the column `index`."
                )
            indices[name], are_titled = given.pop(), are_titled or bool(named)
        if not are_titled:
            # A line above may be a title such as `version: 1`, if the model leaves it over.
            rows = lines if count and len(lines) <= count else lines[first:]
            self._refuse_repeats(rows, lines[first][1].lstrip("\"'{[- ")[:1].isdecimal(), count)
        listed = {n for _, line in lines[first:] for _, _, ns in _ways(line) for n in ns}
        if count in listed and not _counts_from_zero(lines):
            raise QuantlineError(
                f"{self.name} numbers its classes up to {count}, but the model has classes 0 to "
                f"{count - 1}. If they count from 1, subtract 1."
            )
        return indices

    def _refuse_repeats(
        self, lines: Sequence[tuple[int, str]], number_leads: bool, count: int | None
    ) -> None:
        """Numbers that repeat are counts, unless they merge names into just the model's classes."""
        by_value: dict[int, dict[str, int]] = defaultdict(dict)
        for number, line in lines:
            numbers = [whole_numbers(cell.rstrip(")")) for cell in _columns(line)]
            values = [value for cell in numbers for value in cell or ()]
            # With its number on the other side, a line is a setting beside the list.
            if len(values) == 1 and bool(numbers[0]) == number_leads:
                by_value[values[0]].setdefault(_key(line), number)
        shared = [list(places.values()) for places in by_value.values() if len(places) > 1]
        if shared and set(by_value) != set(range(count or len(by_value))):
            raise QuantlineError(
                f"{self.name} has the same number on lines {shared[0][0]} and {shared[0][1]}, so "
                f"its numbers may not be indices. {_LIST_IN_ORDER} If names share a class, write "
                "lines such as `cat,0` under the header `name,index`."
            )

    def _first_class(
        self, lines: Sequence[tuple[int, str]], used: set[int], count: int | None
    ) -> tuple[int, list[str]]:
        """Return how many lines stand above the classes. The model's count of them shows it."""
        above, below = min(used), len(lines) - 1 - max(used)
        # A class may be called `target` or `y`, so only lines that the model leaves over count.
        spare = len(lines) - count if count and len(lines) >= count else _TITLE_ROWS
        headers = [n for n, (_, line) in enumerate(lines[: min(above, spare)]) if _is_header(line)]
        first = headers[-1] + 1 if headers else 0
        surplus = 0 if count is None else len(lines) - first - count
        number, line = lines[first]
        if surplus == 0 and first < above and (count is None or _is_header(line)):
            doubt = f"{self.name}:{number}, {line!r:.40}, is taken for class 0."
            return first, [f"{doubt} If it is a title, put # before it."]
        if surplus == 0:
            return first, []
        cause = f"{self.name} has {len(lines) - first} classes, and the model has {count}"
        if 0 < surplus <= above - first and not below:
            return first + surplus, [
                f"{cause}, so those above line {lines[first + surplus][0]} "
                "are taken for a title. Put # before each to confirm that."
            ]
        if first == above and surplus <= below:
            return first, [f"{cause}. They are counted from line {number}, which is class 0."]
        raise QuantlineError(
            f"{cause}, so their indices are uncertain. List exactly the model's classes, with # "
            "before any other line, or write each one's index beside it, as in `cat 0`."
        )


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _cells(line: str) -> list[str]:
    cells = (cell.strip(" \xa0\"'{}[]") for cell in re.split(r"[\t;,|:=]", line.removeprefix("- ")))
    return list(filter(None, cells))


def _columns(line: str) -> list[str]:
    return cells if len(cells := _cells(line)) > 1 else "".join(cells).split()


def _titles(line: str) -> list[str]:
    """Cut a header into columns. Spaces separate only known titles, unlike in `Pet images`."""
    if len(cells := _cells(line)) > 1:
        return cells
    words = line.lstrip("# ").split()
    known = (_is_header(word) or _COUNT_HEADER.fullmatch(plain_name(word)) for word in words)
    return words if all(known) else cells


def _is_header(line: str) -> bool:
    cells = _cells(line)
    names = ("name", "names", "classnames", "categories", *_INDEX_HEADERS)
    return any(is_label_header(cell) or plain_name(cell) in names for cell in cells[:2]) and (
        not any(map(whole_numbers, cells))
    )


def _counts_from_zero(lines: Sequence[tuple[int, str]]) -> bool:
    return any(numbers == (0,) for _, line in lines for _, _, numbers in _ways(line))


def _ways(line: str) -> Iterator[tuple[str, int, tuple[int, ...]]]:
    """Yield each name that a line could give, how doubtful that is, and the numbers beside it."""
    yield line, 0, ()
    cells = _cells(line)
    numbers = [whole_numbers(cell) or [] for cell in cells]
    for column, cell in enumerate(cells):
        beside = tuple(n for other, own in enumerate(numbers) if other != column for n in own)
        yield cell, 1 if all(numbers[:column]) else 3, beside
    if not cells:
        return
    beside = tuple(n for own in numbers[1:] for n in own)
    words = [word.strip("\"'") for word in cells[0].split()]
    if len(words) < 2:
        return
    head, second, tail = (whole_numbers(w.rstrip(")")) for w in (words[0], words[1], words[-1]))
    if head:
        yield " ".join(words[1:]), 1, (*head, *beside)
        yield words[1], 2, (*head, *beside, *(tail or () if len(words) > 2 else ()))
    if tail:
        yield " ".join(words[:-1]), 1, (*tail, *beside)
    yield words[0], 2, (*(second or ()), *beside)
    yield " ".join(words[1:]), 3, beside
