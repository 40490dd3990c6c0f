"""One running container, and the requests to the server that `scripts.py` starts in it."""

from __future__ import annotations

import base64
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

from anabranch._files.limits import MAX_TOTAL_BYTES
from anabranch._secrets import scrub
from anabranch.sandboxes._docker import scripts
from anabranch.sandboxes._protocol import Lost

_PATIENCE_SECONDS = 300
"""For a container to start, and for a step of ours."""
_ANSWER_SECONDS = 30
"""For the engine to answer a question, and for a container to end."""
_POLL_SECONDS = 0.05
_MAX_REPLY_BYTES = 2 * MAX_TOTAL_BYTES


def ask_engine(*argv: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 1, "", str(error))


class Channel:
    """Threads do the I/O, so that no wait on a container is endless."""

    def __init__(self, program: str, settings: Sequence[str]) -> None:
        self._program = program
        self._name = f"anabranch-{os.urandom(8).hex()}"
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - it is closed with the container
        argv = [program, "run", "--interactive", "--rm", "--pull=never", f"--name={self._name}"]
        # The streams carry files and secrets: no log may keep them.
        argv += ["--label=created-by=anabranch", "--log-driver=none"]
        argv += ["--no-healthcheck", "--entrypoint=sh", *settings, "-c", scripts.ENTRY]
        self._client = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, **_apart()
        )
        for work, pipe in ((self._send, self._client.stdin), (self._receive, self._client.stdout)):
            threading.Thread(target=work, args=[pipe], name="anabranch-docker", daemon=True).start()

    def _send(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:
            while (request := self._requests.get()) is not None:
                pipe.write(request)
                pipe.flush()
                del request

    def _receive(self, pipe: IO[bytes]) -> None:
        with pipe:
            with suppress(OSError, ValueError):
                if pipe.readline(100) == scripts.GREETING:
                    self._replies.put((0, b""))
                    while True:
                        self._replies.put(_read_reply(pipe))
            self._replies.put(None)
            while pipe.read(1 << 16):  # The client cannot end while it has something to say.
                pass

    def greet(self) -> None:
        self._requests.put(scripts.SERVE.encode())
        self._await_reply(0, lambda: False)

    def ask(
        self,
        script: bytes,
        given: bytes,
        seconds: float = 0,
        must_stop: Callable[[], bool] = lambda: False,
    ) -> bytes:
        """Runs a script, and gives the archive that it left."""
        given = base64.b64encode(given)
        self._requests.put(b"step %d %d\n%s" % (len(script), len(given), script))
        self._requests.put(given)
        return self._await_reply(seconds, must_stop)

    def _await_reply(self, seconds: float, must_stop: Callable[[], bool]) -> bytes:
        deadline = time.monotonic() + seconds + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                reply = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if must_stop():  # Again and again, since the command may not have begun yet.
                    self._requests.put(b"stop\n")
                    deadline = min(deadline, time.monotonic() + _ANSWER_SECONDS)
                continue
            if reply is None:
                raise Lost(self._last_words() or "its container has ended")
            code, data = reply
            if code:
                said = " ".join(data[-300:].decode(errors="replace").split())
                raise Lost(said or f"a step ended with exit code {code}")
            return data
        raise Lost("it stopped answering")

    def _last_words(self) -> str:
        self._end()
        self._errors.seek(0)
        return scrub(" ".join(self._errors.read(10_000).decode(errors="replace").split()))[-400:]

    def _end(self) -> None:
        self._requests.put(b"quit\n")  # A forked child may be holding the pipe open.
        self._requests.put(None)
        try:
            self._client.wait(_ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            self._client.kill()
            self._client.wait()

    def close(self) -> None:
        self._end()
        self._errors.close()
        if self._client.returncode:  # It may have been created and never started, or be stuck.
            ask_engine(self._program, "rm", "--force", "--volumes", self._name)


def _read_reply(pipe: IO[bytes]) -> tuple[int, bytes]:
    code, size = map(int, pipe.readline(100).split())
    if not 0 <= size <= _MAX_REPLY_BYTES:
        raise ValueError("the reply is too large")
    data = pipe.read(size)
    if len(data) < size:
        raise ValueError("the reply is cut short")
    return code, data


def _apart() -> dict[str, Any]:
    """Keeps Ctrl-C from the client, which must stay to see its container off."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}
