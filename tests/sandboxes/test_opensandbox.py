"""The OpenSandbox back end through the real SDK, against stand-ins for the server and execd."""

import random
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
from support import ROOT, free_port
from support.opensandbox import IMAGE, KEY, opensandbox  # noqa: F401

import anabranch as ab
from anabranch.sandboxes._pool import close_pools
from anabranch.testing.sandboxes import SandboxSuite
from anabranch.tools import shell


@pytest.fixture
def server(opensandbox):  # noqa: F811
    close_pools()
    yield opensandbox
    close_pools()
    assert not opensandbox.live


class TestConformance(SandboxSuite):
    @pytest.fixture
    def sandbox(self, opensandbox):  # noqa: F811
        return opensandbox.sandbox(concurrency=2)


def sh(session, command):
    return shell.call(session, command=command)


def test_settings_reach_the_server_and_nothing_else_does(server):
    sandbox = server.sandbox(cpu=0.5, memory_mb=256, keep_alive=100, timeout=50)
    began = datetime.now(UTC)
    sh(ab.Session("Go.", sandbox=sandbox), "true")
    (container,) = server.live.values()
    assert container.request["resourceLimits"] == {"cpu": "0.5", "memory": "256Mi"}
    assert container.request["networkPolicy"] == {"defaultAction": "deny"}
    assert container.request["timeout"] == 100
    assert container.renewals[-1] >= began + timedelta(seconds=150), "it outlives the command"
    assert all(path.startswith("/v1/sandboxes") for path in server.paths)


def test_a_container_with_the_network_serves_no_command_without(server):
    online = sh(ab.Session("Go.", sandbox=server.sandbox(network=True, concurrency=1)), "true")
    sh(online.to(server.sandbox(concurrency=1)), "true")
    assert ["networkPolicy" in container.request for container in server.live.values()] == [True]


def test_only_changed_files_travel(server, monkeypatch):
    from opensandbox.sync.adapters.filesystem_adapter import FilesystemAdapterSync as Files

    moved, read, write = [], Files.read_bytes, Files.write_file

    def reading(self, path):
        moved.append(len(data := read(self, path)))
        return data

    def writing(self, path, data, **settings):
        moved.append(len(data))
        write(self, path, data, **settings)

    monkeypatch.setattr(Files, "read_bytes", reading)
    monkeypatch.setattr(Files, "write_file", writing)
    files = {"large": random.Random(1).randbytes(1 << 20), "small": "1", ".gitignore": "out"}
    base = sh(ab.Session("Go.", files=files, sandbox=server.sandbox(concurrency=1)), "true")
    assert sum(moved) > 1 << 20
    moved.clear()
    for name in "ab":
        done = sh(base.fork(name).write("small", name), "cp large out; cp small copy")
        assert done.files["copy"] == name.encode()
    assert sum(moved) < 100_000


def test_work_moves_between_local_and_remote_in_mid_run(server, default_store):
    secret = ab.Secret("remote-only-secret")

    @ab.workflow
    def travel(session):
        session = sh(session, "echo here >log")
        session = sh(session.to(server.sandbox(env={"TOKEN": secret})), "echo $HOME $TOKEN >>log")
        return sh(session.to("local"), "echo back$TOKEN >>log")

    run = ab.run(travel, ab.Session("Go."))
    assert run.result.files["log"] == b"here\n/home/user [secret]\nback\n"
    close_pools()
    asked = len(server.paths)
    assert ab.replay(travel, run.id).result == run.result
    assert len(server.paths) == asked
    stored = b"".join(path.read_bytes() for path in default_store.rglob("*") if path.is_file())
    assert b"opensandbox, network off" in stored
    assert secret.reveal().encode() not in stored
    assert KEY.encode() not in stored


def test_a_container_that_died_between_commands_is_replaced(server):
    session = sh(ab.Session("Go.", sandbox=server.sandbox(network=True)), "echo kept >file")
    server.kill_all()
    result = sh(session, "cat file").output
    assert result.stdout == "kept\n"
    assert "replaced" in result.stderr


@pytest.mark.parametrize("network", [False, True])
def test_a_command_whose_container_dies_is_run_again_only_if_repeatable(server, network):
    session = sh(ab.Session("Go.", sandbox=server.sandbox(network=network)), "touch /tmp/first")
    (container,) = server.live.values()
    renewals = len(container.renewals)

    def kill():
        while len(container.renewals) < renewals + 2:  # The second comes just before the command.
            time.sleep(0.01)
        time.sleep(0.3)
        server.kill_all()

    (killer := threading.Thread(target=kill, daemon=True)).start()
    command = "echo once >>file; if [ -e /tmp/first ]; then sleep 60; fi"
    if network:
        with pytest.raises(ab.ToolError, match="died while the command ran"):
            sh(session, command)
    else:
        assert sh(session, command).files["file"] == b"once\n"
    killer.join()


def test_containers_are_bounded_and_removed_at_exit(server):
    program = f"""
import anabranch as ab
from anabranch.tools import shell
step = ab.workflow(lambda session: shell.call(session, command="echo $OPEN_SANDBOX_API_KEY."))
root = ab.Session("Go.", sandbox=ab.Sandbox("opensandbox:{IMAGE}", concurrency=2))
print(*(done.output.stdout.strip() for done in ab.parallel(root, [step] * 5)))
"""
    env = {"OPEN_SANDBOX_DOMAIN": f"127.0.0.1:{server.server_port}", "OPEN_SANDBOX_API_KEY": KEY}
    server.paths.clear()
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == (". . . . .\n", "")
    assert server.paths.count("/v1/sandboxes") <= 2
    assert not server.live


def test_each_fault_of_set_up_names_its_fix(server, monkeypatch, tmp_path):
    def fails(sandbox, message):
        with pytest.raises(ab.Error, match=message):
            sh(ab.Session("Go.", sandbox=sandbox), "true")

    fails(server.sandbox(api_key=ab.Secret("not-the-right-key")), "OPEN_SANDBOX_API_KEY")
    fails(server.sandbox("missing:1"), "image's name")
    fails(server.sandbox(""), "Name the image")
    fails(server.sandbox(cpus=2), "no option 'cpus'")
    fails(server.sandbox(api_key="plain"), "Secret")
    fails(server.sandbox(read_only=[tmp_path]), "read_only")
    fails(server.sandbox(domain=f"127.0.0.1:{free_port()}"), "Start the server")
    monkeypatch.setattr(server, "can_isolate", False)
    fails(server.sandbox(cpu=2), "network=True")


def test_the_example_in_the_docs(server, monkeypatch):
    monkeypatch.setenv("OPEN_SANDBOX_DOMAIN", f"127.0.0.1:{server.server_port}")
    monkeypatch.setenv("OPEN_SANDBOX_API_KEY", KEY)
    page = (ROOT / "docs/sandboxes.md").read_text()
    code = page.split('title="needs opensandbox"')[1].split("```")[0]
    names = {"ab": ab, "shell": shell, "session": ab.Session("Go.", files={"notes.txt": "a b"})}
    exec(code.replace("python:3.12-slim", IMAGE), names)
    assert names["back"].output.stdout == "2\n"
