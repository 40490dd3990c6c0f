"""A chain's own folder: its scratch, and the environment that its commands find there."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from anabranch.sandboxes._local import disk, lending
from anabranch.sandboxes._local.environment import VENVS, Environment
from anabranch.sandboxes._local.mechanisms import Mechanism, Overlay, Places
from anabranch.sandboxes._local.overlay import make_overlay
from anabranch.sandboxes._protocol import Command

_PRIVATE_VENV = "home/.venv"
_CLEANS = re.compile(r"\bgit\s+clean\b[^;&|\n]*\s-\w*[xX]")

_trash: SimpleQueue[str] = SimpleQueue()
"""Folders to remove. A finalizer may run on an event loop, so it leaves that to a worker."""


class Stash:
    """The working directory is moved here while it serves the chain.

    So its path stays the same for the chain, which a virtual environment needs where nothing can
    be mounted. Paths that begin with `workspace/` or `home/` are from this folder.
    """

    def __init__(self, mechanism: Mechanism) -> None:
        self._mechanism = mechanism
        self.folder = disk.new_folder()
        self.places = Places(*(f"{self.folder}/{name}" for name in Places._fields))
        self.view = mechanism.view(self.places)
        for folder in self.places[1:]:
            os.mkdir(folder)
        self.is_used = False
        self.parked: list[str] = []
        """Paths in the workspace. Each is here under its position in this list."""
        self.ours: dict[str, set[str]] = {}
        """Names that we made in the workspace, by folder. They are never tracked."""
        self.shared: dict[str, str] = {}
        """Folders of this machine that commands may read, by where they see them."""
        self.venv: str | None = None
        """The chain's own virtual environment, if it has one, as commands see it."""
        self._is_prepared = False
        self._installed: list[str] = []
        """What came from the setup."""
        self._mounted: dict[str, str] = {}
        """The shared folder that lies under each of these."""
        self._linked: dict[str, str] = {}
        """Folders that hold only links to the packages of a `node_modules` of the user's."""
        weakref.finalize(self, _trash.put, self.folder)

    def is_empty(self) -> bool:
        with suppress(OSError):
            return not (self.parked or os.listdir(self.places.tmp) or os.listdir(self.places.home))
        return False

    def _is_vacant(self, path: str) -> bool:
        """Makes the folders of a path in the workspace, and tells whether it can be filled."""
        root = self.places.workspace
        fits = disk.make_folders(root, os.path.dirname(path), replace=False)
        return fits and not os.path.lexists(f"{root}/{path}")

    def claim(self, path: str) -> bool:
        """Marks a path in the workspace as ours, if it is vacant."""
        vacant = self._is_vacant(path)
        if vacant:
            folder, _, name = path.rpartition("/")
            self.ours.setdefault(folder, set()).add(name)
        return vacant

    def is_ours(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name in self.ours.get(folder, ())

    def disown(self, path: str) -> None:
        """A tracked file takes this path, and so the folders on the way to it."""
        while path and self.ours:
            path, _, name = path.rpartition("/")
            self.ours.get(path, set()).discard(name)

    def unpark(self) -> None:
        """Puts the chain's scratch back, wherever no tracked file has taken its place."""
        root = self.places.workspace
        for position, path in enumerate(self.parked):
            parked = f"{self.folder}/{position}"
            fits = disk.make_folders(root, os.path.dirname(path), replace=False)
            if fits and os.path.basename(path) != "__pycache__":
                lending.move_in(parked, f"{root}/{path}")
            else:
                disk.remove(parked)
        self.parked.clear()

    def restore(self, folder: str) -> None:
        """Puts what a setup saved there in the place of what an earlier one gave."""
        self.unpark()
        for path in self._installed:
            self._mounted.pop(path, None)
            if disk.is_real(self.folder, os.path.dirname(path)):
                disk.remove(f"{self.folder}/{path}")
        saved = lending.load(folder)
        self._installed = [os.fsdecode(item.path) for item in saved.items]
        self.venv = self._inside(_PRIVATE_VENV)
        for position, (path, item) in enumerate(zip(self._installed, saved.items, strict=True)):
            source = f"{folder}/{position}"
            if not (item.is_large and self._mount(source, path)):
                self._copy(source, path, item.naming_its_place, saved.place)
            is_named_so = path.removeprefix("workspace/") in VENVS
            if is_named_so and os.path.isfile(f"{source}/pyvenv.cfg"):
                self.venv = self._inside(path)

    def _mount(self, source: str, path: str) -> bool:
        can = self._mechanism.can_overlay(source)
        if can and disk.make_folders(self.folder, path, replace=False):
            self._mounted[path] = source
        return can

    def _copy(self, source: str, path: str, naming: Sequence[bytes] = (), old: bytes = b"") -> None:
        if not disk.make_folders(self.folder, os.path.dirname(path), replace=False):
            return
        copy = f"{self.folder}/copy"
        lending.copy(source, copy)
        for rest in naming:
            lending.relocate(os.fsencode(copy) + rest, old, os.fsencode(self.folder))
        lending.move_in(copy, f"{self.folder}/{path}")

    def _inside(self, path: str) -> str:
        place, _, rest = path.partition("/")
        return f"{getattr(self.view, place)}/{rest}"

    def mounted_in_workspace(self) -> set[str]:
        places = (path.partition("/") for path in self._mounted)
        return {rest for place, _, rest in places if place == "workspace"}

    def mounts_in_the_way_of(self, command: str) -> list[str]:
        """Those that it seems about to remove or rename, which cannot be done to a mount point."""

        def is_in_the_way(path: str) -> bool:
            names = "|".join(map(re.escape, path.split("/")[1:]))
            removes = rf"\b(rm|rmdir|mv|rimraf)\s[^;&|\n]*(?<![\w.-])({names})/?(?![\w./*-])"
            return bool(re.search(removes, command) or _CLEANS.search(command))

        return [path for path in self._mounted if is_in_the_way(path)]

    def unmount(self, path: str, run: Callable[[Sequence[str]], int | None]) -> None:
        """Puts a plain copy in a mount's place. Only a command can see what there is to copy."""
        name = f".copy-{os.urandom(8).hex()}"
        copy = f"{self.places.tmp}/{name}"
        code = run(["/bin/cp", "-pPR", self._inside(path), f"{self.view.tmp}/{name}"])
        if code == 0 and disk.is_real(self.folder, path):
            del self._mounted[path]
            disk.remove(f"{self.folder}/{path}")
            disk.move(copy, f"{self.folder}/{path}")
        disk.remove(copy)

    def overlays(self) -> Iterator[Overlay]:
        for number, (path, source) in enumerate(self._mounted.items()):
            has_its_parent = disk.is_real(self.folder, os.path.dirname(path))
            is_there = has_its_parent and disk.make_folders(self.folder, path, replace=False)
            if is_there and os.path.isdir(source):
                work = f"{self.folder}/work-{number}"
                os.makedirs(work, exist_ok=True)
                yield Overlay(source, f"{self.folder}/{path}", work, self._inside(path))

    def prepare(self, project: Environment, command: Command) -> None:
        """Makes the project's environment ready for a command."""
        self.is_used = True
        self.unpark()
        may_install = command.sandbox.network or self._mechanism.name == "unconfined"
        if not self._is_prepared:
            if may_install and not self.venv:
                self._make_venv(project, is_clean=command.is_setup and not project.has_own_venv)
            self._link_programs(project)
            if not command.is_setup:  # That begins as in a fresh clone.
                self._link_environment(project)
            self._is_prepared = True
        # A link is no use to an installer, and `grep -r` does not follow one.
        if self._linked and (may_install or "node_modules" in command.text):
            self._copy_modules(project)

    def _make_venv(self, project: Environment, *, is_clean: bool) -> None:
        self.venv = self._inside(_PRIVATE_VENV)
        make_overlay(f"{self.folder}/{_PRIVATE_VENV}", self.venv, project, is_clean=is_clean)

    def _link_programs(self, project: Environment) -> None:
        for name, program in project.programs.items():
            os.symlink(program, f"{self.places.links}/{name}")
        for package, path in project.packages.items():
            with suppress(FileExistsError):
                os.symlink(f"{self.view.workspace}/{path}", f"{self.places.links}/{package}")

    def _link_environment(self, project: Environment) -> None:
        if project.has_own_venv and project.venv:
            self._link(os.path.basename(project.venv), self.venv or project.venv)
        for folder, modules in project.modules.items():
            path = f"workspace/{folder}"
            if path in self._installed:
                continue
            links = dict(modules.own)
            if not self._mount(modules.source, path):
                self._linked[folder] = modules.source
                links |= modules.others
            for link, target in links.items():
                self._link(link, target)

    def _link(self, path: str, target: str) -> None:
        if target != f"{self.view.workspace}/{path}" and self.claim(path):
            os.symlink(target, f"{self.places.workspace}/{path}")

    def _copy_modules(self, project: Environment) -> None:
        root = self.places.workspace
        for folder in self._linked.keys() & project.modules.keys():
            for path in filter(self.is_ours, project.modules[folder].others):
                if disk.is_real(root, os.path.dirname(path)) and os.path.islink(f"{root}/{path}"):
                    os.unlink(f"{root}/{path}")
                    self.disown(path)
            self._copy(self._linked[folder], f"workspace/{folder}")
        self._linked.clear()


def empty_trash() -> None:
    with suppress(Empty):
        while True:
            folder = _trash.get_nowait()
            if disk.within(folder, disk.root()):  # After a fork, it may be the parent's.
                with suppress(OSError):
                    disk.remove(folder)
