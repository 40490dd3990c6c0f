"""Which files of a folder are tracked. Imports and a sandbox's snapshots share these rules.

They are git's rules, applied without git: a folder need not be a repository, and a sandbox's may
be on another machine. Git is asked only where its ignore files are. `pathspec` turns a pattern into
a regular expression, and this module mends the places where that differs from git. Stores,
environments and `.env` files count as ignored.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

from anabranch._editions import in_force
from anabranch._files import git, holding, limits

_FOLDERS = frozenset({"node_modules", "__pycache__"})
MARKS = frozenset({"anabranch.db", "pyvenv.cfg", "conda-meta"})
"""A folder that holds one of these is a store or a virtual environment, whatever its name."""
_SECRETS = re.compile(r"\.env(\.(?!(.*\.)?(example|sample|template|dist)$).*)?", re.IGNORECASE)
_STORE_FILES = re.compile(r"anabranch\.db(-wal|-shm|-journal)?")
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_STAR = re.compile(r"\[\^/]\*((?>\\.|\[[^]]*](?![*+])|[^\\[/(])*+)(?=\[\^/]\*)")
"""A star that another follows in one name. Its first fit is as good as any, and to try the rest
would take exponential time. Its inner group is atomic, or `*+` goes wrong before Python 3.11.5."""


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    ignores: bool
    """False for a pattern that starts with `!`."""
    anchored: bool
    """Whether it is matched against the whole path, rather than the last name."""


def _compile(line: str) -> list[_Pattern]:
    from pathspec import GitIgnoreSpec

    anchored = "/" in line.rstrip(" ").removesuffix("/")
    # pathspec lets `a/**` match `a` itself, and knows no classes such as `[[:digit:]]`.
    line = re.sub(r"/\*\*(/?) *$", r"/**/*\1", line)
    line = re.sub(r"\[:(\w+):]", lambda found: _CLASSES.get(found[1], ""), line)
    try:
        return [
            _Pattern(re.compile(_STAR.sub(r"(?>[^/]*?\1)", p.regex.pattern)), p.include, anchored)
            for p in GitIgnoreSpec.from_lines([line]).patterns
            if p.include is not None and p.regex is not None
        ]
    except (ValueError, re.error):
        return []  # For git too, a malformed pattern matches nothing.


class _IgnoreFile:
    """The patterns of one .gitignore."""

    def __init__(self, data: bytes) -> None:
        lines = limits.unraw(data).removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
        self.patterns = [pattern for line in reversed(lines) for pattern in _compile(line)]
        # Most files match nothing, which one search tells.
        self._any_name = self._union(anchored=False)
        self._any_path = self._union(anchored=True)

    def _union(self, anchored: bool) -> re.Pattern[str]:
        sources = [p.regex.pattern for p in self.patterns if p.anchored == anchored]
        without_group_names = re.sub(r"\(\?P<\w+>", "(?:", "|".join(sources))
        return re.compile(without_group_names or "(?!)")

    def verdict(self, path: str, name: str) -> bool | None:
        """Whether the last pattern that matches ignores it. A folder's path ends in a slash."""
        if not (self._any_name.search(name) or self._any_path.search(path)):
            return None
        for regex, ignores, anchored in self.patterns:
            subject = path if anchored else name
            found = regex.search(subject)
            # pathspec also matches what lies below a matching folder. Git judges each level alone.
            if found and (found.lastgroup is None or found.end(found.lastgroup) == len(subject)):
                return ignores
        return None


Rules: TypeAlias = tuple[tuple[str, int, _IgnoreFile], ...]
"""Innermost first: (what to put before a path, how much to cut from its start, the patterns)."""

parse = lru_cache(maxsize=512)(_IgnoreFile)


def walk(root: str, rules: Rules = ()) -> Iterator[tuple[str, os.stat_result]]:
    """Yields each file and symlink that is not ignored, with its `lstat`. Follows no link."""
    stack = [("", rules)]
    while stack:
        prefix, rules = stack.pop()
        with os.scandir(f"{root}/{prefix}") as listing:
            entries = {entry.name: entry for entry in listing}
        if prefix and not MARKS.isdisjoint(entries):
            continue
        if (own := entries.get(".gitignore")) and own.is_file(follow_symlinks=False):
            rules = (("", len(prefix), _read_rules(own.path)), *rules)
        for name, entry in entries.items():
            path = prefix + name
            if holding.is_real_folder(entry):
                if not ignored(rules, path, name, "/"):
                    stack.append((path + "/", rules))
            elif not ignored(rules, path, name, ""):
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(holding.kind_of(status)):
                    yield path, status


def repository_top(folder: str) -> str | None:
    """The working tree that a folder is in, if any."""
    top = os.path.realpath(folder)
    while not os.path.lexists(f"{top}/.git"):
        top, name = os.path.split(top)
        if not name:
            return None
    return top


exclude_files = lru_cache(maxsize=64)(git.exclude_files)
"""Every command needs them, so git is asked again only after an import."""


def outer_rules(root: str) -> Rules:
    """What the git repository around a folder ignores in it, unless it ignores the folder."""
    top = repository_top(root)
    if top is None:
        return ()
    names = PurePath(os.path.realpath(root)).relative_to(top).parts
    asks_git = in_force.get().imports_ask_git
    excludes = exclude_files(top) if asks_git else [f"{top}/.git/info/exclude"]
    # Each file of rules, with how many folders below the top it is.
    found = [(0, path) for path in excludes]
    found += [(n, os.path.join(top, *names[:n], ".gitignore")) for n in range(len(names))]
    found = [(n, path) for n, path in found if os.path.isfile(path) and os.access(path, os.R_OK)]
    files = [(depth, _read_rules(path)) for depth, path in reversed(found)]

    def inside(end: int) -> Rules:
        """The rules for the folder that is `end` names below the top."""
        return tuple(
            ("".join(f"{name}/" for name in names[depth:end]), 0, file)
            for depth, file in files
            if depth <= end
        )

    if any(ignored(inside(depth), name, name, "/") for depth, name in enumerate(names)):
        return ()
    return inside(len(names))


def _read_rules(path: str) -> _IgnoreFile:
    with open(path, "rb") as file:
        return parse(file.read(limits.MAX_FILE_BYTES))


def ignored(rules: Rules, path: str, name: str, slash: str) -> bool:
    """Judges one entry of a folder that is itself tracked. `slash` is "/" for a folder."""
    if name in _FOLDERS or limits.is_git(name):
        return True
    if not slash and (_SECRETS.fullmatch(name) or _STORE_FILES.fullmatch(name)):
        return True
    for lead, cut, file in rules:
        verdict = file.verdict(lead + path[cut:] + slash, name + slash)
        if verdict is not None:
            return verdict
    return False
