#!/usr/bin/env bash
# Tokenizes sentences.txt into one folder of .npy samples for each input.
source "$(dirname "$0")/../common.sh"

exec "$python" "$sample/write_samples.py" "$sample" "$@"
