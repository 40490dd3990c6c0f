"""Server-sent events, from bytes that may be cut anywhere."""

from __future__ import annotations


class EventParser:
    """Turns a stream into (event name, data) pairs, as the HTML standard describes."""

    __slots__ = ("_after_cr", "_data", "_name", "_partial", "_started")

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._name = b""
        self._after_cr = self._started = False

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        if not chunk:
            return []
        split_crlf = self._after_cr and chunk[0] == 10
        self._after_cr = chunk[-1] == 13
        if split_crlf:
            chunk = chunk[1:]
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines:
            # Joined only when the line ends, so that a long line costs linear time.
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
            if not self._started:
                lines[0], self._started = lines[0].removeprefix(b"\xef\xbb\xbf"), True
        if rest:
            self._partial.append(rest)
        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append((self._name, b"\n".join(self._data)))
                self._name, self._data = b"", []
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.removeprefix(b" ")
        return events

    def close(self) -> list[tuple[bytes, bytes]]:
        """The last event, for servers that end without a blank line. It may be incomplete."""
        self._after_cr = False
        return self.feed(b"\n\n")
