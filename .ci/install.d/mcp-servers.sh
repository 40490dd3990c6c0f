#!/usr/bin/env bash
# Third-party MCP servers for the tests: two in Python, and one in Node of an older protocol.
set -euo pipefail
root="$(cd "$(dirname "$0")/../.." && pwd)"
home="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/mcp-servers"
python_version=2026.10.19
node_version=2026.8.31
[ -f "$home/installed-$python_version-$node_version" ] && exit 0

rm -rf "$home"
mkdir -p "$home/bin"
packages=("mcp-server-time==$python_version" "mcp-server-git==$python_version")
if [ -x "$root/.venv/bin/uv" ]; then
    "$root/.venv/bin/python" -m venv --without-pip "$home/python"
    UV_NATIVE_TLS=1 "$root/.venv/bin/uv" pip install -q -p "$home/python/bin/python" "${packages[@]}"
else
    "$root/.venv/bin/python" -m venv "$home/python"
    "$home/python/bin/pip" install -q "${packages[@]}"
fi
if ! command -v npm >/dev/null; then
    micromamba create -q -y -p "$home/node" --override-channels -c conda-forge nodejs=22
    PATH="$home/node/bin:$PATH"
fi
npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts --prefix "$home" \
    "@modelcontextprotocol/server-filesystem@$node_version"
ln -s "$(command -v node)" "$home"/python/bin/mcp-server-{time,git} "$home/bin/"
touch "$home/installed-$python_version-$node_version"
