"""The requests that we make of a server, and what their results mean."""

from __future__ import annotations

import base64
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import mcp_types as types
import msgspec
from mcp import Client
from mcp.shared.exceptions import MCPError

from anabranch._session.attachment import File
from anabranch.errors import ToolError
from anabranch.tools._mcp_replies import (
    LIST_RESOURCES,
    READ_RESOURCE,
    Bookmark,
    CallResult,
    Forgotten,
    Form,
    InputNeeded,
    Reply,
    Request,
)

Page = TypeVar("Page", bound=types.PaginatedResult)

MAX_PAGES = 200

# They are journalled with the server's own tools, so better wording breaks no record.
_RESOURCE_TOOLS = [
    (
        LIST_RESOURCES,
        "Lists the documents and data that this server holds, each with its URI.",
        {"type": "object", "additionalProperties": False},
    ),
    (
        READ_RESOURCE,
        "Reads a resource by its URI: one that is listed or linked, or a template filled in.",
        {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]},
    ),
]


async def listing_of(client: Client) -> tuple[dict[str, object], float]:
    """All that the server offers an agent, and for how many seconds it says that this holds."""
    tools: dict[str, object] = {}
    lifetimes = []
    if client.server_capabilities.tools is not None:
        async for page in _pages(client.list_tools):
            lifetimes.append(page.ttl_ms / 1000)
            for tool in page.tools:
                tools[tool.name] = tool.name, tool.description or "", tool.input_schema
    listing: dict[str, object] = {
        "server": client.server_info.name if client.server_info else "",
        # Another order would be another prompt, for a rerun and for a provider's cache.
        "tools": [tools[name] for name in sorted(tools)],
    }
    if client.instructions:
        listing["instructions"] = client.instructions
    # Many a server declares resources and has none. One that cannot list them still has tools.
    with suppress(MCPError):
        async for _ in _resources(client):
            listing["resources"] = [tool for tool in _RESOURCE_TOOLS if tool[0] not in tools]
            break
    return listing, min(lifetimes, default=0)


async def _pages(fetch: Callable[..., Awaitable[Page]]) -> AsyncIterator[Page]:
    cursor: str | None = None
    seen: set[str | None] = set()
    while cursor not in seen:
        if len(seen) >= MAX_PAGES:
            raise ToolError(f"its list has more than {MAX_PAGES} pages.")
        seen.add(cursor)
        page = await fetch(cursor=cursor)
        yield page
        cursor = page.next_cursor or None


async def _resources(client: Client) -> AsyncIterator[str]:
    """A line for each resource and each template."""

    def line(uri: str, item: types.Resource | types.ResourceTemplate) -> str:
        return " | ".join(filter(None, (uri, item.title or item.name, item.description)))

    if client.server_capabilities.resources is None:
        return
    async for page in _pages(client.list_resources):
        for resource in page.resources:
            yield line(str(resource.uri), resource)
    try:
        async for templates in _pages(client.list_resource_templates):
            for template in templates.resource_templates:
                yield line(template.uri_template, template)
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise


async def send(client: Client, request: Request) -> Reply:
    """One round of a call."""
    if request.is_for_resources and request.name == LIST_RESOURCES:
        return CallResult("\n".join([line async for line in _resources(client)]) or "None.")
    try:
        result = await _result_of(client, request)
    except MCPError as error:
        if error.code == types.INVALID_PARAMS and request.bookmark.state is not None:
            raise Forgotten(error.message) from None
        if error.code != types.URL_ELICITATION_REQUIRED:
            raise
        pages = types.ElicitationRequiredErrorData.model_validate(error.data).elicitations
        return InputNeeded({str(i): form_of(page) for i, page in enumerate(pages)}, Bookmark())
    if isinstance(result, types.InputRequiredResult):
        return _input_needed(result)
    if isinstance(result, types.ReadResourceResult):
        return _read(result.contents)
    return _read(result.content, result.structured_content)._replace(failed=bool(result.is_error))


async def _result_of(
    client: Client, request: Request
) -> types.CallToolResult | types.ReadResourceResult | types.InputRequiredResult:
    responses: types.InputResponses = {
        key: types.ElicitResult(**response) for key, response in (request.responses or {}).items()
    }
    state = request.bookmark.state
    if request.is_for_resources:
        return await client.session.read_resource(
            request.args["uri"],
            input_responses=responses or None,
            request_state=state,
            allow_input_required=True,
        )

    async def call() -> types.CallToolResult | types.InputRequiredResult:
        return await client.session.call_tool(
            request.name,
            request.args,
            input_responses=responses or None,
            request_state=state,
            allow_input_required=True,
        )

    try:
        return await call()
    except MCPError as error:
        if error.code != types.HEADER_MISMATCH:
            raise
    # It was refused unread. The SDK learns from the list which arguments go in headers too.
    await listing_of(client)
    return await call()


def _input_needed(result: types.InputRequiredResult) -> InputNeeded:
    forms = {}
    for key, asked in (result.input_requests or {}).items():
        if not isinstance(asked, types.ElicitRequest):
            raise ToolError(f"it asks for {asked.method}, which is not supported.")
        forms[key] = form_of(asked.params)
    return InputNeeded(forms, Bookmark(state=result.request_state))


def form_of(asked: types.ElicitRequestParams) -> Form:
    if isinstance(asked, types.ElicitRequestURLParams):
        return Form(asked.message, url=asked.url)
    return Form(asked.message, asked.requested_schema)


def _read(blocks: Iterable[Any], structured: object = None) -> CallResult:
    texts: list[str] = []
    files: list[File] = []
    for block in blocks:
        part = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(part, types.TextContent | types.TextResourceContents):
            texts.append(part.text)
        elif isinstance(part, types.ResourceLink):
            texts.append(f"{part.name}: {part.uri}")
        else:
            data = part.blob if isinstance(part, types.BlobResourceContents) else part.data
            name = f"attachment-{len(files) + 1}"
            files.append(File(base64.b64decode(data), media_type=part.mime_type, name=name))
    if not any(texts) and structured is not None:
        texts = [msgspec.json.encode(structured).decode()]
    texts += [f"{file.name} is attached." for file in files]
    return CallResult("\n".join(texts), tuple(files))


async def allow_missing_content(message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    """The SDK's middleware. Servers leave `content` out beside `structuredContent`."""
    result = await call_next(message)
    if message.method == "tools/call" and "structuredContent" in result:
        return {"content": [], **result}
    return result
