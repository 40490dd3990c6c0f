"""What this user has done with a folder: which Sessions were exported, which commit was imported.

Neither can be told from contents. A file that equals one of the work's drafts may be an earlier
export, or the user's own edit. Nor can a Session hold them: it never changes, and the same files
must give the same id whichever commit is checked out. And the folder gets nothing but the work.
So they are noted in the user's state folder, as ids only, one line for each fact.
"""

from __future__ import annotations

import logging
import os
from hashlib import sha256
from typing import Literal

Topic = Literal["export", "import"]


def read(folder: str, topic: Topic) -> list[tuple[str, str]]:
    """The pairs of ids that were noted, oldest first."""
    try:
        with open(_path(folder, topic), encoding="ascii", errors="replace") as file:
            lines = [line.split() for line in file]
    except OSError:
        return []
    return [(words[0], words[1]) for words in lines if len(words) == 2]


def note(folder: str, topic: Topic, first: str, second: str) -> None:
    if read(folder, topic)[-1:] == [(first, second)]:
        return
    path = _path(folder, topic)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "a", encoding="ascii") as file:
            file.write(f"{first} {second}\n")
    except OSError as error:
        logging.getLogger("anabranch.files").warning(
            "The %s could not be noted in %r (%s), so a later export or commit will not know of "
            "it. Set XDG_STATE_HOME to a folder that you may write to.",
            topic,
            path,
            error.strerror,
        )


def state_folder() -> str:
    """For what this user's Anabranch remembers outside any store."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "anabranch")


def _path(folder: str, topic: Topic) -> str:
    name = sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]
    return os.path.join(state_folder(), f"{topic}s", name)
