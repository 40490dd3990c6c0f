#!/usr/bin/env bash
# PostgreSQL with pgvector, for the tests.
set -euo pipefail
tools="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}"
link="$tools/postgres"
[ -x "$link/bin/initdb" ] && exit 0
mkdir -p "$tools"
prefix="$link"
# The server refuses to run as root, and the plain user that it runs as cannot enter root's home.
if [ "$(id -u)" = 0 ] && ! runuser -u nobody -- test -x "$tools"; then
    prefix=/opt/anabranch-dev/postgres
fi
[ -x "$prefix/bin/initdb" ] ||
    micromamba create -q -y -p "$prefix" --override-channels -c conda-forge postgresql=18 pgvector
[ "$prefix" = "$link" ] || ln -sfn "$prefix" "$link"
