#!/usr/bin/env bash
# Fetches the float model and its tokenizer unless they are there, and makes the samples.
# Usage: 00_init.sh [FILE]    With FILE, calibrate on up to 100 of its lines.
source "$(dirname "$0")/../common.sh"

"$python" "$sample/fetch_model.py" "$sample" ${MINILM_FILES:+--files "$MINILM_FILES"}
"$python" "$sample/make_sentences.py" "$sample/sentences.txt" "$@"
QUANTLINE_PYTHON=$python exec bash "$sample/02_preprocess.sh"
