"""A run's feed as server-sent events. An event's id is its row's place in the journal."""

from __future__ import annotations

from functools import partial

from anabranch._bridge import in_thread
from anabranch._run.events import Event
from anabranch._run.summary import Summary
from anabranch._serve.feed import FinishedCall, SettledItem, Update
from anabranch._serve.relay import is_for_users
from anabranch._serve.visitor import Visitor
from anabranch._web import bodies
from anabranch._web.streams import frame


async def frame_of(caller: Visitor, update: Update) -> str:
    """Empty for what the caller may not see. A call's record holds all that was internal."""
    is_operator = caller.user is None
    if isinstance(update, Summary):
        return frame(await in_thread(partial(bodies.describe, caller, update)), "status")
    if isinstance(update, FinishedCall):
        return frame(_call(update), "call", update.place) if is_operator else ""
    if isinstance(update, SettledItem):
        by = update.by if caller.user is None or update.by == caller.user.id else None
        return frame({"id": update.id, "action": update.action, "by": by}, "settled", update.place)
    is_private = update.type == "progress" and update.name in caller.private
    if not is_operator and (is_private or not is_for_users(update)):
        return ""
    piece = _piece(update)
    if update.type == "retry" and not is_operator:
        piece["text"] = ""  # a provider's error, or a check's objection
    return frame(piece, update.type)


def _piece(event: Event) -> dict[str, object]:
    piece: dict[str, object] = {"agent": event.agent, "scope": event.scope, "text": event.text}
    if event.name:
        piece["name"] = event.name
    if event.internal:
        piece["internal"] = True
    return piece


def _call(call: FinishedCall) -> dict[str, object]:
    return {
        "id": call.id,
        "kind": call.kind,
        "name": call.name,
        "agent": call.agent,
        "scope": call.scope,
        "text": call.text,
        "calls": [{"tool": asked.name, "args": asked.arguments} for asked in call.calls],
        "error": call.error,
        "started": call.started,
        "seconds": call.seconds,
        "usage": call.usage,
    }
