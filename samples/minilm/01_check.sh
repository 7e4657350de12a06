#!/usr/bin/env bash
# Validates the config, the model and the samples.
source "$(dirname "$0")/../common.sh"

exec "$python" -m quantline check "$config" "$@"
