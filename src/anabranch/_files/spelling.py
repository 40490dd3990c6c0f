"""File systems on which several spellings name one file, as is usual on macOS and Windows."""

from __future__ import annotations

import os
import unicodedata


def fold(path: str) -> str:
    """What is the same in all spellings that such a file system takes for one."""
    return unicodedata.normalize("NFD", path).casefold()


class Spelling:
    """How a folder's listings spell paths. Each is read once."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._listings: dict[str, set[str]] = {}

    def of(self, path: str) -> str:
        """The path under which the file or folder is listed; as given, if nothing is there."""
        folder, slash, name = path.rpartition("/")
        if folder:
            folder = self.of(folder)
        real = f"{self._root}/{folder}"
        if os.path.lexists(f"{real}/{name}"):
            if folder not in self._listings:
                self._listings[folder] = set(os.listdir(real))
            listed = self._listings[folder]
            if name not in listed:
                name = next((other for other in listed if fold(other) == fold(name)), name)
        return folder + slash + name
