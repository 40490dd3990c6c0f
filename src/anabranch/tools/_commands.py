"""Tools that run something in the Session's sandbox."""

from __future__ import annotations

from anabranch._flow.tools.forms import describes_sandbox_for
from anabranch._flow.tools.tool import ToolContext, tool
from anabranch._session.placement import Sandbox
from anabranch._text import one_line
from anabranch.sandboxes import CommandResult, repeatable
from anabranch.sandboxes._options import RUN_PYTHON, Limits, has_network

_PYTHON = RUN_PYTHON


@tool(repeatable=repeatable)
async def shell(
    ctx: ToolContext, command: str, timeout: float | None = None, background: bool = False
) -> CommandResult:
    """Run a shell command in the workspace. Changed files are kept.

    Args:
        command: The command. Each starts afresh in the workspace's top folder, with no input.
        timeout: Seconds after which it is stopped.
        background: Leave it running, as for a server. Any other process ends with its command.
    """
    return await ctx.workspace.arun(command, timeout=timeout, background=background)


@describes_sandbox_for(shell)
def _what_is_allowed(sandbox: Sandbox) -> str:
    """From the placement alone: a replay on another machine must come to the same words."""
    if sandbox.spec.endswith(":unconfined"):
        facts = ["Commands have the network, and the user's rights: stay in the workspace."]
    elif sandbox.network:
        facts = ["Commands are confined, and have the network, so you can install packages."]
    else:
        facts = ["Commands are confined, and have no network, so you cannot install packages."]
    if sandbox.setup:
        facts.append(f"`{one_line(sandbox.setup, 200)}` has been run already.")
    if sandbox.setup and not has_network(sandbox):
        facts.append("It does not run again if you change a manifest.")
    elif sandbox.setup and not sandbox.network:
        facts.append("It runs again if you change a manifest.")
    facts.append(f"The time limit is {sandbox.options.get('timeout', Limits().timeout)} seconds.")
    facts.append(
        "Put temporary files in $TMPDIR. They and ignored files last from call to call, but are "
        "not part of your result. Nor are git commits and stashes: leave your work in the files."
    )
    return " ".join(facts)


@tool(repeatable=repeatable)
async def python(ctx: ToolContext, code: str, timeout: float | None = None) -> CommandResult:
    """Run Python code in the workspace. Changed files are kept; variables are not.

    Args:
        code: A whole program. Print what you want to see.
        timeout: Seconds after which it is stopped.
    """
    return await ctx.workspace.arun(_PYTHON, timeout=timeout, stdin=code)
