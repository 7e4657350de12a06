#!/usr/bin/env bash
# Quantizes and verifies the model.
source "$(dirname "$0")/../common.sh"

exec "$python" -m quantline convert "$config" "$@"
