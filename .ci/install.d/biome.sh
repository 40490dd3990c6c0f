#!/usr/bin/env bash
# Biome, which lints and formats the viewer's JavaScript and CSS.
set -euo pipefail
home="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/biome"
package=@biomejs/biome@2.6.12
[ "$(cat "$home/installed" 2>/dev/null)" = "$package" ] && exit 0

rm -rf "$home"
mkdir -p "$home"
if ! command -v npm >/dev/null; then
    micromamba create -q -y -p "$home/node" --override-channels -c conda-forge nodejs=22
    PATH="$home/node/bin:$PATH"
fi
npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts --prefix "$home" \
    "$package"
# The program itself, which needs no Node. npm may also have taken one for musl.
programs=("$home"/node_modules/@biomejs/cli-*[46]/biome)
ln -s "${programs[0]}" "$home/biome"
echo "$package" >"$home/installed"
