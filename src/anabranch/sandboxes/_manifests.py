"""The files that say what a setup installs. When one changes, the setup runs again."""

from __future__ import annotations

import posixpath
import re
from fnmatch import translate

from anabranch._files.tree import Tree

_NAMES = """
    pyproject.toml setup.py setup.cfg *requirements*.txt *requirements*.in *constraints*.txt
    Pipfile pylock*.toml uv.toml pixi.toml environment.y*ml .python-version *.lock *.lockb
    package.json package-lock.json npm-shrinkwrap.json pnpm-lock.yaml pnpm-workspace.yaml .npmrc
    .yarnrc* .nvmrc .node-version deno.json* Cargo.toml rust-toolchain* go.mod go.sum go.work
    Gemfile *.gemspec composer.json pom.xml *.gradle *.gradle.kts gradle.properties *.versions.toml
    *.csproj packages.lock.json mix.exs pubspec.yaml Package.swift Package.resolved *.cabal
    .tool-versions
"""
_NAME = re.compile("|".join(map(translate, _NAMES.split())))
_IN_A_FOLDER = re.compile(r"(.*/)?(requirements/.*\.(txt|in)|patches/.*\.patch)")
_RUNNERS = {"make": "Makefile", "just": "justfile", "tox": "tox.ini", "nox": "noxfile.py"}

_by_tree: dict[str, dict[str, str]] = {}
"""By id, since a tree may hold gigabytes."""


def manifests(command: str, tree: Tree, imported: Tree) -> list[tuple[str, str]]:
    """Each path with its content's id. Most are as imported, so only the changes are looked at."""
    found = dict(_all_in(imported))
    for path, _, entry in tree.changes(imported):
        found.pop(path, None)
        if entry and _is_manifest(path):
            found[path] = entry.blob.id
    for word in re.findall(r"[\w./+@-]+", command):
        path = _RUNNERS.get(word) or posixpath.normpath(word)
        if named := tree.get(path):
            found[path] = named.blob.id
    return sorted(found.items())


def _all_in(tree: Tree) -> dict[str, str]:
    found = _by_tree.get(tree.id)
    if found is None:
        found = {path: entry.blob.id for path, entry in tree.items() if _is_manifest(path)}
        if len(_by_tree) > 64:
            _by_tree.clear()
        _by_tree[tree.id] = found
    return found


def _is_manifest(path: str) -> bool:
    return bool(_NAME.match(posixpath.basename(path)) or _IN_A_FOLDER.fullmatch(path))
