"""Who may ask, and what a browser may do with the answer."""

from __future__ import annotations

import hmac
import re
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anabranch._web.replies import problem

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
STATIC = "/static/"
"""The page's code holds no data, and a browser asks for it without the token."""

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class Guard:
    """Middleware that refuses a request with no token, for another host, or from another origin.

    There is no cookie: every server on a host would be sent it, whatever its port.

    Args:
        tokens: Any of these is taken, as a bearer token or, in a GET, as `?token=`.
        hosts: The names that a `Host` header may have; None for any.
        max_body: The most bytes in a request's body.
    """

    def __init__(
        self, app: ASGIApp, tokens: Collection[str], hosts: Collection[str] | None, max_body: int
    ) -> None:
        self._app = app
        self._hosts = hosts
        self._max_body = max_body
        self._tokens = [token.encode() for token in tokens if token]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        size = 0

        async def limited() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._max_body:
                raise HTTPException(413, f"A request has at most {self._max_body:,} bytes.")
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(scope, Headers(scope=scope))
        responder = self._app if refusal is None else problem(*refusal)
        await responder(scope, limited, marked)

    def _refusal(self, scope: Scope, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "").lower()
        # A hostile page can point its own name at this address, and is then of the same origin.
        if self._hosts is not None and re.sub(r":\d+$", "", host) not in self._hosts:
            return 403, "This server does not answer to that host name."
        if _is_from_elsewhere(headers, host):
            return 403, "Requests from another origin are refused."
        if scope["path"].startswith(STATIC) or self._has_token(scope, headers):
            return None
        return 401, "The token is missing or wrong. Use the whole address that the server printed."

    def _has_token(self, scope: Scope, headers: Headers) -> bool:
        kind, _, given = headers.get("authorization", "").partition(" ")
        if kind.lower() != "bearer":
            query = QueryParams(scope["query_string"] if scope["method"] == "GET" else b"")
            given = query.get("token", "")
        return any(hmac.compare_digest(given.strip().encode(), one) for one in self._tokens)


def _is_from_elsewhere(headers: Headers, host: str) -> bool:
    """A link on another site may lead here, but its scripts may not ask."""
    origin = headers.get("origin")
    own_origins = f"http://{host}", f"https://{host}"
    if origin is not None and origin.lower() not in own_origins:
        return True
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    follows_a_link = headers.get("sec-fetch-mode") == "navigate"
    return is_foreign and not follows_a_link
