"""The `opensandbox:IMAGE` sandbox: containers of an OpenSandbox server, through its SDK.

Everything travels in archives. The daemon in a container expands `$` in paths, and loses line
endings and bytes that are not UTF-8 from a command's output.
"""

from __future__ import annotations

import io
import logging
import os
import shlex
import tarfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from posixpath import dirname, join, split
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IMODE, S_ISDIR
from typing import Annotated

import msgspec

from anabranch import _plugins
from anabranch._files.limits import MAX_FILE_BYTES, raw, unraw
from anabranch._secrets import Secret, hide, scrub
from anabranch._session.placement import Sandbox
from anabranch.errors import SandboxError, UsageError
from anabranch.sandboxes import _scripts
from anabranch.sandboxes._options import Amount, Count, Megabytes, parse
from anabranch.sandboxes._protocol import Chain, Command, File, Lost, Stat

with _plugins.extra("opensandbox", "An OpenSandbox sandbox"):
    from opensandbox import SandboxSync
    from opensandbox.config import ConnectionConfigSync
    from opensandbox.exceptions import SandboxException
    from opensandbox.models.execd import RunCommandOpts
    from opensandbox.models.sandboxes import NetworkPolicy

# The SDK logs a traceback for each error that it also raises.
logging.getLogger("opensandbox").addHandler(logging.NullHandler())

_KINDS = {b"d": S_IFDIR, b"f": S_IFREG, b"l": S_IFLNK}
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


class Container:
    """A box. Each step reports the whole workspace's listing, so `list` needs no request."""

    def __init__(self, remote: SandboxSync, keep_alive: float, network: bool) -> None:
        self._remote = remote
        self._keep_alive = keep_alive
        self._network = network
        self._commands = 0
        self._folders: dict[str, dict[str, Stat]] = {}

    def ready(self, sandbox: Sandbox) -> None:
        if sandbox.read_only:
            raise UsageError("An OpenSandbox container cannot see read_only folders. Remove them.")
        if sandbox.network != self._network:
            raise Lost("it has another network setting")
        self._renew(0)
        if not self._remote.is_healthy():
            raise Lost("it does not answer")

    def switch(self, chain: Chain, scratch: Sequence[str]) -> None:
        if self._commands:
            self.step(_scripts.CLEAN, {"remove": _list(scratch)})

    def put(self, remove: Sequence[str], write: Iterable[File]) -> Mapping[str, Stat]:
        buffer = io.BytesIO()
        written = []
        with tarfile.open(
            fileobj=buffer, mode="w:gz", compresslevel=1, format=tarfile.GNU_FORMAT, encoding="utf8"
        ) as archive:
            for path, mode, data in write:
                member = tarfile.TarInfo(f"./{path}")
                if mode == S_IFLNK:
                    member.type = tarfile.SYMTYPE
                    member.linkname = unraw(data)
                    data = b""
                member.mode = S_IMODE(mode)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
                written.append(path)
        doomed = sorted({*remove, *(p for path in written for p in self._in_the_way(path))})
        lists = {"remove": _list(doomed), "prune": _list({*map(dirname, remove)} - {""})}
        self._results(_scripts.PUT, {"files": buffer.getvalue(), **lists})
        if missing := [path for path in written if self._state(path) is None]:
            raise Lost(f"{missing[0]!r} did not arrive")
        return {path: state for path in written if (state := self._state(path))}

    def _state(self, path: str) -> Stat | None:
        folder, name = split(path)
        return self.list(folder).get(name)

    def _in_the_way(self, path: str) -> Iterator[str]:
        """What must go before a file is written: itself, its bytecode, a file on its path."""
        if self._state(path):
            yield path
        folder, name = split(path)
        cache = join(folder, "__pycache__")
        if name.endswith(".py") and self._state(cache):
            stem = name.removesuffix("py")
            yield from (f"{cache}/{other}" for other in self.list(cache) if other.startswith(stem))
        while path := dirname(path):
            if (state := self._state(path)) and not S_ISDIR(state[0]):
                yield path

    def execute(self, command: Command) -> int | None:
        self._renew(command.timeout)
        self._commands += 1
        stop = f"stop-{self._commands}"
        exports = [f"export {name}={shlex.quote(value)}\n" for name, value in command.env.items()]
        if command.sandbox.path:
            exports.append(f'export PATH={shlex.quote(":".join(command.sandbox.path))}:"$PATH"\n')
        given = {"command": raw(command.text), "stdin": command.stdin, "env": raw("".join(exports))}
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
            for name, output in (("stdout", command.stdout), ("stderr", command.stderr)):
                head = results[f"{name}.head"]
                tail = results[f"{name}.tail"]
                output.write(head)
                output.skip(max(int(results[f"{name}.size"]) - len(head) - len(tail), 0))
                output.write(tail)
            return None if "killed" in results else int(results["code"])

    def list(self, folder: str) -> Mapping[str, Stat]:
        return self._folders.get(folder, {})

    def get(self, paths: Sequence[str]) -> Iterable[bytes]:
        if not paths:
            return ()
        self.step(_scripts.GET, {"wanted": _list(paths)})
        files = self._download()
        with _or_lost():
            return [files[path] for path in paths]

    def close(self) -> None:
        try:
            self._remote.kill()
        except SandboxException:
            pass  # It is gone already, or it will expire.
        finally:
            self._remote.close()

    def step(self, script: str, files: Mapping[str, bytes] = {}, seconds: float = 0) -> None:
        """Runs a script of ours, with these files beside it."""
        with _or_lost():
            if files:
                self._remote.files.write_file(f"{_scripts.FOLDER}/in", _pack(files), mode=600)
            whole = _scripts.COMMON + (_scripts.UNPACK if files else "") + script
            limit = RunCommandOpts(timeout=timedelta(seconds=seconds + _PATIENCE_SECONDS))
            ran = self._remote.commands.run(f"sh -c {shlex.quote(whole)}", opts=limit)
        if ran.exit_code != 0:
            said = " ".join(line.text for line in ran.logs.stderr)[-300:]
            raise Lost(said or f"a step ended with exit code {ran.exit_code}")

    def _results(
        self, script: str, files: Mapping[str, bytes], seconds: float = 0
    ) -> dict[str, bytes]:
        """Runs a script, gives the files that it left, and takes note of the new listing."""
        self.step(script + _scripts.REPORT, files, seconds)
        results = self._download()
        self._folders = {}
        with _or_lost():
            for line in results["listing"].split(b"\0")[:-1]:
                kind, mode, size, inode, changed, path = line.split(b" ", 5)
                folder, name = split(unraw(path))
                st_mode = _KINDS.get(kind, 0) | int(mode, 8)
                state = (st_mode, int(size), int(inode), *map(int, changed.split(b".")))
                self._folders.setdefault(folder, {})[name] = state
        return results

    def _download(self) -> dict[str, bytes]:
        """Reads the archive that a step left. Nothing in it reaches this machine's disk."""
        files = {}
        with _or_lost():
            data = io.BytesIO(self._remote.files.read_bytes(f"{_scripts.FOLDER}/out"))
            with tarfile.open(fileobj=data, mode="r:gz", encoding="utf8") as archive:
                for member in archive:
                    name = member.name.removeprefix("./")
                    if member.issym():
                        files[name] = raw(member.linkname)
                    elif member.size > MAX_FILE_BYTES:
                        raise Lost(f"it sent too large a file, {name!r}")
                    elif member.isfile() and (file := archive.extractfile(member)):
                        files[name] = file.read()
        return files

    def _renew(self, seconds: float) -> None:
        with _or_lost():
            self._remote.renew(timedelta(seconds=seconds + self._keep_alive))


@contextmanager
def _or_lost() -> Iterator[None]:
    """A container that fails, or answers nonsense, is given up."""
    try:
        yield
    except Lost:
        raise
    except (
        SandboxException,
        tarfile.TarError,
        EOFError,
        OSError,
        LookupError,
        ValueError,
    ) as error:
        raise Lost(str(error)[:300]) from None


def _list(paths: Iterable[str]) -> bytes:
    return b"".join(b"./" + raw(path) + b"\0" for path in paths)


def _pack(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
