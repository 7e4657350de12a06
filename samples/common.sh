# Sourced by the samples' scripts. Sets $sample, $config and $python.
set -euo pipefail
sample=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$sample/../.." && pwd)
config=$root/configs/$(basename "$sample").yaml

# An active environment that has Quantline is used as it is; otherwise make provides .venv.
python=${QUANTLINE_PYTHON:-python3}
if ! "$python" -c "import quantline, huggingface_hub, safetensors, tokenizers" 2>/dev/null; then
    make --silent --no-print-directory -C "$root" install
    python=$root/.venv/bin/python
fi
