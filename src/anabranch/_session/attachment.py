"""Images, PDFs and other files that are part of a turn."""

from __future__ import annotations

import os

from anabranch._files.text import decode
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

    @property
    def data(self) -> bytes:
        """The content."""
        return self._blob.read()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and file_key(self) == file_key(other)

    def __hash__(self) -> int:
        return hash(file_key(self))

    def __repr__(self) -> str:
        return f"<File {self.name!r}, {self.media_type}, {self._blob.size:,} bytes>"


def blob_of(file: File) -> Blob:
    return file._blob  # noqa: SLF001 - the one way from a public File to what is stored of it


def file_of(blob: Blob, media_type: str, name: str) -> File:
    """The attachment that a stored chunk describes. Its bytes are read when they are asked for."""
    file = File.__new__(File)
    file._blob = blob  # noqa: SLF001 - the public constructor takes no blob
    file.media_type = media_type
    file.name = name
    return file


def file_key(file: File) -> tuple[str, str, str]:
    """What tells one attachment from another. Request digests cover it."""
    return blob_of(file).id, file.media_type, file.name


def is_marked_as_text(file: File) -> bool:
    """Whether a byte order mark shows it to be text, where its name gave no type."""
    if file.media_type != "application/octet-stream":
        return False
    text = decode(file.data)
    return text is not None and bool(text.mark)


def text_of(file: File) -> str:
    """A text file's content, in UTF-8 or in the encoding that its byte order mark declares."""
    text = decode(file.data)
    return text.content if text and text.encoding else file.data.decode(errors="replace")


def _guess(name: str, data: bytes) -> str:
    import mimetypes

    for signature, media_type in _SIGNATURES.items():
        if data.startswith(signature):
            return media_type
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    fallback = "application/octet-stream" if b"\0" in data[:8000] else "text/plain"
    return mimetypes.guess_type(name)[0] or fallback
