"""What of this machine a command may use: the system, a Python, and the project's packages.

A project's tests need its environment, which is ignored and so is not among the Session's files.
It is shown to commands read-only, from the user's folder. But an environment often points back at
that folder's code, by an editable install or a linked package. Those are found and pointed at the
workspace instead, or every branch would test the user's files rather than its own.
"""

from __future__ import annotations

import ast
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from glob import escape, glob
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from anabranch.sandboxes._local.disk import is_folder, within

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Named one by one, because /etc holds keys and passwords, and /usr/src often holds the project.
_SYSTEM = """
    /usr/bin /usr/sbin /usr/lib* /usr/include /usr/share /usr/local/bin /usr/local/sbin
    /usr/local/lib* /usr/local/include /usr/local/share /usr/local/go /bin /sbin /lib* /nix/store
    /etc/alternatives /etc/ld.so.cache /etc/passwd /etc/group /etc/nsswitch.conf /etc/hosts
    /etc/resolv.conf /etc/localtime /etc/os-release /etc/services /etc/protocols /etc/mime.types
    /etc/fonts /etc/java* /etc/python3* /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf
    /etc/ca-certificates /etc/pki/ca-trust /etc/pki/tls/certs /etc/pki/tls/cert.pem
    /etc/crypto-policies /etc/*-release /etc/*_version /etc/gai.conf
"""
VENVS = (".venv", "venv", "env")
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*t?")
_MAPPING = re.compile(r"^MAPPING\b[^=]*= (\{.*\})$", re.MULTILINE)


@cache
def system() -> tuple[str, ...]:
    return tuple(
        path
        for pattern in _SYSTEM.split()
        for path in sorted(glob(pattern))
        if os.path.exists(path)
    )


class Modules(NamedTuple):
    """A `node_modules` of the user's, and links that stand for it, by path in the workspace."""

    source: str
    own: dict[str, str]
    """To the project's own packages, which must be the branch's."""
    others: dict[str, str]


class Environment:
    """The interpreter and packages for a project, found without running any of its code."""

    def __init__(self, origin: str | None) -> None:
        self.origin = origin
        self.readable: dict[str, None] = {}
        self.path: list[str] = []
        """Folders of programs. The first is Python's."""
        self.venv: str | None = None
        self.has_own_venv = False
        self.programs: dict[str, str] = {}
        """Names that must be on the PATH, and the programs that they stand for."""
        self.imports: dict[str, None] = {}
        """Folders of the workspace that Python searches, where the project is installed."""
        self.sources: list[str] = []
        """The folders of the user's that the environment itself has Python search."""
        self.packages: dict[str, str] = {}
        """Installed packages whose folder in the workspace has another name."""
        self.modules: dict[str, Modules] = {}
        self.basis: list[object] = []
        """What a setup builds on."""
        self._watched: dict[str, int | None] = {}
        self._find_python()
        if origin:
            self._find_node_modules(origin)

    def current(self) -> bool:
        """Whether the folders that this was found in are as they were."""
        return all(_changed_at(path) == at for path, at in self._watched.items())

    def _watch(self, path: str) -> None:
        self._watched[path] = _changed_at(path)

    def _find_python(self) -> None:
        if self.origin:
            self._watch(self.origin)
            for name in VENVS:
                venv = f"{self.origin}/{name}"
                if os.path.isfile(f"{venv}/pyvenv.cfg") and os.path.isfile(f"{venv}/bin/python"):
                    self.venv = venv
                    self.has_own_venv = True
                    break
        if self.venv is None and sys.prefix != sys.base_prefix:
            self.venv = sys.prefix
        if self.venv is None:
            self.programs = dict.fromkeys(("python", "python3"), sys.executable)
        python = f"{self.venv}/bin/python" if self.venv else sys.executable
        self.path.append(os.path.dirname(python))
        self.basis += python, os.path.realpath(python), _changed_at(python)
        for program in (*_hops(python), *_base_python(self.venv)):
            if _INTERPRETER.fullmatch(os.path.basename(program)):
                self.readable |= dict.fromkeys(installation_of(program))
        if self.origin:
            for site in glob(f"{escape(self.venv or sys.prefix)}/lib/*/site-packages"):
                self._watch(site)
                self._find_imports(Path(site))
                self.basis += [self._watched[site]] if self.has_own_venv else []

    def _in_project(self, path: str) -> str | None:
        """Where in the workspace this path of the user's folder is, if it is the project's code."""
        if self.origin is None or not os.path.isabs(path) or "\0" in path:
            return None
        path = os.path.realpath(path)
        origin = os.path.realpath(self.origin)
        is_in_venv = self.venv and within(path, os.path.realpath(self.venv))
        if is_in_venv or not within(path, origin):
            return None
        return os.path.relpath(path, origin)

    def _find_imports(self, site: Path) -> None:
        """Reads the three ways in which installers record where a project's source is."""
        for file in sorted(site.glob("*.pth")):
            for line in _text(file).splitlines():
                if folder := self._in_project(line.strip()):
                    self.sources.append(os.path.normpath(line.strip()))
                    self.imports[folder] = None
        for file in sorted(site.glob("__editable__*_finder.py")):
            with suppress(ValueError, SyntaxError, AttributeError, TypeError):
                for mapping in _MAPPING.findall(_text(file)):
                    for package, source in ast.literal_eval(mapping).items():
                        self._add_package(package, source)
        for file in sorted(site.glob("*.dist-info/direct_url.json")):
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                project = unquote(urlsplit(json.loads(_text(file))["url"]).path)
                source = f"{project}/src" if os.path.isdir(f"{project}/src") else project
                if os.path.isdir(source) and (folder := self._in_project(source)):
                    self.imports[folder] = None

    def _add_package(self, package: str, source: str) -> None:
        if not (path := self._in_project(source)):
            return
        suffix = "/" + package.replace(".", "/")
        if f"/{path}".endswith(suffix):
            self.imports[path[: -len(suffix)] or "."] = None
        elif package.isidentifier():
            self.packages[package] = path

    def _find_node_modules(self, origin: str) -> None:
        # A link for each package, not one for the folder: tools can then write their caches
        # there, and the project's own packages can lead to the branch's code.
        for project in _node_projects(origin):
            modules = Modules(f"{project}/node_modules", {}, {})
            self.modules[os.path.relpath(modules.source, origin)] = modules
            self._watch(modules.source)
            self.readable[modules.source] = None
            for entry in _node_packages(modules.source):
                path = os.path.relpath(entry, origin)
                own = self._in_project(entry) if os.path.islink(entry) else None
                if own and "node_modules" not in own.split("/"):
                    modules.own[path] = os.path.relpath(f"/{own}", f"/{os.path.dirname(path)}")
                else:
                    modules.others[path] = entry
        uses_node = self.modules or os.path.exists(f"{origin}/package.json")
        if uses_node and (node := shutil.which("node")):
            node = os.path.realpath(node)
            self.readable |= dict.fromkeys(installation_of(node))
            self.path.append(os.path.dirname(node))
            self.basis += node, _changed_at(node)


def installation_of(program: str) -> Iterator[str]:
    """The installation that a program belongs to, and not what else lies beside it."""
    folder = os.path.dirname(program)
    if os.path.basename(folder) != "bin":
        return
    prefix = os.path.dirname(folder)
    real = os.path.realpath(prefix)
    parts = ["bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg"]
    if os.path.exists(f"{prefix}/pyvenv.cfg") or os.path.exists(f"{prefix}/conda-meta"):
        parts += ["share", "ssl"]
    for part in parts:
        target = os.path.realpath(f"{prefix}/{part}")
        if os.path.exists(target) and within(os.path.dirname(target), real):
            for path in (os.path.join(prefix, part), os.path.join(real, part)):
                if not any(within(path, shown) for shown in system()):
                    yield path


_known: dict[str | None, Environment] = {}


def environment_of(origin: str | None) -> Environment:
    found = _known.get(origin)
    if found is None or not found.current():
        if len(_known) > 64:
            _known.clear()
        found = _known[origin] = Environment(origin)
    return found


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace") if file.is_file() else ""
    except OSError:
        return ""


def _hops(program: str) -> Iterator[str]:
    """A program and every link on the way to the real one."""
    for _ in range(40):
        yield program
        if not os.path.islink(program):
            return
        folder = os.path.realpath(os.path.dirname(program))
        program = os.path.normpath(os.path.join(folder, os.readlink(program)))


def _base_python(venv: str | None) -> Iterator[str]:
    """The interpreter that a virtual environment was copied from."""
    config = _text(Path(venv, "pyvenv.cfg")) if venv else ""
    for home in re.findall(r"^home\s*=\s*(/.*?)\s*$", config, re.MULTILINE):
        if os.path.isfile(f"{home}/python3"):
            yield from _hops(os.path.normpath(f"{home}/python3"))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return []


def _node_projects(folder: str, depth: int = 2) -> Iterator[str]:
    if is_folder(f"{folder}/node_modules"):
        yield folder
    for entry in _entries(folder) if depth else ():
        visible = entry.name != "node_modules" and not entry.name.startswith(".")
        if visible and entry.is_dir(follow_symlinks=False):
            yield from _node_projects(entry.path, depth - 1)


def _node_packages(modules: str) -> Iterator[str]:
    for entry in _entries(modules):
        if entry.name.startswith("@") or entry.name == ".bin":
            yield from (inner.path for inner in _entries(entry.path))
        elif not entry.name.startswith("."):
            yield entry.path
