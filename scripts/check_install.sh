#!/usr/bin/env bash
# Installs the last commit in three ways, each in a new environment, and uses it from another folder.
# It needs the package index, and the embedded model unless ANABRANCH_MODEL names another.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
viewer=
trap '[ -z "$viewer" ] || kill "$viewer"; rm -rf "$work"' EXIT
export HF_HUB_DISABLE_TELEMETRY=1 PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONDONTWRITEBYTECODE PYTHONPATH ANABRANCH_STORE VIRTUAL_ENV
git clone --quiet "$repository" "$work/source"
from_git="git+file://$work/source"

# The pip that comes with Python 3.11 may be too old to read `NAME @ git+file:///...`.
pip="$work/pip/bin/pip"
"${PYTHON:-python3}" -m venv "$work/pip"
"$pip" install --quiet --upgrade pip

# install NAME REQUIREMENT...: a new environment, and an empty folder to work in.
install() {
  echo "== $*"
  bin="$work/$1/bin"
  "${PYTHON:-python3}" -m venv --without-pip "$work/$1"
  mkdir "$work/in-$1"
  cd "$work/in-$1"
  shift
  "$pip" --python "$bin/python" install --quiet --no-compile "$@"
}

showcase() {
  cp -R "$work/source/examples" .
  "$bin/python" examples/implement.py >showcase.txt
  grep "The tests pass" showcase.txt
}

view() {
  "$bin/anabranch" ui >address.txt &
  viewer=$!
  until grep -q token= address.txt; do
    kill -0 "$viewer"
    sleep 0.2
  done
  "$bin/python" - "$(grep -o 'http://.*' address.txt)" <<'PYTHON'
import re, sys
from urllib.parse import urljoin
from urllib.request import ProxyHandler, Request, build_opener

address, fetch = sys.argv[1], build_opener(ProxyHandler({})).open
headers = {"Authorization": "Bearer " + re.search("token=([^#]+)", address)[1]}


def get(path):
    return fetch(Request(urljoin(address, path), headers=headers), timeout=60).read().decode()


assets = re.findall(r'(?:src|href)="([^"#]+)"', get("/"))
assert assets and all(map(get, assets))
assert "Implement" in get("/viewer/runs")
print(f"The viewer serves its page, {len(assets)} assets and the run.")
PYTHON
  kill "$viewer"
  wait "$viewer" || true
  viewer=
}

# names EXTRA COMMAND...: the command fails, and says which extra to install.
names() {
  local extra=$1
  shift
  if "$@" 2>error.txt; then exit 1; fi
  grep -F "anabranch[$extra] @ $from_git" error.txt
}

install base "anabranch @ $from_git"
cat >hello.py <<'PYTHON'
import anabranch as ab
from anabranch.testing import ScriptedModel, call
from anabranch.tools import coding

agent, memory = ab.Agent("Greet.", tools=coding), ab.Memory(scope="ada")
model = ScriptedModel(call("write_file", path="hello.txt", content="Hello."), "Done.")
run = ab.run(agent, ab.Session("Hi."), id="hello", model=model)
assert ab.replay(agent, "hello").result.files["hello.txt"] == b"Hello."
assert memory.add("Ada drinks tea").id == memory.search("tea")[0].id
PYTHON
"$bin/python" hello.py
"$bin/anabranch" why hello
names local env ANABRANCH_MODEL=local "$bin/python" -c 'import anabranch as ab; ab.Agent("")(ab.Session("Hi."))'
names web "$bin/anabranch" ui
"$pip" wheel --quiet --no-deps --wheel-dir "$work/dist" "$work/source"

install wheel "$(echo "$work"/dist/*.whl)[local]"
showcase
view

install git "anabranch[local] @ $from_git"
showcase
view
echo "Every install works."
