"""Showing a merge's conflicts to a model, and settling them."""

from __future__ import annotations

import re

from anabranch._files.entry import Conflict, Entry
from anabranch._files.limits import unraw
from anabranch._files.lines import split
from anabranch._files.tree import Tree
from anabranch._flow.tool import ToolContext, tool
from anabranch._objects import Blob
from anabranch.errors import ToolError
from anabranch.sandboxes._workspace import state_of
from anabranch.tools._names import quote

_AS_IS = "as-is"
_LISTED = 20


@tool(repeatable=True)
async def resolve_conflict(ctx: ToolContext, path: str, keep: str) -> str:
    """Settle a merge conflict by choosing one branch's side. To combine sides, edit the file.

    Args:
        path: A file that is in conflict.
        keep: A branch's label, as read_file shows it, or "as-is" for the file as it is now.
    """
    workspace = ctx.workspace
    path = state_of(workspace).resolve(path, follow=False)
    tree = state_of(workspace).tree
    entry = tree.get(path)
    if entry is None or entry.conflict is None:
        raise ToolError(f"{quote(path)} is not in conflict.{remaining(tree)}")
    conflict, choices = entry.conflict, _choices(entry.conflict)
    if keep != _AS_IS and keep not in choices:
        raise ToolError(f"No side is called {keep!r}. {explain(path, conflict)}")

    edits: dict[str, Entry | None]
    if keep == _AS_IS or conflict.kind == "text":
        data = entry.blob.read() if keep == _AS_IS else _choose(entry.blob.read(), conflict, keep)
        if data == entry.blob.read() and conflict.marked(data):
            raise ToolError(f"{quote(path)} has markers that this does not settle. Edit them out.")
        edits = {path: Entry(Blob(data), entry.mode)}
    elif conflict.kind == "folder" and choices[keep]:
        home = path.rpartition("~")[0]
        folder = tree.folder(home)
        edits = dict.fromkeys([path, *(dict(folder.items(home + "/")) if folder else ())])
        edits[home] = choices[keep]
    else:
        edits = {path: choices[keep]}
    state_of(workspace).tree = tree.update(edits)
    left = remaining(state_of(workspace).tree) or " No conflicts are left."
    return f"Kept {keep} for {quote(path)}.{left}"


def remaining(tree: Tree) -> str:
    """A sentence that names the files in conflict, with a space before it, or nothing."""
    paths = tree.conflicts
    more = f" and {len(paths) - _LISTED:,} more" if len(paths) > _LISTED else ""
    return f" In conflict: {', '.join(map(quote, paths[:_LISTED]))}{more}." if paths else ""


def explain(path: str, conflict: Conflict) -> str:
    """What the conflict is, and the ways to settle it."""
    absent = "has the folder" if conflict.kind == "folder" else "deleted it"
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
    }
    return f"{what[conflict.kind]} with resolve_conflict: {', '.join(sides[:_LISTED])}."


def _choices(conflict: Conflict) -> dict[str, Entry | None]:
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
    marks: list[tuple[int, bytes | None]] = []
    for line in split(data):
        found = marker.fullmatch(line)
        if found and (marks or line.startswith(b"<")):
            marks.append((len(out), found[2]))
        out.append(line)
        if found and marks and line.startswith(b">"):
            # The last side's label is on the closing marker; every other's is above it. A bare
            # line of equals signs may be the file's own, so two of them leave the block alone.
            heads = [name for _, name in marks[:-1]]
            if heads.count(None) == 1:
                names = [marks[-1][1] if name is None else name for name in heads]
                if label.encode() in names:
                    side = names.index(label.encode())
                    out[marks[0][0] :] = out[marks[side][0] + 1 : marks[side + 1][0]]
            marks = []
    return b"".join(out)
