#!/usr/bin/env bash
# Compares both models on the sentences of FILE. `origin` runs the float model alone.
# Usage: 05_evaluate.sh [origin] [FILE] [OPTION]...
# Without FILE it takes evaluation.txt, whose sentences calibration leaves out.
source "$(dirname "$0")/../common.sh"

command=(evaluate "$config")
if [[ ${1:-} == origin ]]; then
    command+=(--float)
    shift
fi
data=$sample/evaluation.txt
if [[ ${1:--} != -* ]]; then
    [[ $1 == /* ]] && data=$1 || data=$PWD/$1
    shift
fi
exec "$python" -m quantline "${command[@]}" --set "data_dir=$data" "$@"
