"""One piece of a conversation, named by what it says."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import msgspec

from anabranch import _objects
from anabranch._objects import Blob, Read, Stored, canonical
from anabranch._session.attachment import File
from anabranch._session.message import Reasoning, ToolCall

Kind: TypeAlias = Literal[
    "message", "system", "answer", "tool_call", "tool_result", "feedback", "summary", "memory"
]


class Detail(msgspec.Struct, frozen=True, omit_defaults=True):
    """What some kinds of chunk hold beside their text."""

    calls: tuple[ToolCall, ...] = ()
    """The calls of a model's turn, or the one call that a `tool.call` step answers."""
    tool: str = ""
    index: int | None = None
    """Which of the preceding turn's calls a result answers."""
    failed: bool = False
    value: str | None = None
    """The output as JSON, where it is not the text itself. Empty if the text is that JSON."""
    imported: bool = False
    """An assistant turn from outside, which every agent takes as its own."""
    reasoning: Reasoning | None = None
    prefix: str = ""
    """The digest of the request that `reasoning` answered."""


PLAIN = Detail()
_Payload = tuple[Kind, str, str, Detail, list[tuple[str, str, int]]]
_decode = msgspec.msgpack.Decoder(_Payload).decode


class Chunk(Stored):
    """A turn, a tool's result, a summary or recalled memory. Equal content has an equal `id`."""

    __slots__ = ("_author", "_detail", "_files", "_kind", "_rendered", "_text")

    def __init__(
        self,
        kind: Kind,
        author: str,
        text: str,
        detail: Detail = PLAIN,
        files: tuple[File, ...] = (),
    ) -> None:
        self._kind, self._author, self._text = kind, canonical(author), canonical(text)
        self._detail, self._files = detail, files
        self._home = None
        self._rendered: Any = None
        self.id = _objects.digest(self._encode())

    @property
    def kind(self) -> Kind:
        """What sort of chunk this is."""
        return self._kind

    @property
    def author(self) -> str:
        """The person or agent that wrote it, or that called the tool."""
        return self._author

    @property
    def text(self) -> str:
        """The whole text, however little of it a model was shown."""
        return self._text

    @property
    def files(self) -> tuple[File, ...]:
        """Its attachments."""
        return self._files

    def _links(self) -> Iterable[Stored]:
        return [file._blob for file in self._files]

    def _encode(self) -> bytes:
        files = [(file.media_type, file.name, file._blob.size) for file in self._files]
        payload = msgspec.msgpack.encode(
            (self._kind, self._author, self._text, self._detail, files)
        )
        return _objects.encode(_objects.CHUNK, [file._blob.id for file in self._files], payload)

    @classmethod
    def _load(cls, id: str, data: bytes, read: Read, home: object) -> Chunk:
        _, links, payload = _objects.decode(data)
        chunk = cls.__new__(cls)
        chunk._kind, chunk._author, chunk._text, chunk._detail, files = _decode(payload)
        chunk._files = tuple(
            File._of(Blob.stored(link, size, read, home), media_type, name)
            for link, (media_type, name, size) in zip(links, files, strict=True)
        )
        chunk.id, chunk._home, chunk._rendered = id, home, None
        return chunk

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chunk) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        calls = ", ".join(call.name for call in self._detail.calls)
        text = self._text or calls
        return f"<{self._kind} by {self._author!r}: {text[:70]!r}{'...' * (len(text) > 70)}>"
