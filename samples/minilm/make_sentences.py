"""Write two sets of sentences from Python's language reference, unless they are there."""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

COUNT = 100
FILES = ("sentences.txt", "evaluation.txt")
PROSE = re.compile(r"[A-Z][a-z]*(,? [\w'-]+){4,40}\.")


def from_python() -> list[str]:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    pieces = re.split(r"(?<=\.) ", re.sub(r'["*]', "", text))
    return list(dict.fromkeys(piece for piece in pieces if PROSE.fullmatch(piece)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    folder: Path = parser.parse_args().output

    unused = from_python()
    for path in (folder / name for name in FILES):
        chosen = [unused[position * len(unused) // COUNT] for position in range(COUNT)]
        unused = [sentence for sentence in unused if sentence not in chosen]
        if not path.exists():
            path.write_text("\n".join(chosen) + "\n", "utf-8")
            print(f"Wrote {COUNT} sentences to {path}")


if __name__ == "__main__":
    main()
