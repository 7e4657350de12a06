#!/usr/bin/env bash
# Prints the top classes, float beside quantized. `origin` runs the float model alone.
# Usage: 04_inference.sh [origin] [IMAGE|FOLDER]... [OPTION]...
source "$(dirname "$0")/../common.sh"

command=(infer "$config")
if [[ ${1:-} == origin ]]; then
    command+=(--float)
    shift
fi
if [[ ${1:--} == -* ]]; then
    images=("$sample"/images/*coffee_0.jpg)
    [[ -f ${images[0]} ]] || images=("$sample"/images/*)
    command+=("${images[0]}")
fi
exec "$python" -m quantline "${command[@]}" "$@"
