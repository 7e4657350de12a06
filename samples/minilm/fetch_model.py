"""Put MiniLM's ONNX model and its tokenizer in a folder, unless they are there."""

import argparse
import shutil
import sys
from pathlib import Path

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = ("onnx/model.onnx", "tokenizer.json")


def download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, name))
    except Exception as error:  # the hub client raises many unrelated types
        print(
            f"Could not download {REPOSITORY}: {error}\n"
            "Check the connection and run this again, or set HF_ENDPOINT to a mirror, or put\n"
            f"{' and '.join(FILES)} from https://huggingface.co/{REPOSITORY}\n"
            "side by side in a folder and run: MINILM_FILES=that/folder samples/minilm/00_init.sh",
            file=sys.stderr,
        )
        raise SystemExit(2) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--files", type=Path, help="a folder with model.onnx and tokenizer.json")
    arguments = parser.parse_args()

    for name in FILES:
        target = arguments.output / Path(name).name
        if target.exists():
            continue
        source = arguments.files / target.name if arguments.files else download(name)
        try:
            Path(shutil.copyfile(source, target.with_suffix(".partial"))).replace(target)
        except OSError as error:
            parser.error(f"cannot copy {source} to {target}: {error.strerror}.")
        print(f"Wrote {target}")


if __name__ == "__main__":
    main()
