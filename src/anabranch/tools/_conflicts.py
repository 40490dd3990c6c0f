"""Showing a merge's conflicts to a model, and settling them."""

from __future__ import annotations

import re
from typing import NamedTuple

from anabranch._files.entry import Conflict, Entry
from anabranch._files.limits import unraw
from anabranch._files.lines import split
from anabranch._files.tree import Tree
from anabranch._flow.tools.tool import ToolContext, tool
from anabranch._objects import Blob
from anabranch.errors import ToolError
from anabranch.sandboxes._workspace import state_of
from anabranch.tools._names import quote

_AS_IS = "as-is"
_LISTED = 20


class _Mark(NamedTuple):
    """A conflict's marker: the index of its line, and the label on it."""

    line: int
    label: bytes | None


@tool(repeatable=True)
async def resolve_conflict(ctx: ToolContext, path: str, keep: str) -> str:
    """Settle a merge conflict by choosing one branch's side. To combine sides, edit the file.

    Args:
        path: A file that is in conflict.
        keep: A branch's label, as read_file shows it, or "as-is" for the file as it is now.
    """
    state = state_of(ctx.workspace)
    path = state.resolve(path, follow=False)
    entry = state.tree.get(path)
    if entry is None or entry.conflict is None:
        raise ToolError(f"{quote(path)} is not in conflict.{remaining(state.tree)}")
    conflict = entry.conflict
    choices = _choices(conflict)
    if keep != _AS_IS and keep not in choices:
        raise ToolError(f"No side is called {keep!r}. {explain(path, conflict)}")

    edits: dict[str, Entry | None]
    if keep == _AS_IS or conflict.kind == "text":
        before = entry.blob.read()
        data = before if keep == _AS_IS else _choose(before, conflict, keep)
        if data == before and conflict.marked(data):
            raise ToolError(f"{quote(path)} has markers that this does not settle. Edit them out.")
        edits = {path: Entry(Blob(data), entry.mode)}
    elif conflict.kind == "folder" and (file := choices[keep]):
        edits = _move_back(state.tree, path, file)
    else:
        edits = {path: choices[keep]}
    state.tree = state.tree.update(edits)
    left = remaining(state.tree) or " No conflicts are left."
    return f"Kept {keep} for {quote(path)}.{left}"


def _move_back(tree: Tree, aside: str, file: Entry) -> dict[str, Entry | None]:
    """The edits that give a file its name again, in place of the folder that took it."""
    home = aside.rpartition("~")[0]
    edits: dict[str, Entry | None] = {aside: None}
    if folder := tree.folder(home):
        edits |= {path: None for path, _ in folder.items(f"{home}/")}
    edits[home] = file
    return edits


def remaining(tree: Tree) -> str:
    """A sentence that names the files in conflict, with a space before it, or nothing."""
    paths = tree.conflicts
    more = f" and {len(paths) - _LISTED:,} more" if len(paths) > _LISTED else ""
    return f" In conflict: {', '.join(map(quote, paths[:_LISTED]))}{more}." if paths else ""


def explain(path: str, conflict: Conflict) -> str:
    """What the conflict is, and the ways to settle it."""
    reasons = {"folder": "has the folder", "rename": "has it under another name"}
    absent = reasons.get(conflict.kind, "deleted it")
    sides = [
        f"{label!r} ({_summary(entry) if entry else absent})"
        for label, entry in _choices(conflict).items()
    ]
    what = {
        "text": "Branches changed the same lines; their versions stand between <<<<<<< and >>>>>>>."
        " Edit the file so that no marker is left, or choose",
        "binary": "Branches changed this file, which cannot be merged by line. Choose",
        "delete": "One branch deleted this file and another changed it. Choose",
        "folder": f"One branch has this file where another has the folder "
        f"{quote(path.rpartition('~')[0])}. Rename the file to keep both, or choose",
        "rename": "Branches gave one file different names, and it is now under each. Delete it "
        "under the names that you do not want, or for each name choose",
        "moved": "One branch added this file to a folder that another renamed, so it was moved "
        "along. Move it if it belongs elsewhere, or keep it here",
    }
    return f"{what[conflict.kind]} with resolve_conflict: {', '.join(sides[:_LISTED])}."


def _choices(conflict: Conflict) -> dict[str, Entry | None]:
    """The sides, each under a label of its own."""
    choices: dict[str, Entry | None] = {}
    for number, (label, entry) in enumerate(conflict.sides, 1):
        while label in choices or label == _AS_IS:
            label = f"{label}#{number}"
        choices[label] = entry
    return choices


def _summary(entry: Entry) -> str:
    if entry.mode == "link":
        return f"a link to {quote(unraw(entry.blob.read()))}"
    return f"{entry.blob.size:,} bytes"


def _choose(data: bytes, conflict: Conflict, label: str) -> bytes:
    """Keeps one side between each outermost set of markers, and all that merged cleanly."""
    width = max([conflict.width, *map(len, re.findall(rb"(?m)^<{7,}(?= )", data))])
    marker = re.compile(rb"(<{%d}|={%d}|>{%d})(?: (.*?))?\r?\n?" % (width, width, width))
    out: list[bytes] = []
    marks: list[_Mark] = []  # of the block that is open
    for line in split(data):
        found = marker.fullmatch(line)
        if found and (marks or line.startswith(b"<")):
            marks.append(_Mark(len(out), found[2]))
        out.append(line)
        if found and marks and line.startswith(b">"):
            side = _side_called(label.encode(), marks)
            if side is not None:
                out[marks[0].line :] = out[marks[side].line + 1 : marks[side + 1].line]
            marks = []
    return b"".join(out)


def _side_called(label: bytes, marks: list[_Mark]) -> int | None:
    """Which of a block's markers opens the side with this label."""
    # The last side's label is on the closing marker; every other's is above it. A bare line of
    # equals signs may be the file's own, so two of them leave the block alone.
    *heads, closing = [mark.label for mark in marks]
    if heads.count(None) != 1:
        return None
    labels = [closing if head is None else head for head in heads]
    return labels.index(label) if label in labels else None
