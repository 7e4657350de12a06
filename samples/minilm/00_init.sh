#!/usr/bin/env bash
# Fetches the float model and its tokenizer, and writes the sentences, unless they are there.
# Usage: 00_init.sh [FILE]    With FILE, calibrate on its lines.
source "$(dirname "$0")/../common.sh"

"$python" "$sample/fetch_model.py" "$sample" ${MINILM_FILES:+--files "$MINILM_FILES"}
if [[ $# -gt 0 && ! $1 -ef $sample/sentences.txt ]]; then
    cp -- "$1" "$sample/sentences.txt" || exit 2
fi
exec "$python" "$sample/make_sentences.py" "$sample"
