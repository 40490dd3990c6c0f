"""Finding files by name and by content.

To a model `*` stays within one folder, as it does for ripgrep. To a program it also matches `/`.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from anabranch._files.entry import Entry
from anabranch._files.limits import unraw
from anabranch._files.text import decode, lines_of, shown
from anabranch._files.tree import Tree
from anabranch._flow.tools.forms import answers_models_for
from anabranch._flow.tools.tool import ToolContext, tool
from anabranch.errors import ToolError
from anabranch.sandboxes._workspace import WorkspaceState, state_of
from anabranch.tools._advice import suggesting
from anabranch.tools._conflicts import remaining
from anabranch.tools._globs import Glob
from anabranch.tools._names import quote
from anabranch.tools._pages import PAGE

_ROWS = 300
_WIDTH = 300
_SECONDS = 30
_MAX_CONTEXT = 100
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")
_Matcher: TypeAlias = Callable[[str], bool]


@tool(repeatable=True)
def list_files(ctx: ToolContext, path: str = ".", glob: str | None = None, offset: int = 0) -> str:
    """List the files under a folder, and any that a merge left in conflict.

    Args:
        path: A folder, relative to the workspace.
        glob: Only files that match, such as "*.py" or "{src,lib}/**/*.ts, !*.test.ts".
        offset: How many to skip, to go on with a long list.
    """
    return _list(state_of(ctx.workspace), path, glob, offset, loose=True)


@answers_models_for(list_files)
def _list_for_a_model(
    ctx: ToolContext, path: str = ".", glob: str | None = None, offset: int = 0
) -> str:
    return _list(state_of(ctx.workspace), path, glob, offset, loose=False)


def _list(state: WorkspaceState, path: str, glob: str | None, offset: int, *, loose: bool) -> str:
    rows = (_row(name, entry) for name, entry in _under(state, path, glob, loose=loose))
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
    literal: bool = False,
    context: int = 0,
    files_only: bool = False,
) -> str:
    """Search the lines of text files. Gives path:line:text for each match.

    Args:
        pattern: A regular expression, as for ripgrep: no look-around or backreferences.
        path: A file or folder, relative to the workspace.
        glob: Only files that match, such as "*.py" or "!tests/**".
        ignore_case: Match either case.
        offset: How many rows to skip, to go on with a long list.
        literal: The pattern is plain text.
        context: How many lines to show before and after each match.
        files_only: Give only the paths of the files that match.
    """
    search = _Search(pattern, ignore_case, literal, context, files_only)
    return search.page(_under(state_of(ctx.workspace), path, glob, loose=True), offset)


@answers_models_for(search_files)
def _search_for_a_model(
    ctx: ToolContext,
    pattern: str,
    path: str = ".",
    glob: str | None = None,
    ignore_case: bool = False,
    offset: int = 0,
    literal: bool = False,
    context: int = 0,
    files_only: bool = False,
) -> str:
    search = _Search(pattern, ignore_case, literal, context, files_only)
    files = list(_under(state_of(ctx.workspace), path, glob, loose=False))
    if glob and not files:
        return "No file matches the glob, so nothing was searched."
    return search.page(files, offset)


class _Search:
    def __init__(
        self, pattern: str, ignore_case: bool, literal: bool, context: int, files_only: bool
    ) -> None:
        if not 0 <= context <= _MAX_CONTEXT:
            raise ToolError(f"context is a number of lines from 0 to {_MAX_CONTEXT}.")
        if literal:
            if "\n" in pattern:
                raise ToolError("Lines are searched one at a time. Give one line of the text.")
            pattern = _SPECIAL.sub(r"\\\g<0>", pattern)
        self._pattern = pattern
        self._context = context
        self._files_only = files_only
        self._matches = _compile(("(?i)" if ignore_case else "") + pattern)
        # Trying a whole file first is much faster. It is sound unless an anchor needs a line alone.
        anchored = any(anchor in pattern for anchor in ("\\A", "\\z", "(?-", "-m"))
        whole_file_flags = "(?im)" if ignore_case else "(?m)"
        self._may_match = None if anchored else _compile(whole_file_flags + pattern)
        self._undecoded: list[str] = []

    def page(self, files: Iterable[tuple[str, Entry]], offset: int) -> str:
        result = _page(self._rows(files), offset, "No matches.")
        if self._undecoded and not self._pattern.isascii():
            names = ", ".join(map(quote, self._undecoded[:10]))
            result += f"\n[Not UTF-8, so only their ASCII could match: {names}]"
        return result

    def _rows(self, files: Iterable[tuple[str, Entry]]) -> Iterator[str]:
        """As grep writes them: `-` in place of `:` in context, and `--` between its groups."""
        expected = None  # the file and index of the line that would continue the group
        for name, lines in self._candidates(files):
            if self._files_only:
                if any(map(self._matches, lines)):
                    yield quote(name)
                continue
            for index in self._shown(lines):
                if self._context and expected not in (None, (name, index)):
                    yield "--"
                expected = name, index + 1
                line = lines[index]
                mark = ":" if self._matches(line) else "-"
                cut = "..." if len(line) > _WIDTH else ""
                yield f"{quote(name)}{mark}{index + 1}{mark}{line[:_WIDTH]}{cut}"

    def _shown(self, lines: list[str]) -> Iterator[int]:
        """The index of each line that matches or is near one that does."""
        end = 0
        for index, line in enumerate(lines):
            if self._matches(line):
                start = max(index - self._context, end)
                end = min(index + self._context + 1, len(lines))
                yield from range(start, end)

    def _candidates(self, files: Iterable[tuple[str, Entry]]) -> Iterator[tuple[str, list[str]]]:
        """The text files that may have a match, each with its lines."""
        deadline = time.monotonic() + _SECONDS
        for name, entry in files:
            text = None if entry.mode == "link" else decode(entry.blob.read())
            if time.monotonic() > deadline:
                raise ToolError(f"The search took over {_SECONDS} s. Narrow its path or glob.")
            if text is None:
                continue
            if text.encoding is None:
                self._undecoded.append(name)
            content = shown(text.content).replace("\r\n", "\n")
            if self._may_match is None or self._may_match(content):
                yield name, lines_of(content)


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
            f"The pattern is not valid: {reason}. To match punctuation, put a backslash before it, "
            "or set literal."
        ) from None


def _under(
    state: WorkspaceState, path: str, glob: str | None, *, loose: bool
) -> Iterator[tuple[str, Entry]]:
    """The files at or below a path that a glob matches."""
    wanted = Glob(glob, loose=loose) if glob else None
    found = state.resolve(path)
    folder = state.tree.folder(found)
    if folder is None:
        with suggesting(state, path):
            entry = state.entry(found)
        yield found, entry
        return
    prefix = f"{found}/" if found else ""
    for name, entry in folder.items(prefix):
        if wanted is None or wanted.matches(name, prefix):
            yield name, entry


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
