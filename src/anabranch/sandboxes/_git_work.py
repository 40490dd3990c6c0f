"""Work that a command has left with git, where a scan of the files would not find it.

The sandbox's `.git` is scratch. But a stash may be the only copy of an agent's work, and a run can
be resumed between `git stash` and `git stash pop`. So the Session keeps each stash as a patch, and
a new chain gets it back. And a file that git tracks is work, whatever the ignore rules say.
"""

from __future__ import annotations

import logging
import re
import shlex
import threading
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from anabranch._files.limits import unraw
from anabranch._files.tree import Tree
from anabranch._secrets import scrub_bytes
from anabranch._session.graph import GitStash
from anabranch._text import one_line
from anabranch.sandboxes._moves import may_be_tracked
from anabranch.sandboxes._output import Capture, Collected
from anabranch.sandboxes._protocol import Box, Command, source_of

MAX_STASHES = 20
MAX_PATCH_BYTES = 1 << 20

_MAX_ANSWER_BYTES = 64 << 20
_BRINGS_FILES = re.compile(
    rb"\bgit\b.*\b(add|am|apply|checkout|cherry-pick|merge|rebase|reset|restore|revert|stash|switch)\b",
    re.DOTALL,
)
# As text even if binary, so that a secret in it can be seen. The third parent has untracked files.
_PATCH = """
show() { git diff-tree -p --text --full-index --root --no-commit-id "$@"; }
show "$id^" "$id"; show "$id^3"
"""
_RESTORE = """
cat >"$patch"; export GIT_INDEX_FILE="$patch.index"
git read-tree HEAD && git apply --cached --whitespace=nowarn "$patch" &&
index=$(git commit-tree -p HEAD -m index 'HEAD^{tree}') &&
id=$(git commit-tree -p HEAD -p "$index" -m "$label" "$(git write-tree)") &&
git stash store -m "$label" "$id" && rm "$patch" "$patch.index" && echo restored
"""
_SWITCHES = re.compile(rb"\bgit\b.*\b(checkout|switch)\b", re.DOTALL)
# The imported branches are packed, so only one that was made or moved here has a file.
_LEFT_BEHIND = """
git for-each-ref --no-merged HEAD --format='%(refname:lstrip=2)' refs/heads | while read -r name; do
    [ ! -f ".git/refs/heads/$name" ] || [ -z "$(git rev-list -1 "refs/heads/$name" --not HEAD \
        $(grep '^[0-9a-f]' .git/packed-refs | cut -d' ' -f1))" ] || echo "$name"
done
"""


@dataclass
class SandboxGit:
    """The git of one chain, around one command."""

    box: Box
    command: Command

    def restore(self, stashes: Sequence[GitStash]) -> Iterator[str]:
        """Gives a new chain these stashes, and tells of those that it cannot."""
        for number, (label, patch) in reversed(list(enumerate(stashes))):
            name = f"stash-{number}.patch"
            names = f'patch="${{TMPDIR:-/tmp}}/{name}" label={shlex.quote(label)}'
            if patch and self._ask(names + _RESTORE, b64decode(patch)):
                continue
            if patch:
                fate = f"was made on another commit. Its changes are in $TMPDIR/{name}."
            else:
                fate = "is lost: it was too large to keep, or held a secret."
            note = f"After a fork or a resume, the git stash {label!r} {fate}"
            logging.getLogger("anabranch.sandboxes").warning("%s", note)
            yield note

    def stashes(self, before: tuple[GitStash, ...], notes: list[str]) -> tuple[GitStash, ...]:
        """Those that there are after the command, the latest first."""
        if not (before or b"stash" in source_of(self.command)):
            return before
        listed = self._ask(f"git stash list -{MAX_STASHES} --format='%H %gs'")
        found = []
        for line in scrub_bytes(listed).decode(errors="replace").split("\n")[:-1]:
            id, _, label = line.partition(" ")
            patch = self._ask(f"id={shlex.quote(id)}{_PATCH}")
            may_keep = len(patch) <= MAX_PATCH_BYTES and scrub_bytes(patch) == patch
            stash = GitStash(one_line(label, 100), b64encode(patch).decode() if may_keep else "")
            if not may_keep and stash not in before:
                notes.append(
                    f"The git stash {stash.label!r} is too large to keep, or holds a secret. Pop "
                    "it soon: a fork or a resume loses it."
                )
            found.append(stash)
        return tuple(found)

    def left_behind(self) -> Iterator[str]:
        """Tells of the commits that the command has switched away from."""
        if _SWITCHES.search(source_of(self.command)):
            for name in self._ask(_LEFT_BEHIND).decode(errors="replace").split():
                yield (
                    f"The work on the git branch {name!r} is not in the files now. So it is not "
                    "part of your result, and a fork or a resume loses it."
                )

    def tracked_beyond(self, tree: Tree, imported: Tree) -> set[str]:
        """Paths that git tracks and the tree lacks, as after `git add -f` or `git restore`."""
        if not _BRINGS_FILES.search(source_of(self.command)):
            return set()
        forced = filter(may_be_tracked, self._paths("--ignored --exclude-standard"))
        found = {path for path in forced if tree.get(path) is None}
        # Git there knows only some of the rules, so its word counts only for imported files.
        deleted = {path for path, _, new in tree.changes(imported) if new is None}
        return found | deleted.intersection(self._paths("") if deleted else ())

    def _paths(self, options: str) -> list[str]:
        return unraw(self._ask(f"git ls-files -z --cached {options}")).split("\0")[:-1]

    def _ask(self, script: str, stdin: bytes = b"") -> bytes:
        said = Collected()
        text = f"{{\n{script}\n}} | head -c {_MAX_ANSWER_BYTES}"
        asking = replace(self.command, text=text, stdin=stdin, stdout=said, stderr=Capture(100))
        self.box.execute(replace(asking, timeout=60, stop=threading.Event()))
        return said.getvalue()
