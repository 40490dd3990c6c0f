"""A store behind a real PgBouncer."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from support import TOOLS, free_port, need
from support.postgres import postgres, postgres_url  # noqa: F401

import anabranch as ab
from anabranch.testing import ScriptedModel

PROGRAM = TOOLS / "pgbouncer/usr/sbin/pgbouncer"


@contextmanager
def pooled(server, url, mode):
    need(PROGRAM.exists(), "pgbouncer")
    port, settings = free_port(), server.folder / "pgbouncer.ini"
    settings.write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port} user=postgres\n[pgbouncer]\n"
        f"listen_addr=127.0.0.1\nlisten_port={port}\nunix_socket_dir=\nauth_type=any\n"
        f"pool_mode={mode}\n"
    )
    plain = ["-u", "nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen([PROGRAM, "-q", *plain, settings]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield url.replace(str(server.port), str(port))
        finally:
            process.kill()


def run_in(store):
    model = ScriptedModel(lambda request: "Fine.")
    return ab.run(ab.Agent("Answer."), ab.Session("Hi"), model=model, store=store)


def test_session_mode_works(postgres, postgres_url):  # noqa: F811
    with pooled(postgres, postgres_url, "session") as url:
        assert run_in(url).result.text == "Fine."


def test_transaction_mode_is_named_at_once(postgres, postgres_url):  # noqa: F811
    with pooled(postgres, postgres_url, "transaction") as url:
        for _ in range(2):
            with pytest.raises(ab.StoreError, match="session mode"):
                run_in(url)
    assert not ab.list_runs(store=postgres_url)
