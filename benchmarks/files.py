"""Writes that a stopped run cannot leave half done."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(destination: Path) -> Iterator[Path]:
    """Yields a temporary name for a file or folder, which becomes `destination` on success."""
    partial = destination.with_name(f"{destination.name}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        if destination.is_dir():
            remove(destination)
        partial.replace(destination)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def digest(*paths: Path) -> str:
    combined = hashlib.sha256()
    for path in paths:
        combined.update(path.read_bytes())
    return combined.hexdigest()
