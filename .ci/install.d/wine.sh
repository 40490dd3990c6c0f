#!/usr/bin/env bash
# Wine, and Windows' Python with this project's dependencies, for tests/windows.
set -euo pipefail
root="$(cd "$(dirname "$0")/../.." && pwd)"
home="${ANABRANCH_DEV_TOOLS:-$HOME/.cache/anabranch-dev}/wine"
mkdir -p "$home"

if ! { command -v wine && command -v x86_64-w64-mingw32-gcc; } >/dev/null; then
    apt-get -o DPkg::Lock::Timeout=600 update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qq -y \
        --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
fi

# Python 3.12 and later call a function that Debian's Wine 8 lacks.
[ -f "$home/python/python.exe" ] ||
    micromamba create -q -y -p "$home/python" --platform win-64 \
        --override-channels -c conda-forge python=3.11
# It would hide Lib, since Wine ignores case.
rm -rf "$home/python/lib"

# Extensions written in Rust, such as Pydantic's, need a library that Wine 8 lacks too.
[ -f "$home/python/bcryptprimitives.dll" ] ||
    x86_64-w64-mingw32-gcc -shared -o "$home/python/bcryptprimitives.dll" -x c - -ladvapi32 <<'C'
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) {
    return SystemFunction036(data, (ULONG)size);
}
C

UV_SYSTEM_CERTS=1 "$root/.venv/bin/uv" pip install -q --python "$root/.venv/bin/python" \
    --target "$home/python/Lib/site-packages" --python-platform windows --python-version 3.11 \
    --only-binary :all: --constraints "$root/requirements.lock" \
    --requirements "$root/pyproject.toml" --extra web --extra mcp --extra postgres \
    httpx httpx-sse hypothesis jsonschema pytest pytest-asyncio pytest-timeout
# Its metadata. The tests say where its source is.
cp -r "$root"/.venv/lib/python3*/site-packages/anabranch-*.dist-info "$home/python/Lib/site-packages"

if [ ! -f "$home/prefix/ready" ]; then
    export WINEPREFIX="$home/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml="
    wine winecfg -v win10 </dev/null
    wineserver -w
    touch "$home/prefix/ready"
fi
