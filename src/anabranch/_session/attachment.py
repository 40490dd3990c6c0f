"""Images, PDFs and other files that are part of a turn."""

from __future__ import annotations

import os

from anabranch._objects import Blob, canonical
from anabranch.errors import NotFound, UsageError

MAX_BYTES = 50 * 2**20
_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF": "application/pdf",
}


class File:
    """An attachment, from a path or from bytes. The media type is guessed unless given."""

    __slots__ = ("_blob", "media_type", "name")

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        *,
        media_type: str | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(source, bytes):
            data = source
        else:
            name = name or os.path.basename(source)
            try:
                with open(source, "rb") as file:
                    data = file.read(MAX_BYTES + 1)
            except OSError as error:
                raise NotFound(f"Cannot attach {source}: {error.strerror}.") from None
        self.name = canonical(name or "attachment")
        if len(data) > MAX_BYTES:
            raise UsageError(
                f"{self.name} is over the limit of {MAX_BYTES >> 20} MB for an attachment. "
                "Put it in the Session's files instead."
            )
        self._blob = Blob(data)
        self.media_type = media_type or _guess(self.name, data)

    @classmethod
    def _of(cls, blob: Blob, media_type: str, name: str) -> File:
        file = cls.__new__(cls)
        file._blob, file.media_type, file.name = blob, media_type, name
        return file

    @property
    def data(self) -> bytes:
        """The content."""
        return self._blob.read()

    def _key(self) -> tuple[str, str, str]:
        return self._blob.id, self.media_type, self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"<File {self.name!r}, {self.media_type}, {self._blob.size:,} bytes>"


def _guess(name: str, data: bytes) -> str:
    import mimetypes

    for signature, media_type in _SIGNATURES.items():
        if data.startswith(signature):
            return media_type
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    fallback = "application/octet-stream" if b"\0" in data[:8000] else "text/plain"
    return mimetypes.guess_type(name)[0] or fallback
