"""The `local` sandbox: a box is a temporary folder, and each command is confined as it starts.

One working directory serves many chains, so that only their differences are written. What must not
be shared (ignored files, `/tmp` and the home folder) lives in a stash for each chain, and is moved
aside, never copied, when another chain gets the box.

A command may have left a link anywhere, so paths here are made and removed through `disk`.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from stat import S_IFLNK, S_IFSOCK, S_IMODE

import msgspec

from anabranch._session.placement import Sandbox
from anabranch.errors import SandboxError, UsageError
from anabranch.sandboxes._options import Count, Megabytes, parse
from anabranch.sandboxes._protocol import ROOT, Chain, Command, File, Lost, Stat

if os.name != "posix":
    raise SandboxError(
        "The local sandbox runs commands on Linux and macOS only. Use WSL, or `opensandbox:IMAGE`."
    )

from anabranch.sandboxes._local import disk
from anabranch.sandboxes._local.environment import SYSTEM_PATH, Environment, environment_of
from anabranch.sandboxes._local.mechanisms import (
    Bubblewrap,
    Landlock,
    Launch,
    Mechanism,
    Places,
    Unconfined,
)
from anabranch.sandboxes._local.overlay import make_overlay

MAX_STASHES = 256

_CONFINING = (Bubblewrap(), Landlock())
_MECHANISMS: dict[str, Mechanism] = {each.name: each for each in (*_CONFINING, Unconfined())}
_SHELL = next((path for path in ("/bin/bash", "/usr/bin/bash") if os.path.exists(path)), "/bin/sh")
_UNTRACKABLE = (S_IFSOCK, 0)
"""The state that is reported for our own links. Nothing tracks a socket."""

_trash: SimpleQueue[str] = SimpleQueue()
"""Folders to remove. A finalizer may run on an event loop, so it leaves that to a worker."""


class _LocalOptions(msgspec.Struct, frozen=True):
    concurrency: Count = max(4, os.cpu_count() or 1)
    memory_mb: Megabytes = 4096


def best_mechanism() -> Mechanism | None:
    return next((each for each in _CONFINING if each.problem() is None), None)


class Local:
    """`local`, or `local:bubblewrap`, `local:landlock` or `local:unconfined` to choose."""

    keeps_scratch = True

    def __init__(self, mechanism: str, /, **options: object) -> None:
        if mechanism and mechanism not in _MECHANISMS:
            known = ", ".join(f"local:{name}" for name in _MECHANISMS)
            raise UsageError(f"There is no sandbox local:{mechanism}. Use one of: local, {known}.")
        self.options = parse(_LocalOptions, options, "local")
        self.concurrency = self.options.concurrency
        candidates = [_MECHANISMS[mechanism]] if mechanism else _CONFINING
        working = next((each for each in candidates if each.problem() is None), None)
        if working is None:
            problems = "; ".join(f"{each.name}: {each.problem()}" for each in candidates)
            raise SandboxError(
                f"Commands cannot be confined on this machine ({problems}). Install bubblewrap, "
                "use `opensandbox:IMAGE`, or, if you trust the commands with all that you can "
                "reach, choose the sandbox `local:unconfined`."
            )
        self.mechanism = working
        self.lock = threading.Lock()
        self.stashes: weakref.WeakKeyDictionary[Chain, _Stash] = weakref.WeakKeyDictionary()
        """Of the chains that no box serves just now, oldest first."""

    def confinement(self, sandbox: Sandbox) -> str:
        network = sandbox.network or self.mechanism.name == "unconfined"
        return f"{self.mechanism.name}, network {'on' if network else 'off'}"

    def open(self, sandbox: Sandbox) -> LocalBox:
        return LocalBox(self)


class _Stash:
    """A chain's own folder, with its scratch.

    The working directory is moved here while it serves the chain. So its path stays the same for
    the chain, which a virtual environment needs where nothing can be mounted.
    """

    def __init__(self) -> None:
        self.folder = disk.new_folder()
        self.places = Places(*(f"{self.folder}/{name}" for name in Places._fields))
        for folder in self.places[1:]:
            os.mkdir(folder)
        self.parked: list[str] = []
        """Paths in the workspace. Each is here under its position in this list."""
        self.prepared = False
        self.overlay: str | None = None
        """The virtual environment that stands in for the user's, if commands are unconfined."""
        self.ours: dict[str, set[str]] = {}
        """Names that we made in the workspace, by folder. They are never tracked."""
        weakref.finalize(self, _trash.put, self.folder)

    def is_empty(self) -> bool:
        if self.overlay:
            return False
        with suppress(OSError):
            return not (self.parked or os.listdir(self.places.tmp) or os.listdir(self.places.home))
        return False


class LocalBox:
    def __init__(self, backend: Local) -> None:
        self._backend = backend
        self._chain: weakref.ref[Chain] | None = None
        self._stash = _Stash()
        self._root = self._stash.places.workspace
        os.mkdir(self._root)

    def ready(self, sandbox: Sandbox) -> None:
        if not disk.is_folder(self._root):  # A cleaner of temporary files, perhaps.
            raise Lost("its folder was removed")

    def switch(self, chain: Chain, scratch: Sequence[str]) -> None:
        backend = self._backend
        old = self._stash
        for path in scratch:
            disk.move(f"{self._root}/{path}", f"{old.folder}/{len(old.parked)}")
            old.parked.append(path)
        with backend.lock:
            self._stash = backend.stashes.pop(chain) if chain in backend.stashes else _Stash()
            os.rename(self._root, self._stash.places.workspace)
            leaving = self._chain() if self._chain else None
            if leaving and not old.is_empty():
                backend.stashes[leaving] = old
                if len(backend.stashes) > MAX_STASHES:
                    del backend.stashes[next(iter(backend.stashes))]
        self._root = self._stash.places.workspace
        self._chain = weakref.ref(chain)
        del old  # Unless it was kept, that puts its folder in the trash.
        _empty_trash()

    def put(self, remove: Sequence[str], write: Iterable[File]) -> Mapping[str, Stat]:
        for path in remove:
            disk.remove(f"{self._root}/{path}")
            self._drop_bytecode(path)
            with suppress(OSError):
                while path := os.path.dirname(path):
                    os.rmdir(f"{self._root}/{path}")
        written = {}
        ready = {""}
        for path, mode, data in write:
            folder, _, name = path.rpartition("/")
            if folder not in ready:
                disk.make_folders(self._root, folder)
                ready.add(folder)
            self._stash.ours.get(folder, set()).discard(name)
            target = f"{self._root}/{path}"
            try:
                _create(target, mode, data)
            except FileExistsError:
                disk.remove(target)
                self._drop_bytecode(path)
                _create(target, mode, data)
            state = os.lstat(target)
            written[path] = state.st_mode, state.st_size, state.st_ino, state.st_ctime_ns
        return written

    def _drop_bytecode(self, path: str) -> None:
        """Python trusts it while the size and the second of the source are the same."""
        folder, _, name = f"{self._root}/{path}".rpartition("/")
        if name.endswith(".py") and disk.is_folder(cache := f"{folder}/__pycache__"):
            with suppress(OSError):
                for compiled in os.listdir(cache):
                    if compiled.startswith(name.removesuffix("py")):
                        os.unlink(f"{cache}/{compiled}")

    def execute(self, command: Command) -> int | None:
        mechanism = self._backend.mechanism
        stash = self._stash
        project = environment_of(command.origin)
        view = mechanism.view(stash.places)
        readable = [*project.readable, *_checked(command.sandbox.read_only, view)]
        self._unpark()
        if not stash.prepared:
            self._link(project, view)
        if view.workspace == ROOT:
            for path in readable:
                if disk.within(path, ROOT):  # This machine has a /workspace too.
                    self._claim(os.path.relpath(path, ROOT))
        memory = self._backend.options.memory_mb * 1024
        limits = f'{{ ulimit -c 0; ulimit -d {memory}; }} 2>/dev/null; {_SHELL} -c "$1"; exit $?'
        env = _variables(project, view, stash.overlay) | dict(command.env)
        argv = ["/bin/sh", "-c", limits, "sh", command.text]
        _await_tick(stash.folder)
        code = mechanism.run(Launch(argv, env, stash.places, readable), command)
        for name in Places._fields:  # The command may have removed or locked one.
            disk.make_folders(stash.folder, name)
        return code

    def _vacant(self, path: str) -> bool:
        """Makes the folders of a path, and tells whether something can be put there."""
        fits = disk.make_folders(self._root, os.path.dirname(path), replace=False)
        return fits and not os.path.lexists(f"{self._root}/{path}")

    def _claim(self, path: str) -> bool:
        """Marks a path as ours, if it is vacant."""
        vacant = self._vacant(path)
        if vacant:
            folder, _, name = path.rpartition("/")
            self._stash.ours.setdefault(folder, set()).add(name)
        return vacant

    def _unpark(self) -> None:
        """Puts the chain's scratch back, wherever no tracked file has taken its place."""
        stash = self._stash
        for position, path in enumerate(stash.parked):
            parked = f"{stash.folder}/{position}"
            if os.path.basename(path) != "__pycache__" and self._vacant(path):
                disk.move(parked, f"{self._root}/{path}")
            else:
                disk.remove(parked)
        stash.parked.clear()

    def _link(self, project: Environment, view: Places) -> None:
        """Makes the links through which commands find the project's environment."""
        links = self._stash.places.links
        targets = project.links
        if self._backend.mechanism not in _CONFINING:
            overlay = self._stash.overlay = f"{self._stash.folder}/venv"
            disk.remove(overlay)
            make_overlay(overlay, project.venv)
            targets = targets | {path: overlay for path in targets if targets[path] == project.venv}
        for path, target in targets.items():
            if target != f"{view.workspace}/{path}" and self._claim(path):
                os.symlink(target, f"{self._root}/{path}")
        for name, program in project.programs.items():
            os.symlink(program, f"{links}/{name}")
        for package, path in project.packages.items():
            with suppress(FileExistsError):
                os.symlink(f"{view.workspace}/{path}", f"{links}/{package}")
        self._stash.prepared = True

    def list(self, folder: str) -> Mapping[str, Stat]:
        path = f"{self._root}/{folder}"
        if S_IMODE(os.lstat(path).st_mode) != 0o755:  # A folder's mode is not part of a Session.
            os.chmod(path, 0o755)
        # Through a descriptor, so that the kernel does not resolve the whole path for each file.
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            entries: dict[str, Stat] = {
                name: (state.st_mode, state.st_size, state.st_ino, state.st_ctime_ns)
                for name in os.listdir(descriptor)
                for state in [os.lstat(name, dir_fd=descriptor)]
            }
        finally:
            os.close(descriptor)
        if ours := self._stash.ours.get(folder):
            ours.intersection_update(entries)
            entries.update(dict.fromkeys(ours, _UNTRACKABLE))
        return entries

    def get(self, paths: Sequence[str]) -> Iterator[bytes]:
        for path in paths:
            path = f"{self._root}/{path}"
            if os.path.islink(path):
                yield os.readlink(os.fsencode(path))
                continue
            if not os.access(path, os.R_OK):
                os.chmod(path, S_IMODE(os.lstat(path).st_mode) | 0o400)
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                yield file.read()

    def close(self) -> None:
        disk.remove(self._stash.folder)
        _empty_trash()


def _create(path: str, mode: int, data: bytes) -> None:
    if mode == S_IFLNK:
        os.symlink(data, os.fsencode(path))
        return
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), S_IMODE(mode))
        file.write(data)


def _empty_trash() -> None:
    with suppress(Empty):
        while True:
            folder = _trash.get_nowait()
            if disk.within(folder, disk.root()):  # After a fork, it may be the parent's.
                with suppress(OSError):
                    disk.remove(folder)


def _await_tick(folder: str) -> None:
    """Waits for the file system's clock to move, so that any change gets a newer timestamp."""
    os.utime(folder)
    before = os.stat(folder).st_ctime_ns
    os.utime(folder)
    while os.stat(folder).st_ctime_ns == before:
        time.sleep(0.001)
        os.utime(folder)


def _checked(read_only: Sequence[str], view: Places) -> Sequence[str]:
    for path in read_only:
        if not os.path.exists(path):
            raise SandboxError(f"{path} is in the sandbox's read_only list, and does not exist.")
        if disk.within(disk.root(), os.path.realpath(path)) or path in view:
            raise SandboxError(
                f"{path} cannot be in a sandbox's read_only list: the workspaces of other "
                "branches are in it, or the sandbox has its own. Name the folders inside it."
            )
    return read_only


def _variables(project: Environment, view: Places, overlay: str | None) -> dict[str, str]:
    path = [view.links] if project.programs else []
    if overlay:
        path = [f"{overlay}/bin", *path, *project.path, os.environ.get("PATH", SYSTEM_PATH)]
    else:
        path += [*project.path, SYSTEM_PATH]
    imports = [os.path.normpath(f"{view.workspace}/{folder}") for folder in project.imports]
    variables = {
        "PATH": ":".join([*path, f"{view.workspace}/node_modules/.bin", f"{view.home}/.local/bin"]),
        "HOME": view.home,
        "TMPDIR": view.tmp,
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",  # Or a command that times out shows nothing.
        "PYTHONPATH": ":".join([view.links, *imports] if project.packages else imports),
        "VIRTUAL_ENV": overlay or project.venv or "",
    }
    return {name: value for name, value in variables.items() if value}
