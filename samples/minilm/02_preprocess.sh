#!/usr/bin/env bash
# Tokenizes and checks the sentences. It writes nothing, as they are tokenized on every run.
source "$(dirname "$0")/../common.sh"

exec "$python" -m quantline convert "$config" --until preprocess "$@"
