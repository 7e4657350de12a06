"""Gathering the keys of a document, sectioned or flat, and of `--set` overrides."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from quantline.config.compat import horizon
from quantline.config.reader import Entries, Entry, plain, read_yaml
from quantline.config.schema import SECTION_OF, SECTIONS
from quantline.config.values import is_unset
from quantline.errors import QuantlineError, did_you_mean

MOST_PROBLEMS = 20  # that are told one by one
_MAPS = ("state", "input_values")
_ALL_SECTIONS = (*SECTIONS, *horizon.SECTIONS)


@dataclass
class Keys:
    """Each known key's value and origin, and what was wrong with the others."""

    values: dict[str, object] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)
    for_compiler: dict[str, object] = field(default_factory=dict)  # the vendor's

    def add_document(self, document: Entries) -> None:
        for entry in document:
            name = entry.key.strip().lower()
            if name in _ALL_SECTIONS or (name not in SECTION_OF and _holds_keys(entry)):
                self._add_section(name, entry)
            else:
                self._add(entry, section=None)

    def add_overrides(self, overrides: Iterable[str]) -> None:
        for override in overrides:
            path, equals, text = override.partition("=")
            section, _, key = path.strip().rpartition(".")
            if not equals:
                self.problems.append(f"--set {override}: write it as section.key=value.")
                continue
            if (outer := _canonical(path.strip().rsplit(".", 2)[-2] if section else "")) in _MAPS:
                whole = f"--set '{outer}={{{key}: {text}}}'"
                self.problems.append(f"--set {override}: give the whole map, as in {whole}.")
                continue
            try:
                value = read_yaml(text, f"--set {key}") if text.startswith(("[", "{")) else text
            except QuantlineError as error:
                self.problems.append(str(error))
                continue
            self.values.pop(_canonical(key), None)
            self.origins.pop(_canonical(key), None)
            value = None if value in ("null", "''", '""') else value
            self._add(Entry(key, value, "--set"), section.lower() or None)

    def _add_section(self, name: str, entry: Entry) -> None:
        known = name in _ALL_SECTIONS
        if not known:
            hint = self._hint(name, _ALL_SECTIONS) or f" Use one of: {', '.join(SECTIONS)}."
            self._complain(entry, f"unknown section.{hint}")
        if isinstance(entry.value, Entries):
            for inner in entry.value:
                self._add(inner, name if known else None)
        elif not is_unset(entry.value):
            self._complain(entry, "this is a section. Put `key: value` lines, indented, under it.")

    def _add(self, entry: Entry, section: str | None) -> None:
        key = _canonical(entry.key)
        if key in horizon.NO_EFFECT:
            self.without_effect += [key] * (not is_unset(entry.value))
            if key in horizon.COMPILER_KEYS and not is_unset(entry.value):
                with suppress(ValueError):
                    self.for_compiler[key] = plain(entry.value)
        elif key in horizon.UNSUPPORTED:
            if not is_unset(entry.value) and str(entry.value).lower() != "false":
                self._complain(entry, f"not supported. {horizon.UNSUPPORTED[key]}")
            elif not is_unset(entry.value):
                self.without_effect.append(key)
        elif key in _ALL_SECTIONS:
            self._complain(entry, "this is a section. Start it at the left margin.")
        elif key not in SECTION_OF:
            hint = self._hint(key, [*SECTION_OF, *horizon.ALIASES, *_ALL_SECTIONS])
            self._complain(entry, f"unknown key.{hint or ' Remove it.'}")
        else:
            if section not in (None, SECTION_OF[key]):
                self._complain(entry, f"not a key of {section}. It belongs in {SECTION_OF[key]}.")
            self._keep(key, entry)

    def _keep(self, key: str, entry: Entry) -> None:
        if is_unset(entry.value):
            return
        try:
            value = plain(entry.value)
        except ValueError as error:
            self._complain(entry, str(error))
            return
        first = self.origins.setdefault(key, entry.origin)
        if self.values.setdefault(key, value) != value:
            self._complain(entry, f"already set to another value at {first}. Keep one of the two.")

    def _hint(self, name: str, known: Iterable[str]) -> str:
        """The search is slow, so problems that will only be counted go without."""
        return did_you_mean(name, known) if len(self.problems) < MOST_PROBLEMS else ""

    def _complain(self, entry: Entry, message: str) -> None:
        self.problems.append(f"{entry.origin}: {entry.key}: {message}")


def _canonical(key: str) -> str:
    key = key.strip().lower()
    return horizon.ALIASES.get(key, key)


def _holds_keys(entry: Entry) -> bool:
    inner = entry.value if isinstance(entry.value, Entries) else []
    is_vendor_key = _canonical(entry.key) in {*horizon.UNSUPPORTED, *horizon.NO_EFFECT}
    return not is_vendor_key and any(_canonical(item.key) in SECTION_OF for item in inner)
