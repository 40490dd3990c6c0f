"""Which files of a real folder are tracked: the one walk behind import and snapshots."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from anabranch._files import limits

_FOLDERS = frozenset({"node_modules", "__pycache__"})
_MARKS = frozenset({"anabranch.db", "pyvenv.cfg", "conda-meta"})
"""A folder that holds one of these is a store or a virtual environment, whatever its name."""
_SECRETS = re.compile(r"\.env(\.(?!(.*\.)?(example|sample|template|dist)$).*)?")
_STORE_FILES = re.compile(r"anabranch\.db(-wal|-shm|-journal)?")


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    ignores: bool
    anchored: bool


class _IgnoreFile:
    """The patterns of one .gitignore."""

    def __init__(self, data: bytes) -> None:
        from pathspec import GitIgnoreSpec

        self.patterns: list[_Pattern] = []
        for line in limits.unraw(data).removeprefix("\ufeff").split("\n"):
            line = line.removesuffix("\r")
            try:
                compiled = GitIgnoreSpec.from_lines([line]).patterns
            except (ValueError, re.error):
                continue  # For git too, a malformed pattern matches nothing.
            for pattern in compiled:
                if pattern.include is not None and pattern.regex is not None:
                    anchored = "/" in line.rstrip(" ").removesuffix("/")
                    self.patterns.append(_Pattern(pattern.regex, pattern.include, anchored))
        self.patterns.reverse()
        self._any = [self._union(anchored) for anchored in (False, True)]

    def _union(self, anchored: bool) -> re.Pattern[str]:
        sources = [p.regex.pattern for p in self.patterns if p.anchored == anchored]
        return re.compile(re.sub(r"\(\?P<\w+>", "(?:", "|".join(sources)) or "(?!)")

    def verdict(self, path: str, name: str) -> bool | None:
        """Whether the last pattern that matches ignores it. A folder's path ends in a slash."""
        if not (self._any[False].search(name) or self._any[True].search(path)):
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

_parse = lru_cache(maxsize=512)(_IgnoreFile)


def walk(
    root: str,
    *,
    tracked: Container[str] = (),
    skipped: list[str] | None = None,
    rules: Rules = (),
) -> Iterator[tuple[str, os.stat_result]]:
    """Yields each file and symlink that is not ignored, with its `lstat`. Follows no link.

    Args:
        tracked: Files to yield unjudged, which is also faster. Ignored folders are not entered.
        skipped: Gains the paths that were left out; a folder's ends in a slash.
        rules: Rules from outside the folder.
    """
    left_out = [] if skipped is None else skipped
    stack = [("", rules)]
    while stack:
        prefix, rules = stack.pop()
        with os.scandir(f"{root}/{prefix}") as listing:
            entries = {entry.name: entry for entry in listing}
        if prefix and not _MARKS.isdisjoint(entries):
            left_out.append(prefix)
            continue
        if (own := entries.get(".gitignore")) and own.is_file(follow_symlinks=False):
            rules = (("", len(prefix), _read_rules(own.path)), *rules)
        for name, entry in entries.items():
            path = prefix + name
            if entry.is_dir(follow_symlinks=False):
                if _ignored(rules, path, name, "/"):
                    left_out.append(path + "/")
                else:
                    stack.append((path + "/", rules))
            elif path in tracked or not _ignored(rules, path, name, ""):
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    yield path, status
                else:
                    left_out.append(path)
            else:
                left_out.append(path)


def outer_rules(root: str) -> Rules:
    """What the git repository around a folder ignores in it, unless it ignores the folder."""
    names: list[str] = []
    top = os.path.realpath(root)
    while not os.path.lexists(f"{top}/.git"):
        top, name = os.path.split(top)
        if not name:
            return ()
        names.insert(0, name)
    found = [(0, f"{top}/.git/info/exclude")]
    found += [(n, os.path.join(top, *names[:n], ".gitignore")) for n in range(len(names))]
    files = [(depth, _read_rules(path)) for depth, path in reversed(found) if os.path.isfile(path)]

    def inside(end: int) -> Rules:
        return tuple(
            ("".join(f"{name}/" for name in names[depth:end]), 0, file)
            for depth, file in files
            if depth <= end
        )

    if any(_ignored(inside(depth), name, name, "/") for depth, name in enumerate(names)):
        return ()
    return inside(len(names))


def _read_rules(path: str) -> _IgnoreFile:
    with open(path, "rb") as file:
        return _parse(file.read(limits.MAX_FILE_BYTES))


def _ignored(rules: Rules, path: str, name: str, slash: str) -> bool:
    if name in _FOLDERS or limits.is_git(name):
        return True
    if not slash and (_SECRETS.fullmatch(name) or _STORE_FILES.fullmatch(name)):
        return True
    for lead, cut, file in rules:
        verdict = file.verdict(lead + path[cut:] + slash, name + slash)
        if verdict is not None:
            return verdict
    return False
