"""Feeding and draining a child process until it ends, or has to.

`communicate` would keep all the output, could not be stopped from another thread, and would wait
for pipes that a background process still holds. So one loop serves all the pipes, and the end of
the process is told by a pipe of its own.
"""

from __future__ import annotations

import os
import selectors
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anabranch.sandboxes._protocol import Command

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10.0
_PIECE_BYTES = 65_536


class Relabelled:
    """Passes a stream on with some texts replaced, even where one spans two pieces."""

    def __init__(self, write: Callable[[bytes], None], labels: Mapping[str, str]) -> None:
        self._write = write
        self._labels = {os.fsencode(old): new.encode() for old, new in labels.items()}
        self._longest = max(map(len, self._labels), default=0)
        self._held = b""

    def write(self, data: bytes) -> None:
        """An empty piece ends the stream."""
        text = self._held + data
        for old, new in self._labels.items():
            text = text.replace(old, new)
        cut = max(len(text) - self._longest, 0) if data else len(text)
        self._write(text[:cut])
        self._held = text[cut:]


def spawn(argv: Sequence[str], descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
    # An empty environment, since a command can read that of the process that starts it.
    pipe = subprocess.PIPE
    return subprocess.Popen(
        argv,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        bufsize=0,
        cwd="/",
        env={},
        pass_fds=descriptors,
        start_new_session=True,
        umask=0o022,
    )


def supervise(
    process: Any,
    ended: int,
    command: Command,
    kill: Callable[[], object],
    labels: Mapping[str, str],
    report: Callable[[bytes], object],
) -> int | None:
    """The exit code, or None if `kill` was needed.

    `process` is a `subprocess.Popen`, or acts as one. `ended` is a pipe that closes when the
    process ends; what it carries goes to `report`.
    """
    assert process.stdin and process.stdout and process.stderr
    deadline = time.monotonic() + command.timeout
    killed = False
    running = True
    unsent = memoryview(command.stdin)
    streams = {
        process.stdout: Relabelled(command.stdout.write, labels),
        process.stderr: Relabelled(command.stderr.write, labels),
    }
    with process, selectors.PollSelector() as selector:
        os.set_blocking(process.stdin.fileno(), False)
        selector.register(process.stdin, selectors.EVENT_WRITE)
        selector.register(ended, selectors.EVENT_READ, report)
        for pipe, stream in streams.items():
            selector.register(pipe, selectors.EVENT_READ, stream.write)
        while (ready := selector.select(_POLL_SECONDS if running else 0)) or running:
            for key, _ in ready:
                if key.events == selectors.EVENT_WRITE:
                    unsent = _send(key.fd, unsent)
                    if not unsent:
                        selector.unregister(process.stdin)
                        process.stdin.close()
                elif data := os.read(key.fd, _PIECE_BYTES):
                    key.data(data)
                else:
                    selector.unregister(key.fileobj)
                    if key.fd == ended:
                        running = False
            if running and not ready:  # A fork of this process may hold the pipe open.
                running = process.poll() is None
            late = time.monotonic() > deadline
            if late and (killed or not running):
                process.kill()
                break
            if running and not killed and (late or command.stop.is_set()):
                killed = True
                deadline = time.monotonic() + _GRACE_SECONDS
                kill()
    for stream in streams.values():
        stream.write(b"")
    return None if killed else process.returncode


def _send(descriptor: int, data: memoryview) -> memoryview:
    """Writes what a pipe takes, and gives the rest. There is none once the reader has gone."""
    try:
        sent = os.write(descriptor, data[:_PIECE_BYTES])
    except BrokenPipeError:
        sent = len(data)
    return data[sent:]
