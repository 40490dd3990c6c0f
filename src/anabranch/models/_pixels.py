"""An image's size, from its header, to tell which image a server finds too large."""

from __future__ import annotations

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def longest_side(data: bytes) -> int:
    """In pixels, for a PNG or a JPEG. For anything else, 0."""
    if data.startswith(b"\x89PNG") and data[12:16] == b"IHDR":
        return max(int.from_bytes(data[16:20]), int.from_bytes(data[20:24]))
    if not data.startswith(b"\xff\xd8"):
        return 0
    at = 2
    while len(segment := data[at : at + 9]) == 9 and segment[0] == 0xFF:
        if segment[1] in _FRAME_MARKERS:
            return max(int.from_bytes(segment[5:7]), int.from_bytes(segment[7:9]))
        at += 2 + int.from_bytes(segment[2:4])
    return 0
