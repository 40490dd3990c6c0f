"""The built-in tools. They act on the Session's own files, and an agent has none unless given."""

from __future__ import annotations

from anabranch.tools import (
    _edition_1,  # noqa: F401 - importing it registers the old schemas
    _reach,  # noqa: F401 - importing it registers what it describes
)
from anabranch.tools._commands import python, shell
from anabranch.tools._conflicts import resolve_conflict
from anabranch.tools._find import list_files, search_files
from anabranch.tools._skills import Skills
from anabranch.tools._text import edit_file, read_file, write_file

__all__ = [
    "Skills",
    "coding",
    "edit_file",
    "list_files",
    "python",
    "read_file",
    "resolve_conflict",
    "search_files",
    "shell",
    "write_file",
]

coding = (
    read_file,
    write_file,
    edit_file,
    list_files,
    search_files,
    resolve_conflict,
    shell,
    python,
)
"""All of them."""
