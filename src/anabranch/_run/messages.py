"""`message` events: what a workflow's own code says, as in `session.say(text, author="desk")`.

Saying is no effect, and a Session knows nothing of runs. So such turns are found when the code
hands a Session on, by calling something with it or by returning it.
"""

from __future__ import annotations

from anabranch._run.scope import Scope
from anabranch._secrets import scrub
from anabranch._session.chunk import ChunkData
from anabranch._session.session import Session, node_of

_PROMPTING_AUTHORS = ("user", "system")


def announce_messages(scope: Scope, session: Session) -> None:
    """Emits the turns that were said since the last effect, each once in a pass."""
    context = scope.context
    if not context.announcer.listeners:
        return
    node = node_of(session)
    if not context.announced:  # the run's input, whose turns are no news
        context.announced.add(node.id)
    said: list[ChunkData] = []
    while node.parents and not node.step.receipt and node.id not in context.announced:
        context.announced.add(node.id)
        if node.step.op == "say":
            said += node.step.chunks
        node = node.parents[0]
    for chunk in reversed(said):
        is_speech = chunk.kind in ("message", "answer")  # `from_messages` adds tool calls too
        if is_speech and chunk.author not in _PROMPTING_AUTHORS:
            text = scrub(chunk.text)
            scope.emit("message", name=chunk.author, text=text, replayed=context.is_retracing)
