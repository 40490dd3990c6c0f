"""What a run stores: its state, and one record for each entry of its journal."""

from __future__ import annotations

from hashlib import sha256
from typing import Any, TypeVar

import msgspec

from anabranch import _objects
from anabranch._session.usage import NOTHING, Usage
from anabranch.errors import StoreError
from anabranch.stores._protocol import Row

FORMAT = 1


class Fault(msgspec.Struct, frozen=True, array_like=True):
    """An exception, as much of it as is plain data."""

    type: str
    message: str
    args: str | None = None
    attributes: str | None = None
    members: tuple[Fault, ...] = ()
    """What an exception group holds."""


class Linked(msgspec.Struct, omit_defaults=True):
    """Something stored that refers to objects. These ids are its links, not its payload."""

    input: str | None = None
    node: str | None = None
    spec: str | None = None


_SHORT = dict(
    zip(
        "kind digest occurrence phase agent name started seconds value usage info variant".split(),  # noqa: SIM905
        "kdopantsvuim",
        strict=True,
    )
)


class Record(Linked, omit_defaults=True, rename=_SHORT):
    """One effect, or a note about one.

    `input` is the Session that it was given, `node` the Session that it made, and `spec` a blob
    of JSON that describes the agent or tool.
    """

    kind: str = ""
    digest: bytes = b""
    occurrence: int = 0
    phase: str = ""
    """Empty for the result. Else `intent:N`, `pending:KIND:N`, `settled:KIND:N` or `void`."""
    agent: str = ""
    name: str = ""
    started: float = 0.0
    seconds: float = 0.0
    value: Any = None
    usage: Usage | None = None
    info: dict[str, Any] | None = None
    variant: bytes = b""
    """What must also match for a rerun to reuse it, though a resume may change it."""
    fault: Fault | None = None
    reused: bool = False
    unsure: bool = False
    """A failed call that may have taken effect, so that only a person can have it tried again."""


class State(Linked, omit_defaults=True):
    """A run. `input` is the Session that it started from, and `node` its result."""

    format: int = 0
    flow: str = ""
    source: str | None = None
    """The workflow as `file.py:Name` or `module:Name`, where that is known."""
    model: dict[str, Any] | None = None
    budget: dict[str, Any] | None = None
    reuse: str | None = None
    redo: tuple[str, ...] = ()
    seconds: float = 0.0
    reused: Usage = NOTHING
    fault: Fault | None = None
    retry: tuple[str, ...] = ()
    """The keys of the failures that ended the run, which a resume tries afresh."""
    pending: tuple[str, ...] = ()
    engine: str | None = None
    """The address of the cluster that carries it on, if one does."""
    input_type: str | None = None
    result_type: str | None = None
    """The names of the types of the two Sessions' outputs, where they have any."""
    since: float | None = None
    """When it handed its branches to other workers. Their time counts as its own."""


L = TypeVar("L", bound=Linked)
_LINKS = ("input", "node", "spec")
_decoders: dict[type, msgspec.msgpack.Decoder[Any]] = {
    kind: msgspec.msgpack.Decoder(tuple[int, kind])  # type: ignore[valid-type]
    for kind in (Record, State)
}


def encode(item: Linked) -> bytes:
    links = item.input, item.node, item.spec
    present = sum(1 << bit for bit, link in enumerate(links) if link)
    bare = msgspec.structs.replace(item, input=None, node=None, spec=None)
    payload = msgspec.msgpack.encode((present, bare))
    return _objects.encode(_objects.RECORD, [link for link in links if link], payload)


def decode(data: bytes, kind: type[L]) -> L:
    _, links, payload = _objects.decode(data)
    item: L
    try:
        present, item = _decoders[kind].decode(payload)
        for bit, name in enumerate(_LINKS):
            if present >> bit & 1:
                setattr(item, name, links.pop(0))
    except (msgspec.DecodeError, IndexError) as error:
        raise StoreError(
            f"A run's record cannot be read ({error}). It is damaged, which `anabranch verify` "
            "shows, or a newer Anabranch wrote it."
        ) from None
    if isinstance(item, State) and item.format > FORMAT:
        raise StoreError(
            f"This run has format {item.format}, and this Anabranch reads up to {FORMAT}. "
            "Upgrade Anabranch."
        )
    return item


def fingerprint(*parts: object) -> bytes:
    """The digest of a request."""
    return sha256(msgspec.msgpack.encode(parts, order="sorted")).digest()[:16]


def key_of(scope: str, kind: str, digest: bytes, occurrence: int, phase: str = "") -> str:
    return sha256(f"{scope}\0{kind}\0{occurrence}\0{phase}\0".encode() + digest).hexdigest()[:32]


def row_of(scope: str, record: Record) -> Row:
    key = key_of(scope, record.kind, record.digest, record.occurrence, record.phase)
    return Row(key, scope, encode(record))


def note_on(record: Record, phase: str, **fields: Any) -> Record:
    """A record about the same effect, in another phase."""
    return Record(
        kind=record.kind, digest=record.digest, occurrence=record.occurrence, phase=phase, **fields
    )
