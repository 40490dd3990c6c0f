#!/usr/bin/env bash
# Runs the sandbox conformance suite against the real OpenSandbox server on a Docker daemon.
#
# Run it as root on Debian, after `make test`, with docker.io, debootstrap and iproute2 installed.
# It starts a daemon of its own, in namespaces that have only loopback, and touches no other.
# The daemon inside each container is the stand-in, tests/support/execd.py.
set -euo pipefail
repo="$(cd "$(dirname "$0")/.." && pwd)"
tools="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/opensandbox"
server_version=1.1.1

if [ "${1-}" != --inside ]; then
    [ "$(id -u)" = 0 ] || { echo "Run this as root: it starts a Docker daemon." >&2; exit 2; }
    for program in dockerd docker debootstrap ip unshare; do
        command -v $program >/dev/null || { echo "$program is not installed." >&2; exit 2; }
    done
    mkdir -p "$tools"
    if [ ! -e "$tools/server/installed-$server_version" ]; then
        "$repo/.venv/bin/python" -m venv --clear "$tools/server"
        "$tools/server/bin/pip" install -q --no-compile "opensandbox-server==$server_version"
        touch "$tools/server/installed-$server_version"
    fi
    if [ ! -e "$tools/image.tar" ]; then
        rm -rf --one-file-system "$tools/rootfs"
        unshare --mount debootstrap --variant=minbase --include=python3 bookworm "$tools/rootfs" \
            >"$tools/debootstrap.log"
        tar -C "$tools/rootfs" --exclude='./var/cache/apt/*' -cf "$tools/image.new" .
        mv "$tools/image.new" "$tools/image.tar"
        rm -rf --one-file-system "$tools/rootfs"
    fi
    work="$(mktemp -d)"
    trap 'rm -rf --one-file-system "$work"' EXIT
    # Whatever starts in there ends with the first process of its namespace.
    unshare --net --pid --fork --kill-child --mount-proc bash "$0" --inside "$work" "$@"
    exit
fi

work="$2"
shift 2
cd "$work"
trap '[ $? = 0 ] || tail -n 20 "$work"/*.log >&2' EXIT
wait_for() {
    for _ in $(seq 240); do "$@" >/dev/null 2>&1 && return; sleep 0.5; done
    "$@"
}

ip link set lo up
mount -t tmpfs tmpfs /run
[ ! -d /etc/docker ] || mount -t tmpfs tmpfs /etc/docker
export DOCKER_HOST="unix://$work/docker.sock" DOCKER_CONFIG="$work/client"
dockerd --host "$DOCKER_HOST" --data-root "$work/data" --exec-root "$work/exec" \
    --pidfile "$work/docker.pid" --bridge=none --iptables=false --ip6tables=false \
    --ip-forward=false --ip-masq=false >dockerd.log 2>&1 &
wait_for docker info

# One image serves as the sandbox and as the source of /execd and /bootstrap.sh.
{ echo '#!/usr/bin/python3 -IS'; cat "$repo/tests/support/execd.py"; } >execd
printf '#!/bin/sh\n/opt/opensandbox/execd &\nexec "$@"\n' >bootstrap.sh
chmod +x execd bootstrap.sh
cp "$tools/image.tar" image.tar
tar -rf image.tar ./execd ./bootstrap.sh
docker import image.tar anabranch-test:1 >/dev/null

export OPEN_SANDBOX_DOMAIN=127.0.0.1:8080 OPEN_SANDBOX_API_KEY=opensandbox-test-key
cat >server.toml <<TOML
[server]
host = "127.0.0.1"
port = 8080
api_key = "$OPEN_SANDBOX_API_KEY"
[runtime]
type = "docker"
execd_image = "anabranch-test:1"
[docker]
network_mode = "host"
[store]
type = "sqlite"
path = "$work/server.db"
TOML
HOME="$work" "$tools/server/bin/opensandbox-server" --config server.toml >server.log 2>&1 &
wait_for bash -c '</dev/tcp/127.0.0.1/8080'

cd "$repo"
ANABRANCH_TEST_OPENSANDBOX=anabranch-test:1 \
    .venv/bin/pytest -p no:cacheprovider tests/sandboxes/test_opensandbox_real.py "$@"
left="$(docker ps --all --quiet)"
[ -z "$left" ] || { echo "Containers were left behind: $left" >&2; exit 1; }
echo "No container was left behind."
