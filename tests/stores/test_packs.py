import hashlib
import os
import random
import struct
import zlib

import pytest
from support.records import STATE, fill, step
from support.windows import needs_modes, slow_on_windows

from anabranch._objects import BLOB, RECORD, digest, encode
from anabranch.errors import Error, NotFound, RunBusy, StoreError, UsageError
from anabranch.stores import care, open_store
from anabranch.stores._protocol import Batch

HEADER = struct.Struct(">16sIQQQ")


@pytest.fixture
def pack(tmp_path):
    fill(open_store(tmp_path / "source"))
    care.pack("r", tmp_path / "r.pack", store=tmp_path / "source")
    return tmp_path / "r.pack"


def parts(pack):
    data = pack.read_bytes()
    return list(HEADER.unpack_from(data)), zlib.decompress(data[HEADER.size : -32], -15)


def forge(pack, header, records):
    """A pack with a good checksum, whatever is in it."""
    data = HEADER.pack(*header) + zlib.compress(records, wbits=-15)
    pack.write_bytes(data + hashlib.sha256(data).digest())


def test_any_changed_or_lost_byte_is_refused(pack, default_store):
    sound = pack.read_bytes()
    for at in range(len(sound)):
        for data in (sound[:at], sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :]):
            pack.write_bytes(data)
            with pytest.raises(StoreError):
                care.unpack(pack)
    assert not default_store.exists()


@slow_on_windows
def test_forged_packs_are_refused_or_sound(pack):
    (header, records), rng, store, accepted = parts(pack), random.Random(3), open_store(None), 0
    for _ in range(1500):
        head, data = list(header), bytearray(records)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1, 1, 9]))
        head[4] = len(data)
        if rng.random() < 0.1:
            head[rng.randint(1, 4)] = rng.choice([0, 1, 5, 7, 2**31])
        forge(pack, head, data)
        try:
            id = care.unpack(pack)
        except Error:
            assert store.runs() == []
        else:
            accepted += 1
            assert store.verify() == []
            care.remove(id)
    assert 0 < accepted < 1000


def test_bombs_and_newer_formats_are_refused_unread(pack, default_store):
    header, records = parts(pack)
    bomb = records + bytes(30 << 20)
    for change, data, message in [
        ({4: len(bomb)}, bomb, "sizes"),
        ({4: 1 << 40}, records, "max_bytes"),
        ({2: 1 << 40}, records, "sizes"),
        ({}, b"\x7f\xff\xff\xff" + records, "more than it declares"),
        ({2: header[2] + 10_000, 4: 200_000}, records[:-9999] + bytes(200_000), "damaged"),
        ({1: 2}, records, "Upgrade"),
    ]:
        forge(pack, [change.get(at, value) for at, value in enumerate(header)], data)
        with pytest.raises(StoreError, match=message):
            care.unpack(pack)
    assert not default_store.exists()


def test_an_honest_run_of_zeros_is_no_bomb(tmp_path):
    blob = encode(BLOB, (), bytes(40 << 20))
    state = "done", encode(RECORD, [digest(blob)], b"")
    open_store(tmp_path).write(Batch({digest(blob): blob}, "zeros", state=state))
    care.pack("zeros", tmp_path / "pack", store=tmp_path)
    with pytest.raises(StoreError, match="max_bytes"):
        care.unpack(tmp_path / "pack", max_bytes=1 << 20)
    assert care.unpack(tmp_path / "pack") == "zeros"
    assert open_store(None).read([digest(blob)]) == {digest(blob): blob}


def test_unpack_never_replaces_a_run(pack):
    store = open_store(None)
    assert care.unpack(pack) == care.unpack(pack) == "r"
    assert store.run("r").usage.requests == 3
    store.write(step("r", 7))
    with pytest.raises(UsageError, match="different run"):
        care.unpack(pack)
    lease = store.acquire("r")
    with pytest.raises(RunBusy):
        care.unpack(pack)
    store.release(lease)
    assert len(store.rows("r")) == 4


def test_a_live_run_arrives_interrupted(tmp_path):
    source = open_store(tmp_path)
    lease = source.acquire("r")
    source.write(Batch(run="r", state=("running", STATE[1]), cancel=True))
    care.pack("r", tmp_path / "pack", store=source)
    source.release(lease)
    run = open_store(None).run(care.unpack(tmp_path / "pack"))
    assert (run.status, run.cancel) == ("interrupted", False)


@needs_modes
def test_wrong_paths_are_named_and_nothing_is_overwritten(pack, tmp_path):
    source = tmp_path / "source"
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "notes").write_text("mine")
    care.pack("r", pack, store=source)
    for target in ("notes", "pipe", "source", "no/folder"):
        with pytest.raises(Error, match=target):
            care.pack("r", tmp_path / target, store=source)
        with pytest.raises(Error, match=target):
            care.unpack(tmp_path / target)
    with pytest.raises(NotFound):
        care.pack("other", tmp_path / "other", store=source)
    assert sorted(os.listdir(tmp_path)) == ["notes", "pipe", "r.pack", "source"]
    assert (tmp_path / "notes").read_text() == "mine"
