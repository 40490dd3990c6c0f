#!/usr/bin/env bash
# Git LFS, for the tests of repositories that use it.
set -euo pipefail
command -v git-lfs >/dev/null && exit 0
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends git-lfs
