import copy
import pickle
import random

import pytest

import anabranch as ab
from anabranch import _objects
from anabranch._files.merge import merge_trees
from anabranch._files.tree import EMPTY, Entry, Tree
from anabranch._objects import Blob


def objects(tree):
    found, stack = {}, [tree]
    while stack:
        item = stack.pop()
        found[item.id] = item.encode()
        stack += item.links()
    return found


def reopened(tree, reads=None):
    held = objects(tree)

    def read(ids):
        if reads is not None:
            reads.extend(ids)
        return {id: held[id] for id in ids}

    return Tree.stored(tree.id, read, None)


@pytest.mark.parametrize("seed", range(6))
def test_a_tree_acts_as_a_dict_and_its_id_depends_only_on_content(seed):
    rng = random.Random(seed)
    paths = [f"{rng.choice(['', 'a/', 'a/b/'])}f{n}" for n in range(rng.choice([60, 130, 2000]))]
    tree, model = EMPTY, {}
    for _ in range(25):
        deleting = rng.choice([0.1, 0.95])
        chosen = rng.sample(paths, rng.randrange(len(paths)))
        edits = {p: None if rng.random() < deleting else b"%d" % rng.randrange(2) for p in chosen}
        old, before = rng.choice([tree, reopened(tree)]), model
        tree = old.update({path: data and Entry(Blob(data)) for path, data in edits.items()})
        model = {path: data for path, data in (model | edits).items() if data}

        assert {path: entry.blob.read() for path, entry in tree.items()} == model
        assert (tree.id, tree.count) == (Tree.of(model).id, len(model))
        assert all((tree.get(path) is not None) == (path in model) for path in chosen)
        changed = [path for path in paths if before.get(path) != model.get(path)]
        assert sorted(path for path, _, _ in tree.changes(old)) == sorted(changed)
        assert old.id == Tree.of(before).id


def test_a_write_to_a_huge_flat_folder_reads_and_stores_little():
    big = Tree.of({f"file-{n}.txt": "x" for n in range(20_000)})
    held, reads = objects(big), []
    assert max(map(len, held.values())) < 2_000
    lazy = reopened(big, reads)
    assert reads == []
    changed = lazy.write("file-7.txt", "y")
    assert [path for path, _, _ in changed.changes(lazy)] == ["file-7.txt"]
    assert (changed.count, changed.conflicts) == (20_000, ())
    assert len(reads) <= 5
    assert sum(len(data) for id, data in objects(changed).items() if id not in held) < 4_000


def test_conflicts_survive_storing_and_pickling():
    base = Tree.of({"text": "a\n", "bin": b"\0", "gone": "a\n"})
    ours = Tree.of({"text": "b\n", "bin": b"\0b", "both": "file"})
    theirs = Tree.of({"text": "c\n", "bin": b"\0c", "gone": "c\n", "both/inner": ""})
    merged = merge_trees(base, ours, theirs, ("é :x", ""))
    assert len(merged.conflicts) == 4
    for again in (reopened(merged), pickle.loads(pickle.dumps(merged)), copy.deepcopy(merged)):
        assert list(again.items()) == list(merged.items())
        assert _objects.digest(again.encode()) == merged.id
        assert again.conflicts == merged.conflicts


def test_the_deepest_path_works_everywhere():
    path = "/".join(["d"] * 64)
    tree = Tree.of({path: "x"})
    assert pickle.loads(pickle.dumps(tree)) == tree
    assert [name for name, _, _ in reopened(tree).changes(EMPTY)] == [path]


@pytest.mark.parametrize(
    "path",
    [
        *["", ".", "/etc/passwd", "../x", "a/../../x", "a/", "a\0b", "\ud800", "\udcc3\udca9", 7],
        *[".git/hooks/x", "sub/.GIT/config", ".g\u200cit/x", "x" * 256, "d/" * 64 + "x"],
    ],
)
def test_bad_paths_are_refused(path):
    with pytest.raises(ab.UsageError, match="path"):
        ab.Session().write(path, "x")
    with pytest.raises(ab.UsageError, match="path"):
        ab.Session(files={path: "x"})


def test_bad_contents_and_clashing_names_are_refused():
    session = ab.Session(files={"file": "", "folder/inner": ""})
    for path in ("file/inner", "folder"):
        with pytest.raises(ab.UsageError, match="both a file and a folder"):
            session.write(path, "x")
    with pytest.raises(ab.UsageError, match="text or bytes, not int"):
        session.write("x", 5)
    with pytest.raises(ab.UsageError, match="twice"):
        ab.Session(files={"a": "1", "./a": "2"})


@pytest.mark.parametrize("name", [b"..", b".git", b"a/b", b"", b"/etc"])
def test_a_stored_tree_cannot_name_a_path_outside(name):
    data = _objects.encode(_objects.TREE, [Blob(b"x").id], b"1n\0" + name + b"\0file 1")
    tree = Tree.stored(_objects.digest(data), lambda ids: dict.fromkeys(ids, data), None)
    with pytest.raises(ab.StoreError, match="damaged"):
        list(tree.items())


def test_a_damaged_tree_gives_a_store_error_or_a_valid_tree():
    sides = [Tree.of({"a": data, "d/x": "", "z": ""}) for data in "123"]
    tree = merge_trees(*sides, ("ours", "theirs"))
    rng, refused = random.Random(0), 0
    for _ in range(2_000):
        data = bytearray(tree.encode())
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(4)] = rng.choice([b"", b"\0", b" ", b":", b"9", b"\xff"])
        damaged = Tree.stored("s2-00", lambda ids, d=bytes(data): dict.fromkeys(ids, d), None)
        try:
            assert damaged.encode()[:1] == _objects.TREE
        except ab.StoreError:
            refused += 1
    assert refused > 500


def test_files_is_a_read_only_mapping():
    files = ab.Session(files={"b/c": "é", "./a": b"\xff"}).files
    assert files == {"a": b"\xff", "b/c": "é".encode()}
    assert (list(files), len(files)) == (["a", "b/c"], 2)
    assert ("b" in files, 5 in files, files.get("b")) == (False, False, None)
    with pytest.raises(KeyError, match="no file 'x'") as raised:
        files["x"]
    assert isinstance(raised.value, ab.NotFound)
    with pytest.raises(TypeError):
        files["a"] = b""
