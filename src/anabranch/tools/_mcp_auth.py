"""Signing in to a server. The SDK does all of OAuth, and its tokens go in no store of runs."""

from __future__ import annotations

import os

import httpx2

from anabranch._files.ledger import state_folder
from anabranch._secrets import hide_in_headers
from anabranch.errors import UsageError

SIGN_IN_SECONDS = 300
"""How long the SDK waits for a person at the browser."""


def auth_of(given: object) -> httpx2.Auth | None:
    if given == "oauth":
        from mcp.client.oauth import BrowserAuth, FileOAuthStore

        store = FileOAuthStore(os.path.join(state_folder(), "oauth"), encryption_key=None)
        return BrowserAuth("Anabranch", store=store)
    if not isinstance(given, httpx2.Auth | None):
        raise UsageError(
            'An MCP server\'s auth is "oauth", or one of the classes of mcp.client.oauth, '
            f"not a {type(given).__name__}."
        )
    return given


async def hide_token(request: httpx2.Request) -> None:
    """Before a token is first sent, so before a server can repeat it in a result or an error."""
    hide_in_headers({"Authorization": request.headers.get("Authorization", "")})
