"""YAML as people save it, read into plain values that remember their lines.

Scalars stay text, so that the schema decides what `ON`, `1e-3` or `007` means.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from quantline.errors import QuantlineError
from quantline.files import shown, unreadable
from quantline.text import decode

MAX_BYTES = 1 << 20
# After aliases are expanded:
MAX_VALUES = 100_000
MAX_CHARACTERS = 2_000_000
# Web pages and Chinese keyboards give other spaces, which YAML would take for letters.
_ODD_SPACES = re.compile(r"(^|(?<=[:-]))[ \xa0\u3000]+|[\xa0\u3000](?=#)", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    """One `key: value`, and where it was written."""

    key: str
    value: object
    origin: str


class Entries(list[Entry]):
    """A YAML mapping, with any repeated keys still in it."""


def plain(value: object) -> object:
    """Convert a parsed value to dicts, lists and text."""
    if isinstance(value, Entries):
        mapping: dict[str, object] = {}
        for entry in value:
            item = plain(entry.value)
            if mapping.setdefault(entry.key, item) != item:
                raise ValueError(f"{entry.key} is given twice with different values. Keep one.")
        return mapping
    return [plain(item) for item in value] if isinstance(value, list) else value


def read_file(path: Path) -> tuple[Entries, list[str]]:
    """Return the file's entries, and a warning if its encoding was guessed."""
    name = shown(path)
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error, "Give the path of a YAML file.") from error
    if len(content) > MAX_BYTES:
        raise QuantlineError(f"{name} is over 1 MB, so it is no config. Give a YAML file.")
    text = decode(content, name)
    is_json = path.suffix.lower() == ".json"  # JSON may be indented with tabs, and YAML may not
    spaced = _ODD_SPACES.sub(lambda spaces: " " * len(spaces[0]), text.content)
    document = read_yaml(spaced.replace("\t", " ") if is_json else spaced, name)
    if not isinstance(document, Entries):
        raise QuantlineError(
            f"{name} holds no `key: value` lines. "
            "The least that converts is `onnx_model: model.onnx` and `cal_data_dir: samples`."
        )
    return document, text.notes


def read_yaml(text: str, name: str) -> object:
    try:
        return _Expander(name).expand(yaml.compose(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = error.context_mark
        context = f" ({error.context}, from line {start.line + 1})" if start else ""
        raise QuantlineError(
            f"{name}:{line}: not valid YAML: {error.problem}{context}. Indent with spaces, put a "
            "space after each colon, close brackets, and put Windows paths in single quotes."
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise QuantlineError(
            f"{name} is not valid YAML: it holds control characters, or is nested without end. "
            "Save it as plain UTF-8 text."
        ) from error


class _Expander:
    def __init__(self, name: str) -> None:
        self.name = name
        self.count = self.characters = 0

    def expand(self, node: yaml.Node | None) -> object:
        self.count += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.count > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise QuantlineError(
                f"{self.name} expands to over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} "
                "characters. Remove repeated or nested aliases."
            )
        if node is None or node.tag.endswith(":null"):
            return None
        if isinstance(node, yaml.SequenceNode):
            return [self.expand(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        return str(node.value)

    def _mapping(self, node: yaml.MappingNode) -> Entries:
        entries = Entries()
        merged: list[yaml.Node] = []
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
            else:
                origin = f"{self.name}:{key.start_mark.line + 1}"
                entries.append(Entry(str(self.expand(key)), self.expand(value), origin))
        own = {entry.key for entry in entries}
        for source in map(self.expand, merged):
            if isinstance(source, Entries):
                entries += [entry for entry in source if entry.key not in own]
                own.update(entry.key for entry in source)
        return entries
