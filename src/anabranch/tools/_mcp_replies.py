"""What passes between a connection and a tool's call, in types that need no SDK."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import msgspec

from anabranch._session.attachment import File
from anabranch.errors import ToolError

Response: TypeAlias = dict[str, Any]
"""To a form: its `action`, and any `content`."""

LIST_RESOURCES = "list_resources"
READ_RESOURCE = "read_resource"


class Form(msgspec.Struct, frozen=True):
    """One thing that a server asks of a person: to fill in `schema`, or to visit `url`."""

    message: str
    schema: dict[str, Any] = {}
    url: str = ""


class Bookmark(msgspec.Struct, frozen=True):
    """By which a server goes on with a call that it has stopped to ask."""

    state: str | None = None
    """The server's own, from protocol 2026-07-28 on."""
    held: str | None = None
    """Names a call that one connection keeps open, in the older protocols."""


class Request(NamedTuple):
    name: str
    args: dict[str, Any]
    is_for_resources: bool = False
    """Whether `name` is one of our two tools for resources, and none of the server's."""
    bookmark: Bookmark = Bookmark()
    responses: dict[str, Response] | None = None


class CallResult(NamedTuple):
    text: str
    files: tuple[File, ...] = ()
    failed: bool = False
    tools_changed: bool = False


class InputNeeded(NamedTuple):
    forms: dict[str, Form]
    bookmark: Bookmark


Reply: TypeAlias = CallResult | InputNeeded


class Forgotten(ToolError):
    """The server no longer knows the call that a bookmark stands for."""
