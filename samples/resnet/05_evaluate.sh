#!/usr/bin/env bash
# Scores both models on your photos. `origin` runs the float model alone.
# Usage: 05_evaluate.sh [origin] [FOLDER [LABELS]] [OPTION]...
# Without FOLDER it measures agreement on scikit-image's pictures that calibration leaves out.
source "$(dirname "$0")/../common.sh"

# A relative path in --set would start at the config's folder.
absolute() { [[ $1 == /* ]] && echo "$1" || echo "$PWD/$1"; }

command=(evaluate "$config")
if [[ ${1:-} == origin ]]; then
    command+=(--float)
    shift
fi
if [[ ${1:--} == -* ]]; then
    data=$(mktemp -d)
    trap 'rm -rf "$data"' EXIT
    PYTHONPATH=$sample${PYTHONPATH:+:$PYTHONPATH} "$python" - "$data" <<'PYTHON'
import sys
from pathlib import Path

import make_images

make_images.PHOTOS = ("motorcycle_right.png", "brick.png", "coins.png", "moon.png", "gravel.png")
make_images.write_crops(Path(sys.argv[1]))
PYTHON
else
    data=$(absolute "$1")
    shift
    if [[ ${1:--} != -* ]]; then
        command+=(--set "labels=$(absolute "$1")")
        shift
    fi
fi
"$python" -m quantline "${command[@]}" --set "data_dir=$data" "$@"
