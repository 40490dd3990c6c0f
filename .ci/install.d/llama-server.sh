#!/usr/bin/env bash
# llama.cpp's server and a small model for it, for the tests of the wire protocols.
set -euo pipefail
root="$(cd "$(dirname "$0")/../.." && pwd)"
home="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/llama-server"
mkdir -p "$home"
[ -x "$home/env/bin/llama-server" ] ||
    micromamba create -q -y -p "$home/env" --override-channels -c conda-forge 'llama.cpp=*=cpu*'
[ -f "$home/model.gguf" ] ||
    HF_HUB_DISABLE_TELEMETRY=1 "$root/.venv/bin/python" "$root/tests/support/to_gguf.py" "$home/model.gguf"
