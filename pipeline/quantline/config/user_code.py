"""Finds the files of a user's module, and tells whether they alone decide what it does."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

# Their results follow from their arguments, and every cache key holds the versions of the first.
_KNOWN = frozenset(
    {"numpy", "quantline", "quantline_transformers", "__future__", "abc", "bisect", "cmath"}
    | {"collections", "copy", "dataclasses", "difflib", "enum", "fractions", "functools", "heapq"}
    | {"itertools", "math", "operator", "re", "statistics", "string", "typing", "unicodedata"}
)
# The ways in which those, the built-ins and a sample's path lead to other files or code.
_REACHES_OUT = re.compile(
    r"(open|load|read)(_\w+|txt|lines?)?|from(file|regex)|genfromtxt|memmap|DataSource|ctypeslib"
    r"|exec|eval|__import__|exists|is_(file|dir)|l?stat|r?glob|iterdir"
)


@dataclass
class Sources:
    files: dict[str, Path] = field(default_factory=dict)  # by module name
    are_all: bool = True  # false if the code may read a file, or import what is not among them


def sources_of(module: str, folder: Path) -> Sources:
    """Follow the imports of `module` through `folder`, wherever in a file they stand."""
    found, waiting, seen = Sources(), [module], set[str]()
    while waiting:
        if (name := waiting.pop()) in seen or name.partition(".")[0] in _KNOWN:
            continue
        seen.add(name)
        if parent := name.rpartition(".")[0]:
            waiting.append(parent)
        if (path := _file_of(name, folder)) is None:
            # After a dot it may be a function, and its package answers for it.
            found.are_all &= bool(parent) or _is_bare_package(folder / name)
            continue
        found.files[name] = path
        try:
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
        except (SyntaxError, ValueError):  # such as machine code
            found.are_all = False
            continue
        found.are_all &= not any(map(_reaches_out, nodes))
        package = name if path.stem == "__init__" else parent
        waiting += (imported for node in nodes for imported in _imports(node, package))
    return found


def _file_of(module: str, folder: Path) -> Path | None:
    *packages, name = module.split(".")
    spec = PathFinder.find_spec(name, [str(folder.joinpath(*packages))])
    return Path(spec.origin) if spec and spec.origin else None


def _is_bare_package(path: Path) -> bool:
    """Tell a folder of modules with no `__init__.py` from one that only shares a library's name."""
    return any(path.glob("*.py"))


def _imports(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parts = package.split(".")
        start = parts[: len(parts) - node.level + 1] if node.level else []
        for alias in node.names:
            yield ".".join(filter(None, [*start, node.module, alias.name]))


def _reaches_out(node: ast.AST) -> bool:
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word) | ast.alias(name=word):
            return _REACHES_OUT.fullmatch(word) is not None
    return False
