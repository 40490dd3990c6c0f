#!/bin/sh
# The OpenViking server, which the memory tests talk to. It is AGPL and large, so it gets an
# environment of its own.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
target="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/openviking"
version=0.5.2
[ -f "$target/installed-$version" ] && exit 0

rm -rf "$target"
"$root/.venv/bin/python" -m venv "$target"
if [ -x "$root/.venv/bin/uv" ]; then
    UV_NATIVE_TLS=1 "$root/.venv/bin/uv" pip install -q -p "$target/bin/python" "openviking==$version"
else
    "$target/bin/pip" install -q --no-compile "openviking==$version"
fi
touch "$target/installed-$version"
