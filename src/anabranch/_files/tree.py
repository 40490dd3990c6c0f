"""An immutable tree of files that shares all that it can with the tree that it was made from.

Every step may change a file, and must not pay for the others. So a change makes new nodes only on
the way to that file, and a comparison skips any two nodes with the same id.

A folder of up to `_LEAF` names is one node. A larger one is split 16 ways by the hash of each
name, again and again, so no node is large and the shape depends only on the content.

A stored tree is read a node at a time, when it is looked into. A parent stores its children's
counts, so that the number of files and the absence of conflicts are known without that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias, TypeVar

from anabranch._files import limits
from anabranch._files.entry import Entry
from anabranch._files.entry_format import describe_entry, parse_entry, side_blobs
from anabranch._objects import TREE, Blob, Read, Stored, canonical, decode, digest, encode
from anabranch.errors import StoreError, UsageError

__all__ = ["EMPTY", "Change", "Entry", "Tree"]

T = TypeVar("T")

_LEAF = 32
Change: TypeAlias = tuple[str, Entry | None, Entry | None]
"""A path, its old entry and its new one."""
_Children: TypeAlias = "dict[str, Entry | Tree]"
_Edits: TypeAlias = dict[str, dict[str, Entry | None]]
"""For each name in a folder, the new entries by their path below it; "" is the name itself."""


class Counts(NamedTuple):
    """The names in a folder or shard, and the files and conflicts anywhere below it."""

    names: int
    files: int
    conflicts: int


class Tree(Stored):
    """A folder, or one shard of a large folder. It is never empty, except at the root."""

    __slots__ = ("_children", "_counts", "_read", "_split")

    _children: _Children | None
    """By name or, if `_split`, by hex digit. None until a stored node is read."""
    _counts: Counts | None
    _read: Read | None

    def __init__(self, children: _Children, split: bool = False) -> None:
        self._children = dict(sorted(children.items()))
        self._split = split
        self._counts = None
        self._read = None
        self.home = None
        self.id = digest(self.encode())

    @classmethod
    def of(cls, files: Mapping[str, str | bytes]) -> Tree:
        """The tree with these contents by path, which are checked against the limits."""
        entries: dict[str, Entry | None] = {}
        total = 0
        for given, data in files.items():
            path = limits.clean_path(given)
            if path in entries:
                raise UsageError(f"The file {path!r} is given twice, once as {given!r}.")
            blob = _blob(path, data)
            entries[path] = Entry(blob)
            total += blob.size
            limits.check_totals(path, len(entries), total)
        return EMPTY.replace(entries)

    @classmethod
    def stored(cls, id: str, read: Read, home: object, counts: Counts | None = None) -> Tree:
        """A tree that is read when it is looked into."""
        if id == EMPTY.id:
            return EMPTY
        tree: Tree = cls.__new__(cls)
        tree._children = None
        tree._counts = counts
        tree._read = read
        tree.home = home
        tree.id = id
        return tree

    @property
    def count(self) -> int:
        """The number of files."""
        return self.counts().files

    @property
    def conflicts(self) -> tuple[str, ...]:
        """The paths that are in conflict, in order."""
        return tuple(sorted(self._conflicts("")))

    def counts(self) -> Counts:
        if self._counts is None:
            names = files = conflicts = 0
            for child in self._open().values():
                if isinstance(child, Tree):
                    below = child.counts()
                    names += below.names if self._split else 1
                    files += below.files
                    conflicts += below.conflicts
                else:
                    names += 1
                    files += 1
                    if child.conflict is not None:
                        conflicts += 1
            self._counts = Counts(names, files, conflicts)
        return self._counts

    def get(self, path: str) -> Entry | None:
        """The file at a path, if there is one."""
        found = self._find(path)
        return found if isinstance(found, Entry) else None

    def folder(self, path: str) -> Tree | None:
        """The folder at a path, if there is one. "" is this folder."""
        found = self._find(path) if path else self
        return found if isinstance(found, Tree) else None

    def has_room_for(self, path: str) -> bool:
        """Whether a file can be written there: no folder is, nor a file on the way to it."""
        return self.folder(path) is None and not any(map(self.get, limits.parents(path)))

    def names(self) -> _Children:
        """The files and folders directly in this one. Do not change the result."""
        children = self._open()
        if not self._split:
            return children
        self._load(children.values())
        names: _Children = {}
        for shard in children.values():
            names |= _tree(shard).names()
        return names

    def items(self, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        """Every file, in order of name within each folder."""
        names = self.names()
        self._load(names.values())
        for name in sorted(names):
            child = names[name]
            if isinstance(child, Entry):
                yield prefix + name, child
            else:
                yield from child.items(f"{prefix}{name}/")

    def write(self, path: str, data: str | bytes) -> Tree:
        """Sets a file's content. One that was executable stays so."""
        path = limits.clean_path(path)
        old = self.get(path)
        runs = old is not None and old.mode == "exec"
        return self.update({path: Entry(_blob(path, data), "exec" if runs else "file")})

    def update(self, entries: Mapping[str, Entry | None]) -> Tree:
        """Writes and deletes files. That resolves their conflicts, unless markers remain."""
        if self.counts().conflicts:
            entries = {path: self._unresolved(path, new) for path, new in entries.items()}
        return self.replace(entries)

    def replace(self, entries: Mapping[str, Entry | None]) -> Tree:
        """Sets exactly these entries. A folder ends with its last file."""
        for path, entry in entries.items():
            # Each new name is checked on the way down. These faults are of the path as a whole.
            if entry and (path.count("/") >= limits.MAX_DEPTH or path.endswith("/")):
                limits.clean_path(path)
        return self._edit(_by_name(entries), "", 0) if entries else self

    def changes(self, old: Tree) -> Iterator[Change]:
        """(path, old entry, new entry) for each file that differs, in no set order."""
        return self._changes(old, "")

    def _unresolved(self, path: str, new: Entry | None) -> Entry | None:
        """The new entry, still in conflict if it has the old one's markers."""
        old = self.get(path)
        if new and old and old.conflict and old.conflict.marked(new.blob.read()):
            return Entry(new.blob, new.mode, new.conflict or old.conflict)
        return new

    def _find(self, path: str) -> Entry | Tree | None:
        found: Entry | Tree | None = self
        for name in path.split("/"):
            if not isinstance(found, Tree):
                return None
            shard: Tree = found
            level = 0
            while (children := shard._open()) and shard._split:
                shard = _tree(children.get(_digit(name, level)))
                level += 1
            found = children.get(name)
        return found

    def _edit(self, edits: _Edits, prefix: str, level: int) -> Tree:
        """This node with the edits made. It is `level` splits below the folder at `prefix`."""
        children = dict(self._open())
        if self._split:
            for digit, share in _by_digit(edits, level).items():
                shard: Tree = _tree(children.pop(digit, None))
                shard = shard._edit(share, prefix, level + 1)
                if shard.count:
                    children[digit] = shard
            edited = Tree(children, split=True)
            if edited.counts().names <= _LEAF:
                edited = Tree(edited.names())
        else:
            for name, below in edits.items():
                if child := self._edit_child(children.pop(name, None), below, prefix, name):
                    children[name] = child
            edited = _sharded(children, level)
        return self if edited.id == self.id else edited

    def _edit_child(
        self, old: Entry | Tree | None, below: dict[str, Entry | None], prefix: str, name: str
    ) -> Entry | Tree | None:
        """What a name stands for after the edits at it and below it."""
        file = below.pop("", old if isinstance(old, Entry) else None)
        folder: Tree = _tree(old)
        if below:
            folder = folder._edit(_by_name(below), f"{prefix}{name}/", 0)
        if file and folder.count:
            raise UsageError(f"{prefix + name!r} cannot be both a file and a folder.")
        new = folder if folder.count else file
        if new and not old and (fault := limits.name_fault(name)):
            raise UsageError(f"The path {prefix + name!r} cannot be used: {fault}.")
        return new

    def _changes(self, old: Tree, prefix: str) -> Iterator[Change]:
        if self.id == old.id:
            return
        after = self._open()
        before = old._open()
        by_shard = self._split and old._split
        if not by_shard:
            after = self.names()
            before = old.names()
        for key in {**before, **after}:
            was = before.get(key)
            now = after.get(key)
            if was is now:
                continue
            was_file = was if isinstance(was, Entry) else None
            now_file = now if isinstance(now, Entry) else None
            if was_file != now_file:
                yield prefix + key, was_file, now_file
            if isinstance(was, Tree) or isinstance(now, Tree):
                inner: Tree = _tree(now)
                yield from inner._changes(_tree(was), prefix if by_shard else f"{prefix}{key}/")

    def _conflicts(self, prefix: str) -> Iterator[str]:
        if not self.counts().conflicts:
            return
        for key, child in self._open().items():
            if isinstance(child, Tree):
                inner: Tree = child
                yield from inner._conflicts(prefix if self._split else f"{prefix}{key}/")
            elif child.conflict:
                yield prefix + key

    def _open(self) -> _Children:
        """The children. Only after this is `_split` known of a stored node."""
        if self._children is None:
            self._load([self])
        assert self._children is not None
        return self._children

    @staticmethod
    def _load(children: Iterable[Entry | Tree]) -> None:
        """Reads stored nodes, siblings in one request since the store may be remote."""
        batches: dict[Read, list[Tree]] = {}
        for child in children:
            if isinstance(child, Tree):
                tree: Tree = child
                if tree._children is None and tree._read:
                    batches.setdefault(tree._read, []).append(tree)
        for read, batch in batches.items():
            found = read(list({tree.id for tree in batch}))
            for child in batch:
                unread: Tree = child
                unread._decode(found[unread.id], read)

    def links(self) -> Iterator[Stored]:
        for child in self._open().values():
            if isinstance(child, Tree):
                yield child
            else:
                yield child.blob
                if child.conflict:
                    yield from side_blobs(child.conflict)

    def encode(self) -> bytes:
        # The payload is the format version and layout, then a name and a description for each
        # child, all parted by NULs. The links are in the order in which the payload needs them.
        children = self._open()
        fields = ["1s" if self._split else "1n"]
        for key, child in children.items():
            if isinstance(child, Tree):
                fields += key, "tree {} {} {}".format(*child.counts())
            else:
                fields += key, describe_entry(child)
        return encode(TREE, [link.id for link in self.links()], limits.raw("\0".join(fields)))

    def _decode(self, data: bytes, read: Read) -> None:
        kind, ids, payload = decode(data)
        layout, *fields = limits.unraw(payload).split("\0")
        links = iter(ids)

        def next_blob(size: int) -> Blob:
            return Blob.stored(next(links), size, read, self.home)

        children: _Children = {}
        try:
            if kind != TREE or layout not in ("1s", "1n"):
                raise ValueError(layout)
            for key, described in zip(fields[::2], fields[1::2], strict=True):
                # A tree may come from a packed run, and its names become paths on this machine.
                if limits.name_fault(key):
                    raise ValueError(key)
                words = described.split(" ")
                if words[0] == "tree":
                    counts = Counts(*map(int, words[1:4]))
                    children[key] = Tree.stored(next(links), read, self.home, counts)
                else:
                    children[key] = parse_entry(words, next_blob)
        except (ValueError, TypeError, StopIteration):
            raise StoreError(
                f"The stored folder {self.id} is damaged, or is from a newer Anabranch."
            ) from None
        # In this order: another thread takes the node for read once it sees the children.
        self._split = layout == "1s"
        self._children = children

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tree, (self._open(), self._split)

    def __deepcopy__(self, memo: object) -> Tree:
        return self

    def __repr__(self) -> str:
        return f"<Tree {self.id}>"


def _tree(child: Entry | Tree | None) -> Tree:
    return child if isinstance(child, Tree) else EMPTY


def _digit(name: str, level: int) -> str:
    """The shard that holds a name, in a node that is `level` splits below its folder."""
    return sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[level]


def _by_digit(by_name: Mapping[str, T], level: int) -> dict[str, dict[str, T]]:
    shares: dict[str, dict[str, T]] = {}
    for name, value in by_name.items():
        shares.setdefault(_digit(name, level), {})[name] = value
    return shares


def _sharded(children: _Children, level: int) -> Tree:
    """A node with these names, split as often as it takes."""
    if len(children) <= _LEAF:
        return Tree(children)
    shares = _by_digit(children, level)
    return Tree({digit: _sharded(share, level + 1) for digit, share in shares.items()}, split=True)


def _by_name(entries: Mapping[str, Entry | None]) -> _Edits:
    edits: _Edits = {}
    for path, entry in entries.items():
        name, _, rest = path.partition("/")
        edits.setdefault(name, {})[rest] = entry
    return edits


def _blob(path: str, data: str | bytes) -> Blob:
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise UsageError(f"The content of {path!r} is text or bytes, not {type(data).__name__}.")
    content = canonical(data).encode() if isinstance(data, str) else bytes(data)
    limits.check_size(path, len(content))
    return Blob(content)


EMPTY = Tree({})
