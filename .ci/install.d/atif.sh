#!/usr/bin/env bash
# Harbor, for its validator of trajectories. That needs only Pydantic, so nothing else is installed.
set -euo pipefail
root="$(cd "$(dirname "$0")/../.." && pwd)"
home="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/atif"
version=0.25.0
[ -d "$home/harbor-$version.dist-info" ] && exit 0

rm -rf "$home"
options=(-q --no-deps --only-binary :all: --python-version 3.12 --target "$home" "harbor==$version")
if [ -x "$root/.venv/bin/uv" ]; then
    UV_NATIVE_TLS=1 "$root/.venv/bin/uv" pip install -p "$root/.venv/bin/python" "${options[@]}"
else
    "$root/.venv/bin/python" -m pip install "${options[@]}"
fi
