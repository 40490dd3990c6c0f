"""Reading, writing and editing text. A file keeps its encoding, its BOM and its line endings.

A model acts on what these tools say, so each refusal tells it what to do instead. Their docstrings
are sent to it, and are part of request digests: change one, and stored runs no longer replay.
"""

from __future__ import annotations

import difflib
from itertools import islice

from anabranch._files.text import Text, decode, lines_of, shown
from anabranch._flow.tools.tool import ToolContext, tool
from anabranch._objects import canonical
from anabranch.errors import ToolError
from anabranch.sandboxes import Workspace
from anabranch.sandboxes._workspace import state_of
from anabranch.tools._conflicts import explain, remaining
from anabranch.tools._names import quote

PAGE = 24_000
"""Characters in one result: under the bound on what a model is shown, so that no note is cut."""
_MAX_LINE = 1_000_000
_UNKNOWN = 'is not UTF-8. If you can tell its encoding, pass it, as in encoding="cp1252"'


@tool(repeatable=True)
async def read_file(
    ctx: ToolContext,
    path: str,
    start_line: int = 1,
    end_line: int | None = None,
    encoding: str | None = None,
) -> str:
    """Read a text file, or a range of its lines. Notes in [brackets] above it are not part of it.

    Args:
        path: Relative to the workspace.
        start_line: The first line to read. Lines count from 1.
        end_line: The last line to read.
        encoding: Only for a file that is not UTF-8.
    """
    state = state_of(ctx.workspace)
    own = state.resolve(path, follow=False)
    entry = state.tree.get(own)
    notes = []
    if entry and entry.conflict:
        notes.append(f"IN CONFLICT. {explain(own, entry.conflict)}")
        if entry.mode == "link" or decode(entry.blob.read()) is None:
            return f"[{notes[0]}]"
    text = _open(ctx.workspace, path, encoding)
    if text.encoding is None:
        notes.append(f"Bytes are shown as \\xNN where the file {_UNKNOWN}.")

    lines = lines_of(text.content)
    starts_inside = 1 <= start_line <= max(len(lines), 1)
    ends_before_start = (end_line or start_line) < start_line
    if ends_before_start or not starts_inside:
        raise ToolError(
            f"{quote(path)} has lines 1 to {len(lines)}. start_line must be one of them, and "
            "end_line must not be before it."
        )
    last = min(end_line or len(lines), len(lines))
    end = _page_end(lines, start_line - 1, last)
    body = "\n".join(lines[start_line - 1 : end])
    if end < len(lines) or text.content.endswith("\n"):
        body += "\n"
    if end - start_line + 1 < len(lines):
        more = f" Go on with start_line={end + 1}." if end < last else ""
        notes.append(f"Lines {start_line} to {end} of {len(lines)}.{more}")
    if len(body) > _MAX_LINE:
        notes.append(f"Line {end} is cut after {_MAX_LINE:,} of its {len(body):,} characters.")
    if not lines:
        notes.append("The file is empty.")
    return "".join(f"[{note}]\n" for note in notes) + shown(body[:_MAX_LINE])


@tool(repeatable=True)
async def write_file(ctx: ToolContext, path: str, content: str) -> str:
    """Create a file, or replace all of one.

    Args:
        path: Relative to the workspace. Missing folders are made.
        content: The whole text of the file.
    """
    state = state_of(ctx.workspace)
    entry = state.tree.get(state.resolve(path))
    old = decode(entry.blob.read()) if entry else None
    content = canonical(content)
    notes = ""
    if old and old.crlf and "\n" in content and "\r" not in content:
        content = content.replace("\n", "\r\n")
        notes += " It keeps its CRLF line endings."
    if old and old.mark:
        data = old.encode(content.removeprefix("\ufeff"))
        notes += f" It stays {old.encoding} with a BOM."
    else:
        data = content.encode()
        if old and old.encoding is None:
            notes += " It was in another encoding, and is now UTF-8."
    ctx.workspace.write(path, data)
    return f"Wrote {len(data):,} bytes to {quote(path)}.{notes}{remaining(state.tree)}"


@tool(repeatable=True)
async def edit_file(
    ctx: ToolContext,
    path: str,
    old: str,
    new: str,
    replace_all: bool = False,
    encoding: str | None = None,
) -> str:
    """Replace an exact piece of a file's text.

    Args:
        path: Relative to the workspace.
        old: The text to replace, indentation included. It must occur exactly once.
        new: What to put in its place.
        replace_all: Replace every occurrence.
        encoding: Only for a file that is not UTF-8.
    """
    workspace = ctx.workspace
    text = _open(workspace, path, encoding)
    content = text.content
    old = canonical(old)
    new = canonical(new)
    if not old:
        raise ToolError("old is empty. Give the text to replace, or use write_file.")
    if old == new:
        raise ToolError("old and new are the same, so nothing would change.")
    if text.encoding is None and not (old + new).isascii():
        raise ToolError(f"Only ASCII can be edited safely, since {quote(path)} {_UNKNOWN}.")
    # Models rarely write the CR of a CRLF.
    if text.crlf or (old not in content and _crlf(old) in content):
        old = _crlf(old)
        new = _crlf(new)

    first = content.find(old)
    if first < 0:
        raise ToolError(f"old is not in {quote(path)}. {_nearest(content, old, new)}")
    if not replace_all and content.find(old, first + 1) >= 0:
        raise ToolError(
            f"old occurs more than once in {quote(path)}, at lines {_places(content, old)}. "
            "Add some of the lines around the one that you mean, or set replace_all."
        )
    try:
        workspace.write(path, text.encode(content.replace(old, new)))
    except UnicodeError as error:
        raise ToolError(f"new cannot be written in this file's encoding: {error}") from None
    count = content.count(old)
    line = _line_at(content, first)
    where = f"at line {line}" if count == 1 else f"in {count:,} places"
    return f"Edited {quote(path)} {where}.{remaining(state_of(workspace).tree)}"


def _open(workspace: Workspace, path: str, encoding: str | None) -> Text:
    data = workspace.read(path)
    text = decode(data)
    if encoding and not (text and text.mark):
        try:
            text = Text(data.decode(encoding), encoding)
            if text.encode(text.content) != data:
                raise UnicodeError("it would not be written back as it is")
        except (LookupError, ValueError) as error:
            raise ToolError(f"{quote(path)} cannot be read as {encoding!r}: {error}") from None
    if text is None:
        raise ToolError(f"{quote(path)} is binary ({len(data):,} bytes). Use a command on it.")
    return text


def _page_end(lines: list[str], start: int, stop: int) -> int:
    """The index after the last line that fits on a page. The first always does."""
    end = start
    size = 0
    while end < stop and (end == start or size + len(lines[end]) < PAGE):
        size += len(lines[end]) + 1
        end += 1
    return end


def _line_at(content: str, offset: int) -> int:
    return content.count("\n", 0, offset) + 1


def _crlf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", "\r\n")


def _places(content: str, old: str) -> str:
    lines: list[str] = []
    at = -1
    while len(lines) <= 10 and (at := content.find(old, at + 1)) >= 0:
        lines.append(str(_line_at(content, at)))
    more = ", ..." if len(lines) > 10 else ""
    return ", ".join(lines[:10]) + more


def _nearest(content: str, old: str, new: str) -> str:
    """Advice after a failed edit: the lines most like `old`, exactly as the file has them."""
    lines = lines_of(content)
    bare = ["".join(line.split()) for line in lines]
    wanted = ["".join(line.split()) for line in lines_of(old.strip("\r\n"))]
    done = " new is there already: was the edit made?" if new.strip() and new in content else ""
    start = _likeliest_start(bare, wanted)
    if start is None:
        return f"Nothing like it is. Read the file again.{done}"
    end = min(start + len(wanted), len(lines))
    how = "differ from it only in white space" if bare[start:end] == wanted else "are the closest"
    excerpt = shown("\n".join(lines[start:end])[:4_000])
    return f"Lines {start + 1} to {end} {how}.{done} Copy from them exactly:\n{excerpt}"


def _likeliest_start(lines: list[str], wanted: list[str]) -> int | None:
    """The index at which `lines` look most like `wanted`, if they do anywhere."""
    places: dict[str, list[int]] = {}
    for index, line in enumerate(lines):
        places.setdefault(line, []).append(index)

    # Each wanted line votes for where they would start. A rare line's vote counts for more.
    votes: dict[int, float] = {}
    for offset, line in enumerate(wanted[:200]):
        if not line:
            continue
        for index in places.get(line, [])[:200]:
            votes[index - offset] = votes.get(index - offset, 0) + 1 / len(places[line])
    if not votes and wanted:  # No line is there as it is, so look for one like the longest.
        longest = max(wanted, key=len)
        short = list(islice((line for line in places if len(line) < 300), 5_000))
        for line in difflib.get_close_matches(longest[:300], short, 1):
            votes[places[line][0] - wanted.index(longest)] = 1
    if not votes:
        return None
    return max(max(votes, key=votes.__getitem__), 0)
