"""The built-in tools as edition 1 described them. Stored runs depend on every word here."""

from __future__ import annotations

from anabranch._flow.tools.forms import edition_1_schema_of
from anabranch._flow.tools.tool import ToolContext
from anabranch.sandboxes import CommandResult
from anabranch.tools import _commands, _find, _text


@edition_1_schema_of(_text.read_file)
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
    raise NotImplementedError


@edition_1_schema_of(_text.edit_file)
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
    raise NotImplementedError


@edition_1_schema_of(_find.list_files)
def list_files(ctx: ToolContext, path: str = ".", glob: str | None = None, offset: int = 0) -> str:
    """List the files under a folder, and any that a merge left in conflict.

    Args:
        path: A folder, relative to the workspace.
        glob: Only files that match, such as "*.py" or "src/**/test_*".
        offset: How many to skip, to go on with a long list.
    """
    raise NotImplementedError


@edition_1_schema_of(_find.search_files)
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
    raise NotImplementedError


@edition_1_schema_of(_commands.shell)
async def shell(ctx: ToolContext, command: str, timeout: float | None = None) -> CommandResult:
    """Run a shell command in the workspace. Changed files are kept; background processes are not.

    Args:
        command: The command. Each starts afresh in the workspace's top folder, with no input.
        timeout: Seconds after which it is stopped.
    """
    raise NotImplementedError
