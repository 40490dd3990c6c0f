"""Errors give a command that fits the way Anabranch was installed, and none asks for it by name."""

import json
import re
import shlex
import sys
from importlib.metadata import distribution

import pytest
from support import ROOT

import anabranch as ab
from anabranch.stores.care import unpack

BY_NAME = re.compile(
    r"""(install|uv add)( +-\S+)* +[`"']?anabranch(?![-\w/])(?!(\[[^\]]*\])? @)"""
    r"""|`anabranch\[[^\]]*\]`""",
)
GIT = {"url": "https://example.com/a.git", "vcs_info": {"vcs": "git", "commit_id": "c0ffee"}}


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    """Puts first on the path the record that an installer leaves."""

    def install(origin):
        record = tmp_path / "site/anabranch-0.1.0.dist-info"
        record.mkdir(parents=True)
        metadata = distribution("anabranch").read_text("METADATA")
        (record / "METADATA").write_text(metadata, encoding="utf-8")
        if origin is not None:
            (record / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.syspath_prepend(record.parent)

    return install


def arguments(message):
    words = shlex.split(message.rpartition(": ")[2])
    start = max(words.index("install"), words.index(sys.executable))
    return words[start + 1 :]


@pytest.fixture
def hint(monkeypatch):
    """What to install, by the error of a feature whose extra is missing."""

    def ask():
        monkeypatch.setitem(sys.modules, "opentelemetry", None)
        monkeypatch.delitem(sys.modules, "anabranch.otel", raising=False)
        with pytest.raises(ab.MissingExtra) as raised:
            __import__("anabranch.otel")
        return arguments(str(raised.value))

    return ask


def test_an_editable_clone(installed_from, hint, tmp_path):
    clone = tmp_path / "Ada's clone $HOME"
    clone.mkdir()
    installed_from({"url": clone.as_uri(), "dir_info": {"editable": True}})
    assert hint() == ["-e", f"{clone}[otel]"]


@pytest.mark.parametrize("kind", ["dir_info", "archive_info"])
def test_a_folder_or_a_wheel(installed_from, hint, tmp_path, kind):
    installed_from({"url": tmp_path.as_uri(), kind: {}})
    assert hint() == [f"anabranch[otel] @ {tmp_path.as_uri()}"]


def test_git_stays_at_its_commit(installed_from, hint):
    installed_from(GIT | {"subdirectory": "lib"})
    assert hint() == ["anabranch[otel] @ git+https://example.com/a.git@c0ffee#subdirectory=lib"]


@pytest.mark.parametrize("origin", [None, {"url": "file:///gone/a.whl", "archive_info": {}}])
def test_with_no_source_it_names_the_dependencies(installed_from, hint, origin):
    installed_from(origin)
    assert hint() == ["opentelemetry-api>=1.30"]


def test_no_extra_depends_on_anabranch_by_name():
    assert not [line for line in distribution("anabranch").requires if "anabranch" in line]


@pytest.mark.parametrize(
    ("origin", "wanted"),
    [
        (GIT, ["anabranch @ git+https://example.com/a.git"]),
        ({"url": ROOT.as_uri(), "dir_info": {"editable": True}}, ["-e", str(ROOT)]),
        ({"url": "https://example.com/a.whl", "archive_info": {}}, ["NEWER.whl"]),
    ],
)
def test_a_newer_pack_says_how_to_upgrade(installed_from, tmp_path, origin, wanted):
    installed_from(origin)
    newer = bytearray((ROOT / "examples/slogan.run").read_bytes())
    newer[len(b"anabranch pack\n\0")] = 99
    (tmp_path / "newer.run").write_bytes(newer)
    with pytest.raises(ab.StoreError, match="Upgrade") as raised:
        unpack(tmp_path / "newer.run")
    assert arguments(str(raised.value)) == ["--force-reinstall", *wanted]


def test_nothing_tells_a_reader_to_install_it_by_name():
    for bare in ('pip install "anabranch[web]"', "pip install -U anabranch", "`anabranch[mcp]`"):
        assert BY_NAME.search(bare)
    patterns = ["README.md", "docs/*.md", "examples/*.py", "src/**/*.py", "src/**/*.js"]
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    assert [file for file in files if BY_NAME.search(file.read_text(encoding="utf-8"))] == []
