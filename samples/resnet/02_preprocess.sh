#!/usr/bin/env bash
# Writes the binary calibration samples.
source "$(dirname "$0")/../common.sh"

exec "$python" -m quantline preprocess "$config" "$@"
