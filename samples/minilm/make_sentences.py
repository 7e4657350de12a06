"""Choose the calibration sentences: from Python's language reference, or from the user's file."""

import argparse
import codecs
import re
from pathlib import Path
from pydoc_data.topics import topics

COUNT = 100
PROSE = re.compile(r"[A-Z][a-z]*(,? [\w'-]+){4,40}\.")


def from_python() -> list[str]:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    pieces = re.split(r"(?<=\.) ", re.sub(r'["*]', "", text))
    return [piece for piece in pieces if PROSE.fullmatch(piece)]


def from_file(path: Path) -> list[str]:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = content.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    return [line.strip() for line in lines if line.strip()]


def spread(sentences: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(sentences))
    count = min(COUNT, len(distinct))
    return [distinct[position * len(distinct) // count] for position in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("text", type=Path, nargs="?", help="your own text, one sentence a line")
    arguments = parser.parse_args()
    if arguments.text is None and arguments.output.exists():
        return

    try:
        sentences = spread(from_file(arguments.text) if arguments.text else from_python())
    except OSError as error:
        parser.error(f"cannot read {arguments.text}: {error.strerror}. Name a text file.")
    except UnicodeError:
        parser.error(f"{arguments.text} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    if not sentences:
        parser.error(f"{arguments.text} is empty. Write 20 to 100 sentences there, one a line.")
    arguments.output.write_text("\n".join(sentences) + "\n", "utf-8")
    print(f"Wrote {len(sentences)} sentences to {arguments.output}")


if __name__ == "__main__":
    main()
