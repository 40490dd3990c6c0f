"""A run as one file. docs/store.md gives the format.

A pack may come from anyone, and may be larger than memory. So it is read as a stream, three times:
for its checksum, to check all its records within the sizes that it declares, and only then to
write them. A bad pack thus leaves nothing in the store.
"""

from __future__ import annotations

import hashlib
import math
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Annotated, BinaryIO

import msgspec

from anabranch._install import install_hint
from anabranch._objects import digest
from anabranch._session.usage import Usage
from anabranch.errors import NotFound, StoreError, UsageError
from anabranch.stores import _format, _transfer
from anabranch.stores._cards import card_of, thread_after
from anabranch.stores._index import is_indexed
from anabranch.stores._protocol import Batch, Row, RunRow, Status, Store

MAGIC = b"anabranch pack\n\0"
VERSION = 1
MAX_RATIO = 100
"""How many times its file's size a pack may unpack to, beyond the first megabyte."""
MAX_RECORDS = 5_000_000

_HEADER = struct.Struct(">16sIQQQ")
"""Magic, version, count of objects, count of rows, and the size of all records."""
_SUM = 32
_STEP = 1 << 16
_MIN_RECORD = 8

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class _PackedRun(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    status: Status
    data: bytes
    created: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    updated: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    usage: tuple[_Count, _Count, _Count, _Count, Annotated[float, msgspec.Meta(ge=0)] | None]


_decode_run = msgspec.msgpack.Decoder(_PackedRun).decode
_decode_row = msgspec.msgpack.Decoder(tuple[bytes, bytes, bytes]).decode


def write(store: Store, run: RunRow, rows: list[Row], path: str) -> None:
    usage = msgspec.structs.astuple(run.usage)
    head = _PackedRun(run.id, run.status, run.data, run.created, run.updated, usage)
    roots = [link for data in (run.data, *(row.data for row in rows)) for link in _links(data)]
    records = chain(
        [msgspec.msgpack.encode(head)],
        _objects_in_order(store, roots),
        (
            msgspec.msgpack.encode((bytes.fromhex(r.key), _format.scope_bytes(r.scope), r.data))
            for r in rows
        ),
    )
    partial = f"{path}.{os.urandom(4).hex()}.part"
    try:
        if os.path.exists(path) and not _is_pack(path):
            raise UsageError(f"{path} exists and is not a pack. Choose another name.")
        with open(partial, "xb+") as file:
            file.seek(_HEADER.size)
            count, size = _deflate(records, file)
            file.seek(0)
            file.write(_HEADER.pack(MAGIC, VERSION, count - 1 - len(rows), len(rows), size))
            file.seek(0)
            file.write(hashlib.file_digest(file, "sha256").digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise StoreError(f"{path} cannot be written: {error.strerror}. Try elsewhere.") from error
    finally:
        with suppress(OSError):
            os.unlink(partial)


def _is_pack(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, b"")


def _links(data: bytes) -> list[str]:
    return [_format.name(link) for link in _format.links(data)]


def _objects_in_order(store: Store, roots: list[str]) -> Iterator[bytes]:
    """All that the roots lead to, each after its links."""
    read = _transfer.reader(store)
    seen: set[str] = set()
    stack: list[str | bytes] = [*reversed(roots)]
    while stack:
        item = stack.pop()
        if isinstance(item, bytes):
            yield item
        elif item not in seen:
            seen.add(item)
            data = read([item])[item]
            stack += [data, *reversed(_links(data))]


def _deflate(records: Iterator[bytes], file: BinaryIO) -> tuple[int, int]:
    stream = zlib.compressobj(6, zlib.DEFLATED, -15)
    count = 0
    size = 0
    for record in records:
        count += 1
        size += 4 + len(record)
        file.write(stream.compress(len(record).to_bytes(4)) + stream.compress(record))
    if count > MAX_RECORDS:
        raise UsageError(f"A pack holds up to {MAX_RECORDS:,} objects and rows. Copy the store.")
    file.write(stream.flush())
    # Padding keeps an honest run of very repetitive files within the ratio that `unpack` allows.
    file.write(bytes(max(0, _least_file_size(size) - file.tell())))
    return count, size


def _least_file_size(size: int) -> int:
    return (size - (1 << 20)) // MAX_RATIO


class _Pack:
    """An open pack whose header and checksum hold. Its content is still a stranger's."""

    def __init__(self, file: BinaryIO, path: str, max_bytes: int) -> None:
        self._file = file
        self._path = path
        self._end = os.fstat(file.fileno()).st_size - _SUM
        header = file.read(_HEADER.size)
        if not header.startswith(MAGIC):
            raise StoreError(f"{path} is not a pack. `anabranch pack` makes one.")
        if self._end < _HEADER.size:
            raise self._damaged("it is cut short")
        _, version, self._objects, self._rows, self._size = _HEADER.unpack(header)
        if version > VERSION:
            raise StoreError(
                f"{path} has pack format {version}, and this Anabranch reads up to {VERSION}. "
                + install_hint()
            )
        if self._size > max_bytes:
            raise StoreError(
                f"{path} unpacks to {self._size:,} bytes, past the limit of {max_bytes:,}. "
                "If you trust it, call `care.unpack` with a larger `max_bytes`."
            )
        count = 1 + self._objects + self._rows
        count_fits = count <= min(MAX_RECORDS, self._size // _MIN_RECORD)
        file_fits = _least_file_size(self._size) <= self._end <= self._size * 1.01 + _STEP
        if not (version and count_fits and file_fits):
            raise self._damaged("its sizes are not those of a run")
        total = hashlib.sha256(header)
        for piece in self._pieces():
            total.update(piece)
        if total.digest() != file.read():
            raise self._damaged("its checksum is wrong")

    def _damaged(self, why: str) -> StoreError:
        return StoreError(f"{self._path} is damaged: {why}. Nothing was unpacked. Pack it again.")

    def _pieces(self) -> Iterator[bytes]:
        self._file.seek(_HEADER.size)
        for at in range(_HEADER.size, self._end, _STEP):
            yield self._file.read(min(_STEP, self._end - at))

    def _records(self) -> Iterator[bytes]:
        stream = zlib.decompressobj(-15)
        pieces = self._pieces()
        buffer = bytearray()
        left = self._size

        def take(size: int) -> bytes:
            nonlocal left
            left -= size
            if left < 0 or size > _format.MAX_OBJECT:
                raise self._damaged("it holds more than it declares")
            while len(buffer) < size:
                piece = stream.unconsumed_tail or next(pieces, b"")
                more = b"" if stream.eof else stream.decompress(piece, _STEP)
                if not more and (stream.eof or not piece):
                    raise self._damaged("it holds less than it declares")
                buffer.extend(more)
            taken = bytes(buffer[:size])
            del buffer[:size]
            return taken

        for _ in range(1 + self._objects + self._rows):
            yield take(int.from_bytes(take(4)))
        if left:
            raise self._damaged("it holds less than it declares")

    def objects(self) -> Iterator[tuple[str, bytes]]:
        records = self._records()
        next(records)
        for _, data in zip(range(self._objects), records, strict=False):
            yield digest(data), data

    def check(self) -> tuple[_PackedRun, list[Row]]:
        """Reads it all, and makes sure that it links to nothing outside itself."""
        held: set[str] = set()

        def closed(data: bytes) -> bytes:
            if not _format.well_formed(data) or not held.issuperset(_links(data)):
                raise self._damaged("it links to an object that it does not hold")
            return data

        rows: dict[bytes, Row] = {}
        try:
            records = self._records()
            run = _decode_run(next(records))
            for count, record in enumerate(records, 1):
                if count <= self._objects:
                    held.add(digest(closed(record)))
                else:
                    key, scope, data = _decode_row(record)
                    rows[key] = Row(key.hex(), scope.decode("utf-8", "surrogatepass"), closed(data))
                if len(held) + len(rows) < count:
                    raise self._damaged("it repeats itself")
        except (zlib.error, msgspec.MsgspecError, UnicodeError, RecursionError):
            raise self._damaged("a record cannot be read") from None
        closed(run.data)
        sound = run.id and _format.storable(run.id) and math.isfinite(run.usage[4] or 0)
        if not sound or any(len(key) != 16 for key in rows):
            raise self._damaged("an id, a key or the cost is not valid")
        return run, list(rows.values())


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(f"{path} is not a file. Name one that `anabranch pack` wrote.")
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise NotFound(f"There is no file {path}.") from None
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}.") from error


def load(store: Store, path: str, max_bytes: int) -> str:
    with _opened(path) as file:
        pack = _Pack(file, path, max_bytes)
        run, rows = pack.check()
        status: Status = "interrupted" if run.status == "running" else run.status
        # The lease keeps anyone from starting a run of this id between the look and the write.
        lease = store.acquire(run.id)
        try:
            if (present := store.run(run.id)) is None:
                batch = Batch(run=run.id, lease=lease, rows=rows, state=(status, run.data))
                batch.usage = Usage(*run.usage)
                batch.times = (run.created, run.updated)
                batch.sync = True
                # The objects go first, since the card and the thread are read from them.
                _transfer.send(store, Batch(), lambda _: pack.objects())
                if is_indexed(store):
                    batch.card = card_of(run.id, run.data, store.read)
                    batch.thread = thread_after(store, run.id, status, run.data, run.updated)
                _transfer.send(store, batch, lambda retry: pack.objects() if retry else ())
            elif present.data != run.data or rows != [
                Row(row.key, row.scope, row.data) for row in store.rows(run.id)
            ]:
                raise UsageError(
                    f"{store.url} already has a different run {run.id!r}, which was left as it is. "
                    "Unpack into another store, or remove that run first with `anabranch rm`."
                )
        finally:
            store.release(lease)
    return run.id
