"""The files that say what a setup installs. When one changes, the setup runs again."""

from __future__ import annotations

import posixpath
import re
from fnmatch import translate
from functools import lru_cache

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


@lru_cache(maxsize=4)
def _all_in(tree: Tree) -> dict[str, str]:
    return {path: entry.blob.id for path, entry in tree.items() if _is_manifest(path)}


def _is_manifest(path: str) -> bool:
    return bool(_NAME.match(posixpath.basename(path)) or _IN_A_FOLDER.fullmatch(path))
