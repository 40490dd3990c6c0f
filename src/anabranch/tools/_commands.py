"""Tools that run something in the Session's sandbox."""

from __future__ import annotations

from anabranch._flow.tools.tool import ToolContext, tool
from anabranch.sandboxes import CommandResult, repeatable

_PYTHON = "if command -v python >/dev/null; then exec python -; else exec python3 -; fi"


@tool(repeatable=repeatable)
async def shell(ctx: ToolContext, command: str, timeout: float | None = None) -> CommandResult:
    """Run a shell command in the workspace. Changed files are kept; background processes are not.

    Args:
        command: The command. Each starts afresh in the workspace's top folder, with no input.
        timeout: Seconds after which it is stopped.
    """
    return await ctx.workspace.arun(command, timeout=timeout)


@tool(repeatable=repeatable)
async def python(ctx: ToolContext, code: str, timeout: float | None = None) -> CommandResult:
    """Run Python code in the workspace. Changed files are kept; variables are not.

    Args:
        code: A whole program. Print what you want to see.
        timeout: Seconds after which it is stopped.
    """
    return await ctx.workspace.arun(_PYTHON, timeout=timeout, stdin=code)
