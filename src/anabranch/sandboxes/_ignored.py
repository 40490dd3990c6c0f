"""Lets a file tool reach what only the sandbox has: ignored files and the temporary folder.

The tools know nothing but the tree. So for the length of one call, the path that it names is
fetched and put in the tree. Afterwards it is taken out again, and any change is sent back.
"""

from __future__ import annotations

import gzip
import io
import posixpath
import shlex
import tarfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal, TypeAlias

from anabranch import _bridge
from anabranch._files import limits
from anabranch._files.entry import Entry
from anabranch._objects import Blob
from anabranch.errors import SandboxError, ToolError
from anabranch.sandboxes._options import runs_in_cmd
from anabranch.sandboxes._workspace import TEMPORARY, Workspace, WorkspaceState, state_of

Need: TypeAlias = Literal["file", "folder", "nothing"]
"""The most that a tool reads at its path."""

MAX_BYTES = 64 << 20
MAX_FILES = 20_000

_ENVIRONMENTS = frozenset({"node_modules", ".venv", "venv", "env"})
_IS_A_FOLDER = 10
_FETCH = f"""
if [ -f "$p" ]; then true <"$p" || exit 1; gzip -1 <"$p" | head -c {MAX_BYTES}; exit; fi
[ -d "$p" ] && ls "$p" >/dev/null || exit 1
[ $need != folder ] || COPYFILE_DISABLE=1 tar -cf - -C "$p" . | gzip -1 | head -c {MAX_BYTES}
exit {_IS_A_FOLDER}
"""
# Unconfined, a link could lead a tool that needs no approval to any file of the user's.
_STAY_INSIDE = """
real=$(realpath "$at") || exit 1
case "$real/" in "$(pwd -P)"/*|"$TMPDIR"/*|"$HOME"/*) ;; *) exit 1 ;; esac
"""


@asynccontextmanager
async def reaching(workspace: Workspace, path: object, need: Need) -> AsyncIterator[None]:
    state = state_of(workspace)
    if runs_in_cmd(state.sandbox):
        yield
        return
    state.has_temporary = TEMPORARY not in state.tree.names()
    try:
        found = _only_in_the_sandbox(state, path, need)
        if found is None:
            yield
            return
        own = state.tree
        fetched = await _fetch(workspace, found, need) if need != "nothing" else {}
        shown = state.tree = own.replace(fetched)
        try:
            yield
            written = state.tree.get(found) if state.tree.id != shown.id else None
        finally:
            state.tree = own
        if written:
            await _send(workspace, found, written)
    finally:
        state.has_temporary = False


def _only_in_the_sandbox(state: WorkspaceState, path: object, need: Need) -> str | None:
    """The resolved path, if the tree has nothing there and the sandbox may have."""
    try:
        found = state.resolve(path)  # type: ignore[arg-type]
    except ToolError:
        return None  # The tool will say so.
    tree = state.tree
    if tree.folder(found) is not None or any(map(tree.get, (found, *limits.parents(found)))):
        return None
    names = found.split("/")
    if any(map(limits.name_fault, names)):
        return None
    if names[0] == TEMPORARY and state.has_temporary:
        return found
    is_the_projects = state.origin and not _ENVIRONMENTS.isdisjoint(names)
    may_be_there = state.scratch or state.sandbox.setup or is_the_projects
    return found if may_be_there and need != "nothing" else None


def _naming(state: WorkspaceState, path: str) -> str:
    """Shell that sets `p` to the path."""
    top, _, rest = path.partition("/")
    if top == TEMPORARY and state.has_temporary:
        return f'p="${{TMPDIR:-/tmp}}"/{shlex.quote(rest)}\n'
    return f"p=./{shlex.quote(path)}\n"


def _guard(state: WorkspaceState) -> str:
    is_unconfined = state.sandbox.spec.endswith(":unconfined")
    nearest = 'at=$p; until [ -e "$at" ] || [ -L "$at" ]; do at=$(dirname "$at"); done'
    return nearest + _STAY_INSIDE if is_unconfined else ""


async def _fetch(workspace: Workspace, path: str, need: Need) -> dict[str, Entry]:
    state = state_of(workspace)
    script = f"need={need} {_naming(state, path)}{_guard(state)}{_FETCH}"
    try:
        code, data = await state.look(script)
    except SandboxError:
        if state.sandbox.setup:
            raise
        return {}  # File tools work where commands cannot.
    if code == _IS_A_FOLDER and need == "file":
        raise ToolError(f"{path!r} is a folder, not a file.")
    if code not in (0, _IS_A_FOLDER):
        return {}
    try:
        entries = await _bridge.in_thread(lambda: _unpack(path, data, code == _IS_A_FOLDER))
    except (EOFError, OSError, tarfile.TarError):
        raise ToolError(
            f"{path!r} is ignored, and has over {MAX_FILES:,} files or {MAX_BYTES >> 20} MiB. "
            "Name a part of it, or use a command."
        ) from None
    if not entries:
        raise ToolError(f"{path!r} is a folder with no files.")
    return entries


def _unpack(path: str, packed: bytes, is_folder: bool) -> dict[str, Entry]:
    data = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise EOFError
    if not is_folder:
        return {path: Entry(Blob(data))}
    entries = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as archive:
        for member in archive:
            name = posixpath.normpath(f"{path}/{member.name}")
            names = name.split("/")
            is_fit = len(names) <= limits.MAX_DEPTH and not any(map(limits.name_fault, names))
            if not (is_fit and name.startswith(f"{path}/")):
                continue
            if member.issym():
                entries[name] = Entry(Blob(limits.raw(member.linkname)), "link")
            elif file := archive.extractfile(member):
                entries[name] = Entry(Blob(file.read()), "exec" if member.mode & 0o100 else "file")
            if len(entries) > MAX_FILES:
                raise EOFError
    return entries


async def _send(workspace: Workspace, path: str, entry: Entry) -> None:
    state = state_of(workspace)
    script = f'{_naming(state, path)}{_guard(state)}mkdir -p "$(dirname "$p")" && cat >"$p"'
    try:
        result = await workspace.arun(script, stdin=entry.blob.read())
    except SandboxError as error:
        raise ToolError(f"{path!r} can only be written in a sandbox. {error}") from None
    if result.exit_code != 0:
        raise ToolError(f"{path!r} could not be written. {result.stderr[-300:]}".strip())
    if state.tree.get(path) is None:
        state.notes.append("It is scratch: commands see it, but it is not merged or exported.")
    state.notes += result.stderr.splitlines()
