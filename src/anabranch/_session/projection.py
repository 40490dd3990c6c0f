"""The one pure function from a Session and an agent to the messages that a model is sent.

It is a fold over the conversation, and nodes remember its state. So a step costs what it adds,
appending never changes earlier messages, and branches share the messages before their fork.
"""

from __future__ import annotations

from hashlib import sha256
from typing import NamedTuple

import msgspec

from anabranch._session import graph, rendering
from anabranch._session.attachment import file_key
from anabranch._session.chunk import ChunkData
from anabranch._session.graph import Node, PlacedChunk
from anabranch._session.message import Message, ToolCall

LARGE = 500
"""Text of this many characters is sent once, however often it repeats."""
MASKABLE = 200
"""Shorter tool output costs little more than a reference to it."""
_WORK = frozenset({"tool_call", "tool_result", "feedback"})


class Cut(NamedTuple):
    """What a view hides from one call. Positions count the conversation's entries."""

    answers: bool = False
    """Other agents' tool calls and results."""
    masked: int = 0
    """Tool output before this position is replaced by a reference."""
    dropped: int = 0
    """Entries before this position are left out, but for the first."""


class Audience(NamedTuple):
    """Whom a projection is for."""

    agent: str
    head: bytes
    """A digest of the instructions and tools, which come before every message."""
    cut: Cut = Cut()


def is_own(entry: PlacedChunk, agent: str) -> bool:
    chunk = entry.chunk
    return not entry.block and (chunk.detail.imported or chunk.author == agent)


def hiding(entry: PlacedChunk, position: int, agent: str, cut: Cut) -> str | None:
    """How this entry is kept from the agent, if it is."""
    chunk = entry.chunk
    if 0 < position < cut.dropped:
        return "dropped"
    # A `tool.call` step is the workflow's doing, so its result is meant for later agents.
    is_step = chunk.kind == "tool_result" and chunk.detail.index is None
    if cut.answers and chunk.kind in _WORK and not is_step and not is_own(entry, agent):
        return "dropped"
    if position < cut.masked and chunk.kind == "tool_result" and len(chunk.text) >= MASKABLE:
        return "masked"
    return "clipped" if rendering.is_clipped(chunk) else None


def _digest(message: Message) -> bytes:
    files = [file_key(file) for file in message.files]
    fields = message.role, message.text, files, message.calls, message.reasoning, message.failed
    return sha256(msgspec.msgpack.encode(fields)).digest()


class Prompt(msgspec.Struct, eq=False):
    """The state of the fold. Copies share their lists, which are chains of pairs."""

    reader: Audience
    digest: bytes
    """Covers the head and every message."""
    chain: tuple[object, Message] | None = None
    large: tuple[object, str] | None = None
    hashes: set[int] = set()
    """Of the large texts of this fold and its copies, so that a new one is not looked for."""
    length: int = 0
    position: int = 0
    calls: int = 0
    open: tuple[tuple[int, ToolCall], ...] = ()
    has_references: bool = False
    shared: int = 0
    shared_digest: bytes = b""
    first_digest: bytes = b""

    def messages(self) -> list[Message]:
        messages, link = [], self.chain
        while link:
            link, message = link  # type: ignore[assignment]
            messages.append(message)
        messages.reverse()
        return messages

    def _push(self, message: Message, digest: bytes | None = None) -> None:
        self.chain = self.chain, message
        self.digest = sha256(self.digest + (digest or _digest(message))).digest()
        self.first_digest = self.first_digest or self.digest
        self.length += 1

    def _close_calls(self, before: float = float("inf")) -> None:
        while self.open and self.open[0][0] < before:
            self._push(Message("tool", rendering.INTERRUPTED, call=self.open[0][1], failed=True))
            self.open = self.open[1:]

    def _yield_turn(self) -> None:
        """Makes it the assistant's turn to speak."""
        self._close_calls()
        if self.chain is None or self.chain[1].role == "assistant":
            self._push(Message("user", rendering.CONTINUE))

    def _text(self, chunk: ChunkData, hidden: str | None, may_refer: bool) -> str:
        text = chunk.text
        if hidden:
            self.has_references = True
            return rendering.masked(chunk) if hidden == "masked" else rendering.clipped(chunk)
        if len(text) >= LARGE:
            link = self.large if hash(text) in self.hashes else None
            while link and link[1] != text:
                link = link[0]  # type: ignore[assignment]
            if link is None:
                self.large = self.large, text
                self.hashes.add(hash(text))
            elif may_refer:
                return rendering.repeated(chunk)
        return text

    def _add(self, entry: PlacedChunk) -> None:
        chunk, detail = entry.chunk, entry.chunk.detail
        agent, _, cut = self.reader
        hidden = hiding(entry, self.position, agent, cut)
        self.position += 1
        if hidden == "dropped":
            if self.position == cut.dropped:
                self._close_calls()
                self._push(Message("user", rendering.dropped(cut.dropped - 1)))
            return
        own = is_own(entry, agent)
        if own and chunk.kind in ("answer", "tool_call"):
            self._add_own_turn(chunk)
            return
        # Asking the same thing again is meant, so the user's own turns are never shortened.
        text = self._text(chunk, hidden, bool(entry.block) or chunk.kind != "message")
        if own and detail.index is not None and any(i == detail.index for i, _ in self.open):
            self._close_calls(before=detail.index)
            call, self.open = self.open[0][1], self.open[1:]
            text = text if text.strip() else "(no output)"
            self._push(Message("tool", text, chunk.files, call=call, failed=detail.failed))
            return
        self._close_calls()
        if own and chunk.kind == "feedback":
            self._push(Message("user", text))
            return
        # Every agent but its author sees the same message, so the chunk keeps it.
        cached = chunk.rendered
        if cached is None or cached[:2] != (entry.block, text):
            message = Message("user", rendering.attributed(chunk, text, entry.block), chunk.files)
            cached = chunk.rendered = entry.block, text, message, _digest(message)
        self._push(*cached[2:])

    def _add_own_turn(self, chunk: ChunkData) -> None:
        self._yield_turn()
        detail = chunk.detail
        calls = [rendering.wire_call(c, self.calls + i) for i, c in enumerate(detail.calls)]
        unchanged = detail.reasoning is not None and detail.prefix == self.prefix()
        text = chunk.text if chunk.text.strip() else "" if calls else "(no answer)"
        reasoning = detail.reasoning if unchanged else None
        self._push(Message("assistant", text, calls=tuple(calls), reasoning=reasoning))
        self.calls += len(calls)
        self.open = tuple(enumerate(calls))

    def prefix(self) -> str:
        """Names everything so far, for reasoning that is valid only after exactly this."""
        return self.digest[:12].hex()


def project(session: Node, reader: Audience) -> Prompt:
    """The finished prompt: every call has a result, and it ends on a turn to answer."""
    unread: list[Node] = []
    node: Node | None = session
    while node is not None and (node.prompt is None or node.prompt.reader != reader):
        unread.append(node)
        node = graph.before(node)
    prompt: Prompt = Prompt(reader, reader.head) if node is None else node.prompt.__copy__()
    for node in reversed(unread):
        if _branches_off(node):
            prompt.shared, prompt.shared_digest = prompt.length, prompt.digest
        for entry in graph.added(node):
            prompt._add(entry)
        if node.step.op == "merge" and node.tree.conflicts:
            prompt._close_calls()
            prompt._push(Message("user", rendering.conflicts(node.tree.conflicts)))
        # A node remembers one reader. The tip and a fork's parent are where this one comes back.
        if node.prompt is None or node is session or node is _fork_point(session):
            node.prompt = prompt.__copy__()  # type: ignore[attr-defined]
    prompt._yield_turn()
    return prompt


def _branches_off(node: Node) -> bool:
    """Whether other requests are likely to start with all that comes before this node."""
    # A fan-out labels every branch, also over Sessions that parted earlier or share nothing.
    by_hand = node.step.op == "fork" and not node.branch.endswith("]")
    return by_hand or (bool(node.parents) and node.parents[0].uses > 1)


def _fork_point(session: Node) -> Node | None:
    return session.parents[0] if session.step.op in ("fork", "say") else None
