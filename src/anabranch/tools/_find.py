"""Finding files by name and by content."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import TypeAlias

from anabranch._files.entry import Entry
from anabranch._files.limits import unraw
from anabranch._files.text import decode, lines_of, shown
from anabranch._files.tree import Tree
from anabranch._flow.tools.tool import ToolContext, tool
from anabranch.errors import ToolError
from anabranch.sandboxes._workspace import WorkspaceState, state_of
from anabranch.tools._conflicts import remaining
from anabranch.tools._names import quote
from anabranch.tools._text import PAGE

_ROWS = 300
_WIDTH = 300
_SECONDS = 30
_Matcher: TypeAlias = Callable[[str], bool]


@tool(repeatable=True)
def list_files(ctx: ToolContext, path: str = ".", glob: str | None = None, offset: int = 0) -> str:
    """List the files under a folder, and any that a merge left in conflict.

    Args:
        path: A folder, relative to the workspace.
        glob: Only files that match, such as "*.py" or "src/**/test_*".
        offset: How many to skip, to go on with a long list.
    """
    state = state_of(ctx.workspace)
    rows = (_row(name, entry) for name, entry in _under(state, path, glob))
    listing = _page(rows, offset, "No files.")
    found = state.resolve(path)
    folder = state.tree.folder(found)
    if folder and folder.count > _ROWS and not glob and not offset:
        # The first page may lie within one subfolder, and would hide the rest.
        listing = f"{_overview(folder, found)}\n{listing}"
    conflicts = remaining(state.tree).strip()
    return f"[{conflicts} read_file explains each.]\n{listing}" if conflicts else listing


@tool(repeatable=True)
def search_files(
    ctx: ToolContext,
    pattern: str,
    path: str = ".",
    glob: str | None = None,
    ignore_case: bool = False,
    offset: int = 0,
) -> str:
    """Search the lines of text files. Gives path:line:text for each match.

    Args:
        pattern: A regular expression, as for ripgrep: no look-around or backreferences.
        path: A file or folder, relative to the workspace.
        glob: Only files that match, such as "*.py".
        ignore_case: Match either case.
        offset: How many matches to skip, to go on with a long list.
    """
    matches = _compile(("(?i)" if ignore_case else "") + pattern)
    # Trying a whole file first is much faster. It is sound unless an anchor needs a line alone.
    anchored = any(anchor in pattern for anchor in ("\\A", "\\z", "(?-", "-m"))
    whole_file_flags = "(?im)" if ignore_case else "(?m)"
    may_match = None if anchored else _compile(whole_file_flags + pattern)
    deadline = time.monotonic() + _SECONDS
    undecoded: list[str] = []

    def rows() -> Iterator[str]:
        for name, entry in _under(state_of(ctx.workspace), path, glob):
            text = None if entry.mode == "link" else decode(entry.blob.read())
            if time.monotonic() > deadline:
                raise ToolError(f"The search took over {_SECONDS} s. Narrow its path or glob.")
            if text is None:
                continue
            if text.encoding is None:
                undecoded.append(name)
            content = shown(text.content).replace("\r\n", "\n")
            if may_match is None or may_match(content):
                for number, line in enumerate(lines_of(content), 1):
                    if matches(line):
                        cut = "..." if len(line) > _WIDTH else ""
                        yield f"{quote(name)}:{number}:{line[:_WIDTH]}{cut}"

    result = _page(rows(), offset, "No matches.")
    if undecoded and not pattern.isascii():
        names = ", ".join(map(quote, undecoded[:10]))
        result += f"\n[Not UTF-8, so only their ASCII could match: {names}]"
    return result


def _compile(pattern: str) -> _Matcher:
    # Python's `re` can take exponential time, and cannot be interrupted. Pydantic carries
    # Rust's engine, which takes linear time.
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        schema = core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")
        return SchemaValidator(schema).isinstance_python
    except (SchemaError, UnicodeError) as error:
        reason = str(error).strip().rpartition("rror: ")[2]
        raise ToolError(
            f"The pattern is not valid: {reason}. To match punctuation, put a backslash before it."
        ) from None


def _under(state: WorkspaceState, path: str, glob: str | None) -> Iterator[tuple[str, Entry]]:
    """The files at or below a path. A glob may match the whole path, the rest of it or the name."""
    found = state.resolve(path)
    folder = state.tree.folder(found)
    if folder is None:
        yield found, state.entry(found)
        return
    prefix = f"{found}/" if found else ""
    globs = _spellings(glob) if glob else None
    for name, entry in folder.items(prefix):
        subjects = (name, name[len(prefix) :], name.rpartition("/")[2])
        if globs is None or any(fnmatchcase(s, g) for g in globs for s in subjects):
            yield name, entry


def _spellings(glob: str) -> set[str]:
    """The patterns for `fnmatch`, which knows no `{a,b}`, nor that `**/` may match nothing."""
    glob = glob.removeprefix("./")
    head, _, rest = glob.partition("{")
    options, closed, tail = rest.partition("}")
    globs = {glob, *(head + option + tail for option in options.split(",") if closed)}
    return globs | {each.replace("**/", "") for each in globs}


def _overview(folder: Tree, path: str) -> str:
    """A note of how many files a folder has, and each folder in it."""
    sizes = []
    for name, child in sorted(folder.names().items()):
        if isinstance(child, Tree):
            shown_path = f"{path}/{name}/".lstrip("/")
            sizes.append(f"{quote(shown_path)} ({child.count:,})")
    inside = f" Folders: {', '.join(sizes)[:3_000]}" if sizes else ""
    return f"[{folder.count:,} files.{inside}]"


def _row(name: str, entry: Entry) -> str:
    link = f" -> {quote(unraw(entry.blob.read()))}" if entry.mode == "link" else ""
    conflict = f"  [{entry.conflict.kind} conflict]" if entry.conflict else ""
    return quote(name) + link + conflict


def _page(rows: Iterator[str], offset: int, nothing: str) -> str:
    if offset < 0:
        raise ToolError("offset cannot be negative.")
    page: list[str] = []
    size = 0
    for index, row in enumerate(rows):
        if len(page) == _ROWS or size > PAGE - 4_000:
            page.append(f"[There are more. Go on with offset={index}, or narrow the search.]")
            break
        if index >= offset:
            page.append(row)
            size += len(row) + 1
    return "\n".join(page) or nothing
