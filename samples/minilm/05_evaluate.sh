#!/usr/bin/env bash
# Compares both models on the lines of FILE. `origin` runs the float model alone.
# Usage: 05_evaluate.sh [origin] [FILE] [OPTION]...
# Without FILE it takes sentences of Python's language reference that calibration leaves out.
source "$(dirname "$0")/../common.sh"

command=(evaluate "$config")
if [[ ${1:-} == origin ]]; then
    command+=(--float)
    shift
fi
data=$(mktemp -d)
trap 'rm -rf "$data"' EXIT
if [[ ${1:--} == -* ]]; then
    PYTHONPATH=$sample${PYTHONPATH:+:$PYTHONPATH} "$python" - "$sample" "$data" <<'PYTHON'
import sys
from pathlib import Path

from make_sentences import from_file, from_python, spread

calibration, evaluation = (Path(folder, "sentences.txt") for folder in sys.argv[1:])
used = set(from_file(calibration)) if calibration.is_file() else set()
evaluation.write_text("\n".join(spread([s for s in from_python() if s not in used])), "utf-8")
PYTHON
else
    cat -- "$1" >"$data/sentences.txt" || exit 2
    shift
fi
ln -s "$sample/tokenizer.json" "$data"
"$python" "$sample/write_samples.py" "$data" >/dev/null
"$python" -m quantline "${command[@]}" --set "data_dir=$data/calibration_data" "$@"
