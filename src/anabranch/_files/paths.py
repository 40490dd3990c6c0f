"""Deleting and moving by a path that the user gave, which may name a file or a folder."""

from __future__ import annotations

import os

from anabranch._files.entry import Entry
from anabranch._files.limits import clean_path
from anabranch._files.tree import Tree
from anabranch.errors import NotFound, UsageError


def delete(tree: Tree, path: str) -> Tree:
    return tree.replace(dict.fromkeys(_files_at(tree, _clean(path))))


def move(tree: Tree, old: str, new: str) -> Tree:
    source = _clean(old)
    files = _files_at(tree, source)
    target = _clean(new)
    if tree.get(source) and os.fspath(new).endswith("/"):
        target += "/" + source.rpartition("/")[2]
    if tree.get(target) or tree.folder(target) is not None:
        raise UsageError(
            f"Cannot move {source!r} to {target!r}, which exists. Give the whole new path, or "
            "delete that first."
        )
    moved = {target + path.removeprefix(source): entry for path, entry in files.items()}
    return tree.replace(dict.fromkeys(files)).replace(moved)


def _clean(path: str) -> str:
    return clean_path(path.removesuffix("/") if isinstance(path, str) else path)


def _files_at(tree: Tree, path: str) -> dict[str, Entry]:
    if entry := tree.get(path):
        return {path: entry}
    folder = tree.folder(path)
    if folder is None:
        raise NotFound(
            f"The Session has no file or folder {path!r}. list(session.files) names them all."
        )
    return dict(folder.items(f"{path}/"))
