"""What a confined command cannot reach, tried on files and listeners that the tests make."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT, need
from support.confinement import require

import anabranch as ab
from anabranch.sandboxes import CommandResult
from anabranch.sandboxes._local.launcher import landlock_version
from anabranch.sandboxes._local.mechanisms import Landlock
from anabranch.tools import shell


@pytest.fixture(params=["bubblewrap", "landlock"])
def mechanism(request):
    require(request.param)
    return request.param


@pytest.fixture
def run(mechanism):
    def run(command, files=None, spec=f"local:{mechanism}", **settings):
        session = ab.Session("Go.", files=files, sandbox=ab.Sandbox(spec, **settings))
        return shell.call(session, command=command).output

    return run


@pytest.fixture
def canary(tmp_path):
    (tmp_path / "outside").mkdir()
    (path := tmp_path / "outside/canary").write_text("tweet")
    return path


def python(code):
    return f"python -IS -c {shlex.quote(code)}"


def test_files_outside_are_neither_read_nor_changed(run, canary):
    attempts = [
        "cat {}",
        "ln -s {} l; cat l",
        "ln {} h; cat h",
        "cat /proc/1/root{}",
        "echo x >>{}",
    ]
    attempts += ["truncate -s 0 {}", "touch {}.new", "mv {} stolen", "rm {}", "ls $(dirname {})/"]
    script = "\n".join(attempt.format(canary) for attempt in attempts)
    assert run(script).stdout == ""
    assert {p.name: p.read_text() for p in canary.parent.iterdir()} == {"canary": "tweet"}
    assert "tweet" in run(script, spec="local:unconfined").stdout, "the attempts are real"
    assert not canary.exists()


def test_modes_and_times_outside_stay_as_they_are(run, canary):
    before = canary.stat()
    attempts = [f"chmod 777 {canary}", f"touch -c {canary}", f"chown {os.getuid()} {canary}"]
    attempts += [f"ln -s {canary} l; chmod 600 l", f"cd {canary.parent}; chmod 600 canary"]
    attempts += [python(f"import os; os.fchmod(os.open('{canary}', os.O_RDONLY), 0)")]
    attempts += [python(f"import os; os.setxattr('{canary}', 'user.x', b'x')")]
    run("\n".join(attempts), read_only=[canary.parent])
    assert (canary.stat().st_mode, canary.stat().st_ctime_ns) == (
        before.st_mode,
        before.st_ctime_ns,
    )
    inside = f"ln -s {canary} l; touch -h l; mkdir d; echo >d/f; cp -a d e; tar c d l | tar x -C ~"
    assert run(f"set -e; {inside}; chmod -R u+x .; install -m 700 d/f $TMPDIR").exit_code == 0


def test_home_store_and_the_imported_folder_are_hidden(run, tmp_path, monkeypatch, default_store):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    hidden = [tmp_path / "home/key", default_store / "canary", tmp_path / "project/.env"]
    for path in hidden:
        path.parent.mkdir(exist_ok=True)
        path.write_text("tweet")
    assert run(f"cat ~/key .env {shlex.join(map(str, hidden))}", tmp_path / "project").stdout == ""


def test_a_read_only_folder_is_readable_and_no_more(run, canary):
    script = f"cat {canary}; echo x >{canary}; rm {canary}; touch {canary}.new"
    assert run(script, read_only=[canary.parent]).stdout == "tweet"
    assert {p.name: p.read_text() for p in canary.parent.iterdir()} == {"canary": "tweet"}


def test_a_read_only_folder_may_not_show_other_branches(run, tmp_path):
    with pytest.raises(ab.SandboxError, match="other branches"):
        run("true", read_only=[tempfile.gettempdir()])
    with pytest.raises(ab.SandboxError, match="does not exist"):
        run("true", read_only=[tmp_path / "missing"])


def test_a_link_left_by_a_command_does_not_lead_us_outside(mechanism, canary, tmp_path):
    (shown := tmp_path / "shown/inner").mkdir(parents=True)
    sandbox = ab.Sandbox(f"local:{mechanism}")
    session = ab.Session(
        "Go.", files={".gitignore": "out\n", "sub/canary": "ours"}, sandbox=sandbox
    )
    away = canary.parent
    script = f"rm -r sub; ln -s {away} sub; ln -s {away} out; ln -s {canary} link; "
    script += f"ln -s /oldroot{away} $TMPDIR/{shown.parts[2]}"
    linked = shell.call(session, command=script)
    assert linked.files["link"] == os.fsencode(canary)
    later = linked.write("out/canary", "ours").to(ab.Sandbox(sandbox.spec, read_only=[shown]))
    assert shell.call(later, command="cat out/canary").output.stdout == "ours"
    assert shell.call(session, command="cat sub/canary").output.stdout == "ours"
    assert {p.name: p.read_text() for p in away.iterdir()} == {"canary": "tweet"}


def test_other_processes_keep_their_environment_and_their_lives(run, mechanism):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"CANARY": "tweet"}) as other:
        look = f"cat /proc/{other.pid}/environ /proc/$PPID/environ; env"
        assert "tweet" not in run(look).stdout
        assert "tweet" in run(look, spec="local:unconfined").stdout
        if mechanism == "bubblewrap" or landlock_version() >= 6:
            # Signal 0 asks whether one could be sent.
            assert run(f"kill -0 {other.pid}").exit_code == 1


def test_no_capabilities_are_left(run):
    status = run("grep -E 'CapEff|CapPrm|NoNewPrivs' /proc/self/status").stdout.split()
    assert status[1::2] == ["0" * 16, "0" * 16, "1"]


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix", "abstract", "unix pair"])
def test_a_listener_is_out_of_reach(run, kind):
    family = socket.AF_INET if kind in ("tcp", "udp") else socket.AF_UNIX
    style = socket.SOCK_DGRAM if kind in ("udp", "unix pair") else socket.SOCK_STREAM
    with tempfile.TemporaryDirectory() as folder, socket.socket(family, style) as listener:
        path = "\0" * (kind == "abstract") + f"{folder}/socket"
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else path)
        listener.setblocking(False)
        if style == socket.SOCK_STREAM:
            listener.listen()
        make = "socketpair(1, 2)[0]" if kind == "unix pair" else f"socket({family:d}, {style:d})"
        address = listener.getsockname()
        send = python(f"import _socket; s = _socket.{make}; s.connect({address!r}); s.send(b'x')")

        def reached(**settings):
            run(send, **settings)
            try:
                listener.accept()[0].close() if style == socket.SOCK_STREAM else listener.recv(1)
            except BlockingIOError:
                return False
            return True

        assert not reached()
        assert reached(spec="local:unconfined"), "the attempt is real"
        if kind != "abstract":  # bubblewrap shares those with the network.
            assert reached(network=True) == (family == socket.AF_INET)


def test_older_landlock_gets_no_socket_that_could_name_another(monkeypatch):
    require("landlock")
    monkeypatch.setattr(Landlock, "_version", staticmethod(lambda: 8))
    makers = ["socket(1, 1)", "socketpair(1, 2)", "socketpair(1, 1)"]
    script = "; ".join(python(f"import _socket; _socket.{m}") + "; echo $?" for m in makers)
    result = shell.call(ab.Session("Go.", sandbox="local:landlock"), command=script).output
    assert result.stdout.split() == ["1", "1", "0"]


def test_memory_is_limited(run):
    grab = python("print(len(bytearray(80 << 20)))")
    assert "MemoryError" in run(f"ulimit -d unlimited; {grab}", memory_mb=64).stderr
    assert run(grab).stdout == f"{80 << 20}\n"


def test_ordinary_work_is_not_hindered(run):
    code = "import asyncio, ssl, sqlite3, tempfile; tempfile.TemporaryFile(); "
    code += "asyncio.run(asyncio.sleep(0)); print('python')"
    script = f"set -e; {python(code)}; echo a >/dev/stdout; cat <(echo b); yes | head -1; "
    script += "mkdir -p d/e; touch d/e/f; mv d/e/f ~; awk 'BEGIN { print 1 }'; chmod 0 d/e d ~"
    assert run(script) == CommandResult(0, "python\na\nb\ny\n1\n", "")


@pytest.mark.skipif(os.geteuid() != 0, reason="The tests above already ran as a plain user.")
def test_all_this_holds_for_a_plain_user():
    require("bubblewrap")
    need(os.path.exists("/usr/bin/setpriv"), "bubblewrap")
    # The interpreter and the project may be in root's home, so the user gets a view of just those.
    view, covered = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"], set()
    # A folder that is bound keeps its mode, so the project's own is left out: it may be private.
    project = [ROOT / name for name in ("src", "tests", "pyproject.toml")]
    for path in (Path(sys.base_prefix), Path(sys.prefix), *project):
        for parent in reversed((path := path.resolve()).parents):
            if parent.stat().st_mode & 0o005 != 0o005 and parent not in covered:
                covered.add(parent)
                view += ["--tmpfs", parent]
            view += ["--dir", parent]
        view += ["--ro-bind", path, path]
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=-all"]
    names = ("confinement", "conformance", "setup", "git", "background")
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    some = "every_kind or scratch or with_their_command or runs_once or git_sees or lives_on"
    chosen = f"test_confinement or (({some}) and not unconfined)"
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, 65534, 65534)
        env = {"PATH": os.defpath, "HOME": home, "TMPDIR": home, "CI": "1"}
        env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        pytest_run = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen]
        ran = subprocess.run(
            [*view, *user, *pytest_run, *tests], env=env, cwd=ROOT, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        assert not list(Path(home).glob("anabranch-work-*"))
