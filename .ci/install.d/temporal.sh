#!/usr/bin/env bash
# Temporal's development server, for the tests and for `make cluster`.
set -euo pipefail
prefix="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/temporal"
[ -x "$prefix/bin/temporal" ] ||
    micromamba create -q -y -p "$prefix" --override-channels -c conda-forge temporalio-cli=1.7
