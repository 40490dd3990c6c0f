"""The tests that every sandbox passes. They need pytest, and GNU coreutils in the sandbox.

class TestMine(SandboxSuite):
    @pytest.fixture
    def sandbox(self):
        return ab.Sandbox("mine")
"""

from __future__ import annotations

import asyncio
import os
import random
import shlex
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from anabranch._files.entry import Entry
from anabranch._files.tree import Tree
from anabranch._objects import Blob
from anabranch._secrets import Secret
from anabranch._session.placement import Sandbox, settings_of
from anabranch.sandboxes import Workspace
from anabranch.sandboxes._workspace import state_of

__all__ = ["SandboxSuite"]

_AWKWARD: dict[str, str | bytes] = {
    "empty": b"",
    "bytes.bin": bytes(range(256)) * 300,
    "crlf.txt": b"\xef\xbb\xbfone\r\ntwo",
    "latin1.txt": "café\n".encode("latin-1"),
    "a b/$route.tsx": "dollar",
    "文書/ファイル.md": "script",
    "-rf": "dash",
    "quote'\"`id`\\n*": "quotes",
    "two\nlines ": "newline",
    "/".join(["long" * 20] * 4): "long",
}
_SLEEP = f"sleep 42{os.getpid()}"
_SLEEPERS = f"grep -sla 'slee[p].42{os.getpid()}' /proc/[0-9]*/cmdline | wc -l"


def _start(sandbox: Sandbox, files: Mapping[str, str | bytes] = {}) -> Workspace:
    return Workspace(Tree.of(files), sandbox)


def _fork(workspace: Workspace) -> Workspace:
    return Workspace(state_of(workspace).tree, state_of(workspace).sandbox)


def _next(workspace: Workspace) -> Workspace:
    state = state_of(workspace)
    return Workspace(state.tree, state.sandbox, scratch=state.scratch)


def _with(sandbox: Sandbox, **changes: Any) -> Sandbox:
    return Sandbox(sandbox.spec, **settings_of(sandbox) | changes)


def _ok(workspace: Workspace, command: str) -> str:
    result = workspace.run(command)
    assert result.exit_code == 0, f"{command}: {result}"
    return result.stdout


class SandboxSuite:
    """Subclass it, under a name that begins with `Test`, and override `sandbox`."""

    @pytest.fixture
    def sandbox(self) -> Sandbox:
        """The placement under test."""
        raise NotImplementedError("Override the `sandbox` fixture to return your ab.Sandbox.")

    def test_streams_and_exit_code_are_exact(self, sandbox: Sandbox) -> None:
        workspace = _start(sandbox)
        result = workspace.run(r"printf 'a\r\n\n é\377'; printf 'no end' >&2; exit 7")
        assert (result.exit_code, result.stdout, result.stderr) == (7, "a\r\n\n é\ufffd", "no end")
        assert not result.timed_out
        assert state_of(workspace).confinement

    @pytest.mark.parametrize(
        ("command", "code"), [("", 0), ("exit 124", 124), ("kill -9 $$", 137), ("no-such-x", 127)]
    )
    def test_failure_is_a_result(self, sandbox: Sandbox, command: str, code: int) -> None:
        result = _start(sandbox).run(command)
        assert (result.exit_code, result.timed_out) == (code, False)

    def test_stdin(self, sandbox: Sandbox) -> None:
        workspace = _start(sandbox)
        data = bytes(range(256)) * 2000
        workspace.run("cat >copy", stdin=data)
        assert workspace.read("copy") == data
        assert workspace.run("true", stdin=data).exit_code == 0
        assert _ok(workspace, "cat") == ""

    def test_files_go_there_and_back_byte_for_byte(self, sandbox: Sandbox) -> None:
        tree = Tree.of(_AWKWARD).update(
            {
                "run.sh": Entry(Blob(b"#!/bin/sh\necho ran\n"), "exec"),
                "link": Entry(Blob(b"crlf.txt"), "link"),
                "dangling": Entry(Blob(b"/no/such/file"), "link"),
                "not-utf8-\udcff": Entry(Blob(b"name")),
            }
        )
        workspace = Workspace(tree, sandbox)
        assert _ok(workspace, "./run.sh") == "ran\n"
        assert state_of(workspace).tree == tree
        _ok(workspace, "mkdir .copy && cp -PR ./* .copy")
        assert state_of(workspace).tree.folder(".copy") == tree

    def test_every_kind_of_change_is_kept_even_after_a_failure(self, sandbox: Sandbox) -> None:
        names = ["edit", "gone", "mode", "to-link", "to-folder", "to-file/a", "old/a", "deep/er/a"]
        workspace = _start(sandbox, dict.fromkeys(names, "1\n"))
        before = state_of(workspace).tree
        workspace.run(
            "echo 2 >edit; rm gone; chmod +x mode; ln -sf edit to-link; rm -r deep; mv old new; "
            "rm to-folder; mkdir to-folder; echo 3 >to-folder/a; rm -r to-file; echo 4 >to-file; "
            "ln edit hard; mkfifo pipe; mkdir shut; echo 5 >shut/a; chmod 0 shut/a shut; false"
        )
        assert {path: (e.mode, e.blob.read()) for path, e in state_of(workspace).tree.items()} == {
            "edit": ("file", b"2\n"),
            "hard": ("file", b"2\n"),
            "mode": ("exec", b"1\n"),
            "new/a": ("file", b"1\n"),
            "shut/a": ("file", b"5\n"),
            "to-file": ("file", b"4\n"),
            "to-folder/a": ("file", b"3\n"),
            "to-link": ("link", b"edit"),
        }
        found = _ok(Workspace(before, sandbox), "find . -mindepth 1 -printf '%P %y\n'")
        folders = ["deep d", "deep/er d", "old d", "to-file d"]
        assert sorted(found.splitlines()) == sorted([*(f"{name} f" for name in names), *folders])

    def test_an_edit_that_keeps_size_and_time_is_seen(self, sandbox: Sandbox) -> None:
        workspace = _start(sandbox)
        for digit in "012":
            workspace.write("n", "x")
            _ok(workspace, f"cp -p n .then; printf {digit} 1<>n; touch -r .then n; rm .then")
            assert workspace.read("n") == digit.encode()

    def test_ignored_files_are_not_tracked(self, sandbox: Sandbox) -> None:
        workspace = _start(sandbox, {".gitignore": "build/\n*.log\n", "build/tracked": "1\n"})
        _ok(
            workspace,
            "mkdir .git cache venv; echo '*' >cache/.gitignore; echo 2 >build/tracked; "
            "touch .git/HEAD .env a.log build/new cache/a venv/pyvenv.cfg kept",
        )
        assert set(workspace.files) == {".gitignore", "build/tracked", "kept"}
        assert workspace.read("build/tracked") == b"2\n"
        _ok(workspace, "echo build/ >.gitignore")
        assert "a.log" in workspace.files

    def test_scratch_follows_a_chain_and_reaches_no_other(self, sandbox: Sandbox) -> None:
        first = _start(sandbox, {".gitignore": "build/\n", "a": "1"})
        _ok(first, 'mkdir build empty; echo x >build/x; echo y >"${TMPDIR:-/tmp}/y"; chmod 400 a')
        look = 'cat build/x "${TMPDIR:-/tmp}/y" 2>/dev/null; ls; stat -c %a a'
        assert _ok(_next(first), look) == "x\ny\na\nbuild\nempty\n400\n"
        assert _ok(_next(first), look) == "a\n644\n", "a token is good for one taker"
        assert _ok(_fork(first), look) == "a\n644\n"

    def test_the_home_folder_reaches_no_other_chain(self, sandbox: Sandbox) -> None:
        first = _start(sandbox)
        _ok(first, "echo installed >~/.anabranch-conformance")
        assert _ok(first, "cat ~/.anabranch-conformance") == "installed\n"
        del first  # Its box is now the one to be lent next.
        assert _start(sandbox).run("cat ~/.anabranch-conformance").exit_code == 1

    def test_a_file_replaces_scratch_that_is_in_its_way(self, sandbox: Sandbox) -> None:
        workspace = _start(sandbox, {".gitignore": "x*\n", "real/keep": "1"})
        _ok(workspace, "ln -s real xlink; mkdir -p xfolder/inner")
        workspace.write("xlink/new", "2")
        workspace.write("xfolder", "3")
        assert _ok(workspace, "cat xlink/new xfolder; ls real") == "23keep\n"

    def test_branches_at_once_see_only_their_own_files(self, sandbox: Sandbox) -> None:
        def branch(number: int) -> dict[str, bytes]:
            workspace = _start(sandbox, {"shared": "s", f"in{number}": str(number)})
            asyncio.run(workspace.arun("cat in* shared >out; rm shared"))  # Each on its own loop.
            return dict(workspace.files)

        with ThreadPoolExecutor(6) as threads:
            for number, files in enumerate(threads.map(branch, range(6))):
                assert files == {f"in{number}": b"%d" % number, "out": b"%ds" % number}

    def test_background_processes_end_with_their_command(self, sandbox: Sandbox) -> None:
        workspace = _start(sandbox)
        started = "until [ -e up ]; do sleep 0.01; done"
        _ok(workspace, f"(setsid sh -c ': >up; exec {_SLEEP}' &); {_SLEEP} & {started}")
        assert _ok(workspace, _SLEEPERS) == "0\n"

    def test_a_time_out_ends_every_process(self, sandbox: Sandbox) -> None:
        workspace = _start(sandbox)
        command = f"trap '' TERM; echo so far | tee kept; setsid {_SLEEP} & {_SLEEP}"
        result = workspace.run(command, timeout=1.5)
        assert (result.timed_out, result.exit_code, result.stdout) == (True, 124, "so far\n")
        assert workspace.read("kept") == b"so far\n"
        assert _ok(workspace, _SLEEPERS) == "0\n"

    def test_cancelling_ends_every_process(self, sandbox: Sandbox) -> None:
        workspace = _start(sandbox)

        async def cancel_after(seconds: float) -> None:
            running = workspace.arun(f"touch began; setsid {_SLEEP} & {_SLEEP}")
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(seconds):
                    await running

        # At every stage of starting, and at last in mid-command.
        for seconds in (0.002, 0.01, 0.05, 0.3, 2, 10):
            if "began" not in workspace.files:
                asyncio.run(cancel_after(seconds))
        assert "began" in workspace.files
        assert _ok(workspace, _SLEEPERS) == "0\n"

    def test_output_is_bounded(self, sandbox: Sandbox) -> None:
        result = _start(_with(sandbox, max_output=1000)).run("seq 100000; seq 2000 >&2")
        for text, last in ((result.stdout, 100_000), (result.stderr, 2000)):
            whole = "".join(f"{number}\n" for number in range(1, last + 1))
            assert text == f"{whole[:500]}\n[{len(whole) - 1000:,} bytes left out]\n{whole[-500:]}"

    def test_only_the_given_variables_arrive(
        self, sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setenv("CONFORMANCE_KEY", "inherited")
        value = "it's $HOME `id`\né"
        look = 'printf %s "$job${CONFORMANCE_KEY-}"'
        assert _ok(_start(_with(sandbox, env={"job": value})), look) == value
        assert _ok(_start(sandbox), look) == ""

    def test_a_secret_arrives_and_is_scrubbed(self, sandbox: Sandbox) -> None:
        workspace = _start(_with(sandbox, env={"TOKEN": Secret("conformance-secret")}))
        result = workspace.run('echo ${#TOKEN} $TOKEN; echo $TOKEN | tee file "n-$TOKEN" >&2')
        assert (result.stdout, result.stderr) == ("18 [secret]\n", "[secret]\n")
        assert dict(workspace.files) == {"file": b"[secret]\n", "n-[secret]": b"[secret]\n"}
        assert _ok(Workspace(state_of(workspace).tree, sandbox), "cat ./* | wc -c") == "18\n"

    def test_output_does_not_depend_on_the_box(self, sandbox: Sandbox) -> None:
        first = _start(sandbox, {"a/b": ""})
        second = _start(sandbox, {"a/b": ""})
        look = "pwd; realpath a/b"
        assert _ok(first, look) == (seen := _ok(second, look))
        assert second.read(seen.split()[1]) == b"", "file tools take the paths that the shell gives"

    def test_random_edits_on_random_branches(self, sandbox: Sandbox) -> None:
        chance = random.Random(4)
        branches = [_start(sandbox)]
        for step in range(10):
            workspace = chance.choice((_fork, _next))(chance.choice(branches))
            branches.append(workspace)
            expected = dict(workspace.files)
            script = []
            for by_shell in (False, False, True, True):
                path = "/".join(chance.choices("ab", k=chance.randint(1, 3)))
                for other in [p for p in expected if f"{p}/".startswith(f"{path}/")] + [
                    p for p in expected if path.startswith(f"{p}/")
                ]:
                    del expected[other]
                    if by_shell:
                        script.append(f"rm {other}")
                    else:
                        workspace.delete(other)
                expected[path] = b"%d" % step
                if by_shell:
                    quoted = shlex.quote(path)
                    script.append(f"mkdir -p {quoted}; rm -r {quoted}; printf {step} >{quoted}")
                else:
                    workspace.write(path, expected[path])
            script.append("grep -r '' .")
            seen = _ok(workspace, "set -e; " + "; ".join(script))
            assert dict(workspace.files) == expected
            assert set(seen.split()) == {f"./{p}:{data.decode()}" for p, data in expected.items()}
