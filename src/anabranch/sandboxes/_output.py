"""What a command gives back, and the bounded capture of what it prints."""

from __future__ import annotations

import io
from dataclasses import dataclass

from anabranch._secrets import scrub_bytes
from anabranch.errors import SandboxError

_MARGIN = 16_384
"""Kept beyond each cut until secrets are scrubbed, so that no cut leaves half of one."""


@dataclass(frozen=True)
class CommandResult:
    """How a command ended. The exit code is 124 after a time-out, and 128 + N after signal N."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False

    def __str__(self) -> str:
        parts = ["timed out, and was killed" if self.timed_out else f"exit code {self.exit_code}"]
        for name, text in (("stdout", self.stdout), ("stderr", self.stderr)):
            if text:
                parts += f"{name}:", text.removesuffix("\n")
        return "\n".join(parts)


class Collected(io.BytesIO):
    """Keeps all of a stream, whose command sees to it that it is bounded."""

    keeps = 1 << 40

    def write(self, data: bytes) -> None:  # type: ignore[override]
        super().write(data)

    def skip(self, size: int) -> None:
        if size:
            raise SandboxError("The sandbox left out a part of what it was asked to send.")


class Capture:
    """Keeps the start and the end of a stream, `limit` bytes in all."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.keeps = limit // 2 + _MARGIN
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def write(self, data: bytes) -> None:
        self._size += len(data)
        room = self.keeps - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self.keeps]

    def skip(self, size: int) -> None:
        self._size += size

    def text(self) -> str:
        half = self._limit // 2
        has_every_byte = self._size == len(self._head) + len(self._tail)
        if has_every_byte:
            whole = scrub_bytes(bytes(self._head + self._tail))
            if len(whole) <= self._limit:
                return whole.decode(errors="replace")
            head = whole[:half]
            tail = whole[-half:]
        else:
            head = scrub_bytes(bytes(self._head))[:-_MARGIN][:half]
            tail = scrub_bytes(bytes(self._tail))[_MARGIN:][-half:]
        gap = f"\n[{self._size - len(head) - len(tail):,} bytes left out]\n"
        return head.decode(errors="replace") + gap + tail.decode(errors="replace")
