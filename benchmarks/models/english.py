"""English sentences that come with Python: its language reference and library docstrings."""

import ast
import random
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef)
PLAIN_SENTENCE = re.compile(r"[A-Z][a-z]*(?:[,;:]? [A-Za-z0-9'-]+){5,44}\.")
OPENING_WORDS = 5


def sentences(seed: int) -> list[str]:
    """Shuffled, and all different: any two slices of the list are disjoint."""
    # One sentence per opening, as docstrings repeat each other with a word or two changed.
    by_opening: dict[tuple[str, ...], str] = {}
    for text in _texts():
        for paragraph in re.split(r"\n\s*\n", text):
            prose = re.sub(r'["*`]', "", " ".join(paragraph.split()))
            for sentence in re.split(r"(?<=\.) ", prose):
                if PLAIN_SENTENCE.fullmatch(sentence):
                    by_opening.setdefault(tuple(sentence.lower().split()[:OPENING_WORDS]), sentence)
    found = sorted(by_opening.values())
    random.Random(seed).shuffle(found)
    return found


def _texts() -> Iterator[str]:
    yield from (topics[name] for name in sorted(topics))
    # Parsed, not imported: importing some modules has side effects.
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, DOCUMENTED_NODES):
                yield ast.get_docstring(node) or ""
