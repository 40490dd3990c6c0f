"""An attachment that does not fit the model's context window.

It stays in the Session, and a view never hides the first turn or the latest, so it would fail every
later request too. The window's size is not known here. But a file that overflows it alone must be
most of the request, so after an overflow such a file is sent by its name.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from anabranch._session.attachment import File, blob_of
from anabranch._session.message import Message
from anabranch.models._protocol import Request

_IMAGE_BYTES = 4000
"""The text that costs as many tokens as an image, which providers scale down."""
_TIMES_THE_HISTORY = 4


def culprit(request: Request, *, has_view: bool) -> File | None:
    """The file that outweighs the rest of the request. A view first gets to cut a long history."""
    messages = request.messages
    file = max((file for message in messages for file in message.files), key=_size, default=None)
    if file is None:
        return None
    rest = len(request.instructions) + _size_without(file, messages)
    rest += sum(len(tool.description) + len(str(tool.parameters)) for tool in request.tools)
    history = _size_without(file, messages[1:-1]) if has_view else 0
    return file if _size(file) > max(rest, history * _TIMES_THE_HISTORY) else None


def without(request: Request, files: Collection[File]) -> Request:
    """The request with a note in place of each of these files."""
    if not files:
        return request
    return replace(request, messages=[_noted(message, files) for message in request.messages])


def _noted(message: Message, files: Collection[File]) -> Message:
    notes = [
        f"(Attached file {file.name!r} is too large for your context window, and is not shown.)"
        for file in message.files
        if file in files
    ]
    if not notes:
        return message
    text = "\n\n".join(filter(None, [message.text, *notes]))
    kept = tuple(file for file in message.files if file not in files)
    return replace(message, text=text, files=kept, wire={})


def _size(file: File) -> int:
    is_picture = file.media_type.startswith("image/") and file.media_type != "image/svg+xml"
    return _IMAGE_BYTES if is_picture else blob_of(file).size


def _size_without(file: File, messages: Iterable[Message]) -> int:
    size = 0
    for message in messages:
        size += len(message.text) + sum(len(call.arguments) for call in message.calls)
        size += sum(_size(other) for other in message.files if other != file)
    return size
