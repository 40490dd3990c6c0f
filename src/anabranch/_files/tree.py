"""An immutable tree of files that shares all that it can with the tree that it was made from.

A folder of up to `_LEAF` names is one node. A larger one is split 16 ways by the hash of each
name, again and again, so no node is large and the shape depends only on the content.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any, TypeAlias

from anabranch._files import limits
from anabranch._files.entry import Conflict, Entry, Side
from anabranch._objects import TREE, Blob, Read, Stored, canonical, decode, digest, encode
from anabranch.errors import StoreError, UsageError

__all__ = ["EMPTY", "Change", "Entry", "Tree"]

_LEAF = 32
Change: TypeAlias = tuple[str, Entry | None, Entry | None]
_Children: TypeAlias = "dict[str, Entry | Tree]"
_Edits: TypeAlias = dict[str, dict[str, Entry | None]]
"""For each name in a folder, the new entries by their path below it; "" is the name itself."""


class Tree(Stored):
    """A folder, or one shard of a large folder. It is never empty, except at the root."""

    __slots__ = ("_children", "_counts", "_read", "_split")

    _children: _Children | None
    """By name or, if `_split`, by hex digit. None until a stored node is read."""
    _counts: tuple[int, int, int] | None
    """Names in this shard; files and conflicts below it. A parent stores them for its children."""
    _read: Read | None

    def __init__(self, children: _Children, split: bool = False) -> None:
        self._children, self._split = dict(sorted(children.items())), split
        self.home = self._read = self._counts = None
        self.id = digest(self.encode())

    @classmethod
    def of(cls, files: Mapping[str, str | bytes]) -> Tree:
        entries: dict[str, Entry | None] = {}
        total = 0
        for given, data in files.items():
            path = limits.clean_path(given)
            if path in entries:
                raise UsageError(f"The file {path!r} is given twice, once as {given!r}.")
            entries[path] = entry = Entry(_blob(path, data))
            total += entry.blob.size
            limits.check_totals(path, len(entries), total)
        return EMPTY.replace(entries)

    @classmethod
    def stored(cls, id: str, read: Read, home: object) -> Tree:
        if id == EMPTY.id:
            return EMPTY
        tree = cls.__new__(cls)
        tree.id, tree._read, tree.home = id, read, home
        tree._children = tree._counts = None
        return tree

    @property
    def count(self) -> int:
        """The number of files."""
        return self._count()[1]

    @property
    def conflicts(self) -> tuple[str, ...]:
        return tuple(sorted(self._conflicts("")))

    def get(self, path: str) -> Entry | None:
        found = self._find(path)
        return found if isinstance(found, Entry) else None

    def folder(self, path: str) -> Tree | None:
        found = self._find(path) if path else self
        return found if isinstance(found, Tree) else None

    def names(self) -> _Children:
        """The files and folders directly in this one. Do not change the result."""
        children = self._open()
        if not self._split:
            return children
        _load(children.values())
        return {n: c for shard in children.values() for n, c in _tree(shard).names().items()}

    def items(self, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        """Every file, in order of name within each folder."""
        names = self.names()
        _load(names.values())
        for name in sorted(names):
            child = names[name]
            if isinstance(child, Entry):
                yield prefix + name, child
            else:
                yield from child.items(f"{prefix}{name}/")

    def write(self, path: str, data: str | bytes) -> Tree:
        path = limits.clean_path(path)
        old = self.get(path)
        runs = old is not None and old.mode == "exec"
        return self.update({path: Entry(_blob(path, data), "exec" if runs else "file")})

    def update(self, entries: Mapping[str, Entry | None]) -> Tree:
        """Writes and deletes files. That resolves their conflicts, unless markers remain."""
        if self._count()[2]:
            entries = {path: self._unresolved(path, new) for path, new in entries.items()}
        return self.replace(entries)

    def replace(self, entries: Mapping[str, Entry | None]) -> Tree:
        """Sets exactly these entries. A folder ends with its last file."""
        for path, entry in entries.items():
            if entry and (path.count("/") >= limits.MAX_DEPTH or path.endswith("/")):
                limits.clean_path(path)
        return self._edit(_by_name(entries), "", 0) if entries else self

    def changes(self, old: Tree) -> Iterator[Change]:
        """(path, old entry, new entry) for each file that differs, in no set order."""
        return self._changes(old, "")

    def _unresolved(self, path: str, new: Entry | None) -> Entry | None:
        old = self.get(path)
        if new and old and old.conflict and old.conflict.marked(new.blob.read()):
            return Entry(new.blob, new.mode, new.conflict or old.conflict)
        return new

    def _find(self, path: str) -> Entry | Tree | None:
        node: Entry | Tree | None = self
        for name in path.split("/"):
            level = 0
            while isinstance(node, Tree) and node._open() and node._split:
                node = node._open().get(_digit(name, level))
                level += 1
            if not isinstance(node, Tree):
                return None
            node = node._open().get(name)
        return node

    def _edit(self, edits: _Edits, prefix: str, level: int) -> Tree:
        children = dict(self._open())
        if self._split:
            shares: dict[str, _Edits] = {}
            for name, below in edits.items():
                shares.setdefault(_digit(name, level), {})[name] = below
            for digit, share in shares.items():
                shard = _tree(children.pop(digit, EMPTY))._edit(share, prefix, level + 1)
                if shard.count:
                    children[digit] = shard
            node = Tree(children, split=True)
            if node._count()[0] <= _LEAF:
                node = Tree(node.names())
        else:
            for name, below in edits.items():
                if child := _edited(children.pop(name, None), below, prefix, name):
                    children[name] = child
            node = _shard(children, level)
        return self if node.id == self.id else node

    def _changes(self, old: Tree, prefix: str) -> Iterator[Change]:
        if self.id == old.id:
            return
        after, before = self._open(), old._open()
        shards = self._split and old._split
        if not shards:
            after, before = self.names(), old.names()
        for key in {**before, **after}:
            was, now = before.get(key), after.get(key)
            if was is now:
                continue
            was_file = was if isinstance(was, Entry) else None
            now_file = now if isinstance(now, Entry) else None
            if was_file != now_file:
                yield prefix + key, was_file, now_file
            if was is not was_file or now is not now_file:
                yield from _tree(now)._changes(_tree(was), prefix if shards else f"{prefix}{key}/")

    def _conflicts(self, prefix: str) -> Iterator[str]:
        if self._count()[2]:
            for key, child in self._open().items():
                if isinstance(child, Tree):
                    yield from child._conflicts(prefix if self._split else f"{prefix}{key}/")
                elif child.conflict:
                    yield prefix + key

    def _count(self) -> tuple[int, int, int]:
        if self._counts is None:
            names = files = conflicts = 0
            for child in self._open().values():
                if isinstance(child, Tree):
                    below = child._count()
                else:
                    below = 1, 1, child.conflict is not None
                names += below[0] if self._split else 1
                files += below[1]
                conflicts += below[2]
            self._counts = names, files, conflicts
        return self._counts

    def _open(self) -> _Children:
        if self._children is None:
            _load([self])
        assert self._children is not None
        return self._children

    def links(self) -> Iterator[Stored]:
        for child in self._open().values():
            if isinstance(child, Tree):
                yield child
            else:
                yield child.blob
                if child.conflict:
                    yield from (side.entry.blob for side in child.conflict.sides if side.entry)

    def encode(self) -> bytes:
        # The payload is the format version and layout, then a name and a description for each
        # child, all parted by NULs. The links are in the order in which the payload needs them.
        children = self._open()
        fields = ["1s" if self._split else "1n"]
        for key, child in children.items():
            fields += key, _describe(child)
        return encode(TREE, [link.id for link in self.links()], limits.raw("\0".join(fields)))

    def _decode(self, data: bytes, read: Read) -> None:
        kind, ids, payload = decode(data)
        layout, *fields = limits.unraw(payload).split("\0")
        links = iter(ids)

        def entry(mode: Any, size: str, *conflict: Any) -> Entry:
            if mode not in ("file", "exec", "link"):
                raise ValueError(mode)
            blob = Blob.stored(next(links), int(size), read, self.home)
            if not conflict:
                return Entry(blob, mode)
            sides = tuple(
                Side(limits.unraw(bytes.fromhex(label)), entry(*file) if file else None)
                for label, *file in (side.split(":") for side in conflict[2:])
            )
            return Entry(blob, mode, Conflict(conflict[0], sides, int(conflict[1])))

        children: _Children = {}
        try:
            if kind != TREE or layout not in ("1s", "1n"):
                raise ValueError(layout)
            for key, described in zip(fields[::2], fields[1::2], strict=True):
                # A tree may come from a packed run, and its names become paths on this machine.
                if limits.name_fault(key):
                    raise ValueError(key)
                mode, *rest = described.split(" ")
                if mode == "tree":
                    children[key] = child = Tree.stored(next(links), read, self.home)
                    if child is not EMPTY:
                        child._counts = int(rest[0]), int(rest[1]), int(rest[2])
                else:
                    children[key] = entry(mode, *rest)
        except (ValueError, TypeError, IndexError, StopIteration):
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


def _load(nodes: Iterable[Entry | Tree]) -> None:
    """Reads stored nodes, siblings in one request since the store may be remote."""
    batches: dict[Read, list[Tree]] = {}
    for node in nodes:
        if isinstance(node, Tree) and node._children is None and node._read:
            batches.setdefault(node._read, []).append(node)
    for read, batch in batches.items():
        found = read(list({node.id for node in batch}))
        for node in batch:
            node._decode(found[node.id], read)


def _describe(child: Entry | Tree) -> str:
    if isinstance(child, Tree):
        return "tree {} {} {}".format(*child._count())
    text = f"{child.mode} {child.blob.size}"
    if child.conflict:
        text += f" {child.conflict.kind} {child.conflict.width}"
        for label, entry in child.conflict.sides:
            text += f" {limits.raw(label).hex()}"
            text += f":{entry.mode}:{entry.blob.size}" if entry else ""
    return text


def _tree(node: Entry | Tree | None) -> Tree:
    return node if isinstance(node, Tree) else EMPTY


def _digit(name: str, level: int) -> str:
    return sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[level]


def _shard(children: _Children, level: int) -> Tree:
    if len(children) <= _LEAF:
        return Tree(children)
    shares: dict[str, _Children] = {}
    for name, child in children.items():
        shares.setdefault(_digit(name, level), {})[name] = child
    return Tree({digit: _shard(share, level + 1) for digit, share in shares.items()}, split=True)


def _by_name(entries: Mapping[str, Entry | None]) -> _Edits:
    edits: _Edits = {}
    for path, entry in entries.items():
        name, _, rest = path.partition("/")
        edits.setdefault(name, {})[rest] = entry
    return edits


def _edited(
    old: Entry | Tree | None, below: dict[str, Entry | None], prefix: str, name: str
) -> Entry | Tree | None:
    file = below.pop("", old if isinstance(old, Entry) else None)
    folder = _tree(old)
    if below:
        folder = folder._edit(_by_name(below), f"{prefix}{name}/", 0)
    if file and folder.count:
        raise UsageError(f"{prefix + name!r} cannot be both a file and a folder.")
    new = folder if folder.count else file
    if new and not old and (fault := limits.name_fault(name)):
        raise UsageError(f"The path {prefix + name!r} cannot be used: {fault}.")
    return new


def _blob(path: str, data: str | bytes) -> Blob:
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise UsageError(f"The content of {path!r} is text or bytes, not {type(data).__name__}.")
    content = canonical(data).encode() if isinstance(data, str) else bytes(data)
    limits.check_size(path, len(content))
    return Blob(content)


EMPTY = Tree({})
