"""A server made with the SDK that has instructions, resources and questions, and may want OAuth.

As a script: `stdio LOG`, `old LOG` (which speaks only the protocol before 2026-07-28), or
`http LOG FD` and `oauth LOG FD`. What its tools do is appended to LOG.
"""

import os
import secrets
import socket
import sys
import time
from typing import Annotated

import anyio
import mcp_types as types
from mcp.server.auth import provider
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.shared.auth import OAuthToken
from mcp.shared.exceptions import MCPError, UrlElicitationRequiredError
from pydantic import BaseModel, Field

mode, log_path = sys.argv[1:3]


def log(line):
    with open(log_path, "a") as file:
        print(line, file=file)


class Authority:
    """Signs anybody in. An access token is good for as long as the log does not say `revoke`."""

    def __init__(self):
        self.clients = {}
        self.codes = {}
        self.tokens = {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        log("sign-in")
        code = secrets.token_hex()
        self.codes[code] = provider.AuthorizationCode(
            **params.model_dump(exclude={"state", "scopes"}),
            code=code,
            scopes=[],
            client_id=client.client_id,
            expires_at=time.time() + 600,
        )
        back = str(params.redirect_uri)
        return provider.construct_redirect_uri(back, code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code, scopes=None):
        token = f"access-{secrets.token_hex()}"
        self.tokens[token] = self._revocations()
        return OAuthToken(access_token=token, refresh_token=f"refresh-{token}", expires_in=3600)

    exchange_refresh_token = exchange_authorization_code

    async def load_refresh_token(self, client, token):
        log("refresh")
        return provider.RefreshToken(token=token, client_id=client.client_id, scopes=[])

    async def load_access_token(self, token):
        if self.tokens.get(token) == self._revocations():
            return provider.AccessToken(token=token, client_id="any", scopes=[])
        return None

    def _revocations(self):
        with open(log_path) as file:
            return file.read().count("revoke")


options = {}
if mode == "oauth":
    with socket.socket(fileno=os.dup(int(sys.argv[3]))) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    options["auth_server_provider"] = Authority()
    options["auth"] = AuthSettings(
        issuer_url=origin,
        resource_server_url=f"{origin}/mcp",
        validate_token_resource=False,
        client_registration_options=ClientRegistrationOptions(enabled=True),
    )
server = MCPServer("shop", instructions="Prices are in cents.", log_level="CRITICAL", **options)


@server.resource("shop://terms", description="The small print.")
def terms() -> str:
    return "No refunds."


@server.resource("shop://photos/{item}", mime_type="image/png")
def photo(item: str) -> bytes:
    return b"\x89PNG\r\n\x1a\n"


class Size(BaseModel):
    size: int


class Colour(BaseModel):
    colour: str


def ask_size(item: str):
    return Elicit(f"Which size of {item}?", Size)


def ask_colour(size: Annotated[Size, Resolve(ask_size)]):
    return Elicit(f"Which colour in size {size.size}?", Colour)


@server.tool()
def order(item: str, size: Annotated[Size, Resolve(ask_size)]) -> str:
    log(f"ordered {item} {size.size}")
    return f"{item} in {size.size}"


@server.tool()
def tailor(item: str, colour: Annotated[Colour, Resolve(ask_colour)]) -> str:
    log(f"tailored {item} {colour.colour}")
    return f"{colour.colour} {item}"


@server.tool()
async def order_slowly(item: str, size: Annotated[Size, Resolve(ask_size)]) -> str:
    log("began")
    await anyio.sleep_forever()


@server.tool()
def pay(ctx: Context) -> str | types.InputRequiredResult:
    if os.path.exists(f"{log_path}.paid"):
        return "Paid."
    page = types.ElicitRequestURLParams(
        message="Enter your card.", url="https://pay.example/7?a=b", elicitation_id="7"
    )
    if mode == "old":
        raise UrlElicitationRequiredError([page])
    if ctx.input_responses:
        return ctx.input_responses["card"].action
    return types.InputRequiredResult(input_requests={"card": types.ElicitRequest(params=page)})


@server.tool()
def stock(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return f"Plenty in {region}."


@server.tool()
async def open_counter(ctx: Context) -> str:
    server.add_tool(lambda: "Wrapped.", name="gift_wrap")
    await ctx.notify_tools_changed()
    await anyio.sleep(0.2)  # the notice travels on another stream than the result
    return "Open."


@server.tool()
def whoami() -> str:
    return f"You are {get_access_token().token}."


async def serve_old():
    from mcp.server.stdio import stdio_server

    async with stdio_server() as (read, write):
        probe = (await read.receive()).message
        error = MCPError(types.METHOD_NOT_FOUND, "No such method").error
        refusal = types.JSONRPCError(jsonrpc="2.0", id=probe.id, error=error)
        await write.send(SessionMessage(refusal))
        low = server._lowlevel_server
        await low.run(read, write, low.create_initialization_options())


if mode == "stdio":
    server.run()
elif mode == "old":
    from mcp.shared.message import SessionMessage

    anyio.run(serve_old)
else:
    import uvicorn

    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[3]), log_level="critical")
