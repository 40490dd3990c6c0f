#!/usr/bin/env bash
# Docker and Podman, and an image for them that needs no registry. The tests start their own engine.
set -euo pipefail
tools="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/docker"
[ -e "$tools/image.tar" ] && [ -x /usr/sbin/dockerd ] && [ -x /usr/bin/podman ] && exit 0
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    docker.io podman iproute2 git python3 >/dev/null

# The image is a few of this machine's Debian packages, with the libraries that they load.
packages=(bash dash coreutils findutils tar gzip grep sed mawk util-linux git)
packages+=($(dpkg-query -W -f '${db:Status-Abbrev}${Package}\n' 'python3*-minimal' \
    'libpython3.*-minimal' 'libpython3.*-stdlib' | sed -n 's/^ii //p'))
root="$(mktemp -d)"
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
mkdir -p "$root"/{etc,root,tmp,var/tmp} "$tools"
chmod 1777 "$root"/{tmp,var/tmp}
for folder in bin sbin lib lib64; do
    mkdir -p "$root/usr/$folder"
    ln -s "usr/$folder" "$root/$folder"
done
mapfile -t files < <(dpkg -L "${packages[@]}" | grep -E '^/(usr/)?(s?bin|lib|share/git-core)/' |
    while read -r file; do [ ! -f "$file" ] || echo "$file"; done)
printf '%s\n' "${files[@]}" | tar -c -T - 2>/dev/null | tar -x --keep-directory-symlink -C "$root"
{ printf '%s\n' "${files[@]}" | grep -E '/s?bin/|\.so$' | xargs ldd 2>/dev/null || :; } |
    grep -oP '\s\K/\S+(?= \()' | sort -u |
    tar -ch --hard-dereference -T - 2>/dev/null | tar -x --keep-directory-symlink -C "$root"
printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n' >"$root/etc/passwd"
echo 'root:x:0:' >"$root/etc/group"
tar -cf "$tools/image.new" -C "$root" .
mv "$tools/image.new" "$tools/image.tar"
