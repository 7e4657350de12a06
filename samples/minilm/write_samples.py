"""Tokenize the sample's sentences.txt into calibration_data/<input>/sentence_<n>.npy."""

import argparse
from pathlib import Path

import numpy as np
from make_sentences import from_file
from tokenizers import Tokenizer

LENGTH = 64
ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="holds tokenizer.json and sentences.txt")
    sample: Path = parser.parse_args().sample

    try:
        sentences = from_file(sample / "sentences.txt")
        tokenizer = Tokenizer.from_file(str(sample / "tokenizer.json"))
    except Exception as error:  # tokenizers raises plain Exception
        parser.error(
            f"cannot read sentences.txt or tokenizer.json in {sample} ({error}). "
            "Remove the damaged file, if any, and run 00_init.sh."
        )
    # Padded, as in a batch at run time, so that the ranges cover masked positions too.
    tokenizer.enable_truncation(LENGTH)
    tokenizer.enable_padding(length=LENGTH)
    encodings = tokenizer.encode_batch(sentences)

    for name, field in ENCODING_FIELDS.items():
        folder = sample / "calibration_data" / name
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("sentence_*.npy"):
            old.unlink()
        for number, encoding in enumerate(encodings):
            tokens = np.array([getattr(encoding, field)], np.int64)
            np.save(folder / f"sentence_{number:03}.npy", tokens)
    print(f"Wrote {len(encodings)} samples to {sample / 'calibration_data'}")


if __name__ == "__main__":
    main()
