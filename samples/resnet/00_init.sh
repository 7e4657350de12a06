#!/usr/bin/env bash
# Builds the float model and the calibration images, unless they are there.
# Usage: 00_init.sh [FOLDER]    With FOLDER, calibrate on up to 100 of its photos.
source "$(dirname "$0")/../common.sh"

if [[ ! -f $sample/resnet18.onnx ]]; then
    "$python" "$sample/build_model.py" "$sample/resnet18.onnx" ${RESNET_WEIGHTS:+--weights "$RESNET_WEIGHTS"}
fi
"$python" "$sample/make_images.py" "$sample/images" "$@"
