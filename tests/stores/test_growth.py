"""What runs and Sessions cost on disk, through the public API."""

import random
import subprocess
import sys

import anabranch as ab
from anabranch.stores import care
from anabranch.tools import write_file


def size(store):
    care.gc(store=store)
    return sum(file.stat().st_size for file in store.iterdir() if file.suffix != ".db-shm")


def test_a_store_grows_in_step_with_the_conversation(default_store):
    chance, session, sizes = random.Random(0), ab.Session("Hello."), []
    for _ in range(2):
        for _ in range(200):
            session = session.say(chance.randbytes(512).hex())
            ab.save_session(session)
        sizes.append(size(default_store))
    assert 100_000 < sizes[0] < sizes[1] <= 2.2 * sizes[0]


def test_a_large_file_is_stored_once_and_its_disk_is_freed(default_store):
    @ab.workflow
    def ten_steps(session):
        for number in range(10):
            session = write_file.call(session, path="notes.txt", content=f"{session.id} {number}")
        return session

    @ab.workflow
    def ten_forks(session):
        return ab.parallel(session, [ten_steps] * 10)[0]

    large = random.Random(0).randbytes(1 << 20)
    runs = [ab.run(ten_forks, ab.Session(name, files={"large.bin": large})) for name in "ab"]
    assert 1 << 20 < size(default_store) < 3 << 19
    care.remove(runs[0].id)
    assert size(default_store) > 1 << 20
    assert ab.load_run(runs[1].id).result.files["large.bin"] == large
    care.remove(runs[1].id)
    assert size(default_store) < 70_000


def test_a_fork_is_reopened_by_another_process_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fork = ab.Session("one", files={"a.txt": "A"}).say("two").fork("side").say("three")
    id = ab.save_session(fork, store="kept")
    care.gc(store="kept")
    (tmp_path / "elsewhere").mkdir()
    code = (
        f"import anabranch as ab; s = ab.load_session({id!r}, store='../kept')\n"
        "print(*(c.text for c in s.chunks), s.files['a.txt'], len(list(s.lineage())))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd="elsewhere", text=True)
    assert printed == f"one two three b'A' {len(list(fork.lineage()))}\n"


def test_a_saved_fork_takes_under_2_kb(default_store):
    session = ab.Session("Hello.")
    for number in range(200):
        session = session.say(f"Turn {number}. " * 50)
    ab.save_session(session)
    before = size(default_store)
    for number in range(200):
        ab.save_session(session.fork().say(f"What about {number}?"))
    assert size(default_store) - before < 200 * 2000


def test_a_session_in_hand_can_be_saved_after_gc_took_it(default_store):
    session = ab.Session("one", files={"a.txt": "A"}).say("two")
    care.remove(ab.save_session(session))
    assert care.gc().objects > 0
    later = session.say("three")
    assert ab.load_session(ab.save_session(later)).files["a.txt"] == b"A"
    assert care.verify() == []
