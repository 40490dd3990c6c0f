"""What a model is sent, in a form that belongs to no provider."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from anabranch._session.attachment import File


class ToolCall(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A model's request to run a tool.

    In a reply, `arguments` is the raw text that the model wrote and `id` is ignored. In a
    request, `arguments` is always a valid JSON object and `id` is ours: nine letters and digits,
    unique in the request.
    """

    name: str
    arguments: str = "{}"
    id: str = ""


class Reasoning(msgspec.Struct, frozen=True, array_like=True):
    """A model's reasoning: `text` for people, and opaque JSON `data` for its maker.

    `origin` names the endpoint and model. An adapter sends `data` back only to that origin.
    """

    text: str = ""
    origin: str = ""
    data: Any = None


class Citation(msgspec.Struct, frozen=True):
    """A source that a model's turn rests on. An uploaded file has only a `title`."""

    url: str = ""
    title: str = ""


class HostedCall(msgspec.Struct, frozen=True):
    """A call of a tool that the provider ran itself, such as a web search."""

    name: str
    arguments: str = "{}"
    result: str = ""
    failed: bool = False


class Message(msgspec.Struct, eq=False):
    """One turn of a request. Requests share these objects, so never change one.

    Every call is followed at once by its `tool` message, in the calls' order. Turns of the same
    role may be neighbours, and only an assistant turn with calls has empty text.
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    files: tuple[File, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    reasoning: Reasoning | None = None
    """Present only while everything before this turn is as it was when the model wrote it."""
    call: ToolCall | None = None
    """In a `tool` message, the call that it answers."""
    failed: bool = False
    """In a `tool` message, whether the text is an error."""
    wire: dict[str, Any] = msgspec.field(default_factory=dict)
    """A cache for adapters, by a key of their choice, so that a turn is encoded once."""
