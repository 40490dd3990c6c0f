"""Asking git about the repository around a folder."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping

from anabranch._files.limits import unraw
from anabranch.errors import UsageError

# Set while a hook runs. They would point git at another repository than the folder's.
_REDIRECTIONS = frozenset(
    {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"}
)

MODES = {"file": "100644", "exec": "100755", "link": "120000"}


def git(folder: str, *args: str, input: bytes = b"", env: Mapping[str, str] = {}) -> bytes:
    """The output of a git command. A failure is a UsageError in git's own words."""
    inherited = {name: value for name, value in os.environ.items() if name not in _REDIRECTIONS}
    # A file system monitor is a program that the repository names, and a question needs none.
    command = ["git", "-C", folder, "-c", "core.fsmonitor=false", *args]
    try:
        done = subprocess.run(command, input=input, capture_output=True, env={**inherited, **env})
    except OSError as error:
        raise UsageError(f"Cannot run git: {error.strerror}. Install it.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise UsageError(f"git {args[0]} failed in {folder!r}: {said}")
    return done.stdout


def ask(folder: str, *args: str) -> str | None:
    """Git's answer, or None if it has none: there may be no repository, or no git."""
    try:
        return unraw(git(folder, *args)).removesuffix("\n")
    except UsageError:
        return None


def commit_named(folder: str, name: str) -> str | None:
    return ask(folder, "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")


def tracked(folder: str) -> list[str]:
    """The paths below a folder that its repository tracks, or a submodule of that."""
    listed = ask(folder, "ls-files", "-z", "--cached", "--recurse-submodules") or ""
    return listed.split("\0")[:-1]


def exclude_files(top: str) -> list[str]:
    """A repository's ignore files that are not in its tree, the weakest first."""
    configuration = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    personal = ask(top, "config", "--path", "core.excludesFile") or f"{configuration}/git/ignore"
    local = ask(top, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
    return [os.path.join(top, personal), os.path.join(top, local)]
