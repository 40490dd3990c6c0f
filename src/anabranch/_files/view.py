"""A Session's files, as users see them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Literal

from anabranch._files.limits import slashed
from anabranch._files.tree import EMPTY, Tree
from anabranch.errors import NotFound, UsageError

if TYPE_CHECKING:
    from anabranch._files.export import History


class _NoSuchFile(NotFound, KeyError):
    """A mapping must raise KeyError, whose own `str` would put the message in quotes."""

    __str__ = NotFound.__str__


class Files(Mapping[str, bytes]):
    """A read-only mapping of path to bytes. The bytes of a symlink are its target."""

    __slots__ = ("_base", "_history", "_tree")

    def __init__(self, tree: Tree, base: Tree = EMPTY, history: History | None = None) -> None:
        self._tree = tree
        self._base = base
        self._history = history

    def diff(self, old: Files) -> str:
        """The changes since `old`, as a patch that `git apply` takes."""
        from anabranch._files.patch import patch

        if not isinstance(old, Files):
            raise UsageError(
                f"diff takes another Session's files, not a {type(old).__name__}: "
                "new.files.diff(old.files)."
            )
        return patch(tree_of(old), self._tree)

    def export(
        self, folder: str | os.PathLike[str], *, conflicts: Literal["refuse", "markers"] = "refuse"
    ) -> list[str]:
        """Writes to `folder` what changed since the import, and gives the paths that it touched.

        A missing or empty folder gets every file. Edits made in the folder meanwhile are merged.

        Args:
            folder: Where to write.
            conflicts: `"markers"` writes what merges and marks the rest, rather than raising.

        Raises:
            ConflictError: The Session has conflicts, or edits in the folder clash with its
                changes. Nothing was written.
        """
        from anabranch._files.export import export

        return export(self._tree, self._base, self._history, folder, conflicts)

    def __getitem__(self, path: str | PurePath) -> bytes:
        if path in self and (entry := self._tree.get(slashed(path))):
            return entry.blob.read()
        raise _NoSuchFile(f"The Session has no file {path!r}. list(session.files) names them all.")

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str | PurePath) and self._tree.get(slashed(path)) is not None

    def __iter__(self) -> Iterator[str]:
        return (path for path, _ in self._tree.items())

    def __len__(self) -> int:
        return self._tree.count

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Files):
            return self._tree == tree_of(other)
        return super().__eq__(other)

    def __reduce__(self) -> tuple[type[Files], tuple[Tree, Tree]]:
        return Files, (self._tree, self._base)

    def __repr__(self) -> str:
        return f"<Files: {len(self):,}>"


def tree_of(files: Files) -> Tree:
    return files._tree  # noqa: SLF001 - the one way from the public mapping to its tree
