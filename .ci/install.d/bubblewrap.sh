#!/usr/bin/env bash
# bubblewrap, for the sandbox tests.
set -euo pipefail
command -v bwrap >/dev/null && exit 0
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends bubblewrap
