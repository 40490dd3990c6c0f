#!/usr/bin/env bash
# The real clients of the chat protocols, for the tests: Vercel's AI SDK and AG-UI's.
set -euo pipefail
home="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/chat-clients"
packages=(ai@6.0.343 @ag-ui/client@1.0.5 zod@4.6.7)
[ "$(cat "$home/installed" 2>/dev/null)" = "${packages[*]}" ] && exit 0

rm -rf "$home"
mkdir -p "$home/bin"
if ! command -v npm >/dev/null; then
    micromamba create -q -y -p "$home/node" --override-channels -c conda-forge nodejs=22
    PATH="$home/node/bin:$PATH"
fi
npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts --prefix "$home" \
    "${packages[@]}"
ln -s "$(command -v node)" "$home/bin/"
echo "${packages[*]}" >"$home/installed"
