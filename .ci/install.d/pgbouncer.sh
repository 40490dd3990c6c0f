#!/usr/bin/env bash
# PgBouncer, for the tests. It is unpacked rather than installed, so that no service starts.
set -euo pipefail
target="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/pgbouncer"
[ -x "$target/usr/sbin/pgbouncer" ] && exit 0
mkdir -p "$target"
cd "$target"
apt-get update -qq
apt-get download -qq pgbouncer
libraries=$(dpkg-deb -f pgbouncer_*.deb Depends | tr , '\n' | grep '^ *lib' | paste -sd,)
DEBIAN_FRONTEND=noninteractive apt-get satisfy -qq -y --no-install-recommends "$libraries"
dpkg-deb -x pgbouncer_*.deb .
