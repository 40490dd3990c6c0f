"""The variables of a local command, and what it must be shown for them to mean something."""

from __future__ import annotations

import os

from anabranch.errors import SandboxError
from anabranch.sandboxes._local import disk
from anabranch.sandboxes._local.environment import SYSTEM_PATH, Environment, installation_of
from anabranch.sandboxes._local.network import network_settings
from anabranch.sandboxes._local.stash import Stash
from anabranch.sandboxes._protocol import Command


def surroundings(
    project: Environment, stash: Stash, command: Command, *, is_confined: bool
) -> tuple[dict[str, str], list[str]]:
    """The variables, and the paths of this machine that may be read beside the system's."""
    view = stash.view
    sandbox = command.sandbox
    imports = [os.path.normpath(f"{view.workspace}/{folder}") for folder in project.imports]
    variables = {
        "HOME": view.home,
        "TMPDIR": view.tmp,
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",  # Or a command that times out shows nothing.
        "PYTHONPATH": ":".join([view.links, *imports] if project.packages else imports),
        "GIT_CONFIG_NOSYSTEM": "1",  # Under Landlock, git would see that file and fail to read it.
        "VIRTUAL_ENV": stash.venv or project.venv or "",
    }
    variables = {name: value for name, value in variables.items() if value}
    readable = [*project.readable]
    readable += [_checked(path, "read_only", stash) for path in sandbox.read_only]
    for folder in sandbox.path:
        needed, shown = _toolchain_in(_checked(folder, "path", stash))
        variables |= needed
        readable += shown
    if sandbox.network or not is_confined:
        settings, certificates = network_settings()
        variables |= settings
        readable += certificates
    variables |= command.env
    variables["PATH"] = _search_path(project, stash, command, is_confined)
    return variables, readable


def _toolchain_in(folder: str) -> tuple[dict[str, str], list[str]]:
    """The variables that a folder's programs need, and the paths."""
    shown = [folder, *installation_of(f"{folder}/program")]
    # Installers such as pipx fill a folder with links to programs that live elsewhere.
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        target = os.path.realpath(entry.path) if entry.is_symlink() else ""
        if os.path.isfile(target) and os.access(target, os.X_OK):
            shown += [target, *installation_of(target)]
    # Rust's programs only look up the real ones, in the home folder that commands do not have.
    toolchains = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")
    if os.path.exists(f"{folder}/rustup") and os.path.isdir(toolchains):
        return {"RUSTUP_HOME": toolchains}, [*shown, toolchains]
    return {}, shown


def _search_path(project: Environment, stash: Stash, command: Command, is_confined: bool) -> str:
    """The user's folders come first, except the system's, which would hide the project's Python."""
    view = stash.view
    system = SYSTEM_PATH.split(":")
    given = [*command.sandbox.path, *command.env.get("PATH", "").split(":")]
    folders = [folder for folder in given if folder not in system]
    folders += [f"{stash.venv}/bin"] if stash.venv else []
    folders += [view.links] if project.programs else []
    # The scripts of another environment would not see what the setup installed.
    folders += project.path[1:] if command.sandbox.setup else project.path
    folders += given
    folders += [] if is_confined else os.environ.get("PATH", "").split(":")
    folders += [*system, f"{view.workspace}/node_modules/.bin", f"{view.home}/.local/bin"]
    return ":".join(dict.fromkeys(filter(None, folders)))


def _checked(path: str, setting: str, stash: Stash) -> str:
    if not os.path.exists(path):
        raise SandboxError(f"{path} is in the sandbox's {setting} list, and does not exist.")
    if disk.within(disk.root(), os.path.realpath(path)) or path in stash.view:
        raise SandboxError(
            f"{path} cannot be in a sandbox's {setting} list: the workspaces of other "
            "branches are in it, or the sandbox has its own. Name the folders inside it."
        )
    return path
