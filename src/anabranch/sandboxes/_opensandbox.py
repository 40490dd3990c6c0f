"""The `opensandbox:IMAGE` sandbox: containers of an OpenSandbox server, through its SDK.

Everything travels in archives. The daemon in a container expands `$` in paths, and loses line
endings and bytes that are not UTF-8 from a command's output.
"""

from __future__ import annotations

import logging
import os
import shlex
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Annotated

import msgspec

from anabranch import _plugins
from anabranch._secrets import Secret, hide, scrub
from anabranch._session.placement import Sandbox
from anabranch.errors import SandboxError, UsageError
from anabranch.sandboxes import _scripts
from anabranch.sandboxes._archives import ArchiveBox, inputs_of, or_lost, pack, pass_on_output
from anabranch.sandboxes._options import Amount, Count, Megabytes, parse
from anabranch.sandboxes._protocol import Command, Lost

with _plugins.extra("opensandbox", "An OpenSandbox sandbox"):
    from opensandbox import SandboxSync
    from opensandbox.config import ConnectionConfigSync
    from opensandbox.exceptions import SandboxException
    from opensandbox.models.execd import RunCommandOpts
    from opensandbox.models.sandboxes import NetworkPolicy

# The SDK logs a traceback for each error that it also raises.
logging.getLogger("opensandbox").addHandler(logging.NullHandler())

_PATIENCE_SECONDS = 300
"""For a container to start, and for a step of ours beyond the command's own time."""
_STOP_SECONDS = 20
"""For a command to end once it was told to."""


class _OpenSandboxOptions(msgspec.Struct, frozen=True):
    domain: str | None = None
    api_key: Secret | None = None
    cpu: Amount = 1
    memory_mb: Megabytes = 2048
    concurrency: Count = 8
    keep_alive: Annotated[float, msgspec.Meta(ge=60, le=1e7)] = 600


class OpenSandbox:
    keeps_scratch = False

    def __init__(self, image: str, /, **options: object) -> None:
        if not image:
            raise UsageError("Name the image too, as in opensandbox:python:3.12-slim.")
        self._image = image
        self._options = parse(_OpenSandboxOptions, options, "opensandbox")
        self.concurrency = self._options.concurrency

    def confinement(self, sandbox: Sandbox) -> str:
        return f"opensandbox, network {'on' if sandbox.network else 'off'}"

    def open(self, sandbox: Sandbox) -> Container:
        options = self._options
        domain = options.domain or os.environ.get("OPEN_SANDBOX_DOMAIN", "")
        config = ConnectionConfigSync(
            domain=domain or None,
            protocol="https" if domain.startswith("https://") else "http",
            api_key=options.api_key.reveal() if options.api_key else None,
            request_timeout=timedelta(seconds=_PATIENCE_SECONDS),
            disable_metrics=True,
        )
        hide(config.get_api_key())
        try:
            remote = SandboxSync.create(
                self._image,
                connection_config=config,
                timeout=timedelta(seconds=options.keep_alive),
                ready_timeout=timedelta(seconds=_PATIENCE_SECONDS),
                health_check_polling_interval=timedelta(milliseconds=50),
                resource={"cpu": f"{options.cpu:g}", "memory": f"{options.memory_mb}Mi"},
                network_policy=None if sandbox.network else NetworkPolicy(defaultAction="deny"),
                metadata={"created-by": "anabranch"},
                env={"EXECD_API_GRACE_SHUTDOWN": "10ms"},  # Or each command takes a second.
            )
        except SandboxException as error:
            cause = f"OpenSandbox at {config.get_domain()} could not start {self._image}: {error}"
            raise SandboxError(scrub(f"{cause}. {_advice(error)}")) from None
        container = Container(remote, options.keep_alive, sandbox.network)
        try:
            container.step(_scripts.PREPARE)
        except BaseException as error:
            container.close()
            if not isinstance(error, Lost):
                raise
            raise SandboxError(
                f"The image {self._image} cannot be used ({error}). It needs GNU coreutils, find "
                "and tar, as Debian and Ubuntu have, and a user that may write to /workspace."
            ) from None
        return container


def _advice(error: SandboxException) -> str:
    status = getattr(error, "status_code", None)
    if status in (401, 403):
        return 'Set OPEN_SANDBOX_API_KEY, or give the sandbox api_key=ab.Secret.env("NAME").'
    if "networkPolicy" in str(error):
        return "This server cannot cut a container off. Configure its egress, or set network=True."
    if status is None:
        return "Start the server, or set OPEN_SANDBOX_DOMAIN or the sandbox's domain= to it."
    return "Check the image's name, and the server's log."


class Container(ArchiveBox):
    def __init__(self, remote: SandboxSync, keep_alive: float, network: bool) -> None:
        super().__init__()
        self._remote = remote
        self._keep_alive = keep_alive
        self._network = network

    def ready(self, sandbox: Sandbox) -> None:
        if sandbox.read_only:
            raise UsageError("An OpenSandbox container cannot see read_only folders. Remove them.")
        if sandbox.network != self._network:
            raise Lost("it has another network setting")
        self._renew(0)
        if not self._remote.is_healthy():
            raise Lost("it does not answer")

    def execute(self, command: Command) -> int | None:
        self._renew(command.timeout)
        self._commands += 1
        stop = f"stop-{self._commands}"
        given = inputs_of(command)
        script = f"set -- {command.timeout:f} {stop} {command.stdout.keeps}\n{_scripts.EXECUTE}"
        job: Future[dict[str, bytes]] = Future()

        def run() -> None:
            try:
                job.set_result(self._results(script, given, command.timeout))
            except BaseException as error:
                job.set_exception(error)

        # On a thread of its own, because the SDK waits for ever on a container that fell silent.
        threading.Thread(target=run, name="anabranch-opensandbox", daemon=True).start()
        deadline = time.monotonic() + command.timeout + _PATIENCE_SECONDS
        stopping = False
        while not wait([job], timeout=0.05).done:
            if command.stop.is_set() and not stopping:
                stopping = True
                deadline = time.monotonic() + _STOP_SECONDS
                with _or_lost():
                    self._remote.files.write_file(f"{_scripts.FOLDER}/{stop}", b"\n", mode=644)
            if time.monotonic() > deadline:
                raise Lost("it stopped answering")
        results = job.result()
        with _or_lost():
            pass_on_output(results, command)
            return None if "killed" in results else int(results["code"])

    def close(self) -> None:
        try:
            self._remote.kill()
        except SandboxException:
            pass  # It is gone already, or it will expire.
        finally:
            self._remote.close()

    def step(self, script: str, files: Mapping[str, bytes] = {}, seconds: float = 0) -> None:
        with _or_lost():
            if files:
                self._remote.files.write_file(f"{_scripts.FOLDER}/in", pack(files), mode=600)
            whole = _scripts.COMMON + (_scripts.UNPACK if files else "") + script
            limit = RunCommandOpts(timeout=timedelta(seconds=seconds + _PATIENCE_SECONDS))
            ran = self._remote.commands.run(f"sh -c {shlex.quote(whole)}", opts=limit)
        if ran.exit_code != 0:
            said = " ".join(line.text for line in ran.logs.stderr)[-300:]
            raise Lost(said or f"a step ended with exit code {ran.exit_code}")

    def fetch(self) -> bytes:
        with _or_lost():
            return self._remote.files.read_bytes(f"{_scripts.FOLDER}/out")

    def _renew(self, seconds: float) -> None:
        with _or_lost():
            self._remote.renew(timedelta(seconds=seconds + self._keep_alive))


def _or_lost() -> AbstractContextManager[None]:
    return or_lost(SandboxException)
