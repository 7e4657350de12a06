#!/usr/bin/env bash
# Prints a sentence's outputs, float beside quantized. `origin` runs the float model alone.
# Usage: 04_inference.sh [origin] [SENTENCE] [OPTION]...
source "$(dirname "$0")/../common.sh"

command=(infer "$config")
if [[ ${1:-} == origin ]]; then
    command+=(--float)
    shift
fi
sentence="A small model should give the same answers as a large one."
if [[ ${1:--} != -* ]]; then
    sentence=$1
    shift
fi
data=$(mktemp -d)
trap 'rm -rf "$data"' EXIT
printf '%s\n' "$sentence" >"$data/sentences.txt"
"$python" -m quantline "${command[@]}" "$data/sentences.txt" "$@"
