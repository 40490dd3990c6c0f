"""Models, and what a third party needs to add a back end for one."""

from anabranch._session.message import Citation, HostedCall, Message, Reasoning, ToolCall
from anabranch.models._model import Model
from anabranch.models._protocol import Backend, Emit, Reply, Request, ToolSpec, Transient

__all__ = [
    "Backend",
    "Citation",
    "Emit",
    "HostedCall",
    "Message",
    "Model",
    "Reasoning",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "Transient",
]
