"""Limits on what an agent sees. Whatever a view hides stays in the Session."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from anabranch._session import graph, rendering
from anabranch._session.chunk import ChunkData
from anabranch._session.projection import MASKABLE, Cut, hiding
from anabranch._session.session import Session, node_of
from anabranch.errors import UsageError

_CHARACTERS_PER_TOKEN = 4
_PER_TURN = 8
_PER_FILE = 1000
_PER_REFERENCE = 25


def estimate(chunk: ChunkData) -> int:
    """Roughly the tokens of a chunk. It counts bytes, so that other scripts count for more."""
    text = chunk.text[: rendering.MAX_OUTPUT] if chunk.kind == "tool_result" else chunk.text
    size = len(text) if text.isascii() else len(text.encode())
    size += sum(len(call.name) + len(call.arguments) for call in chunk.detail.calls)
    return size // _CHARACTERS_PER_TOKEN + _PER_TURN + _PER_FILE * len(chunk.files)


@dataclass(frozen=True, kw_only=True)
class View:
    """What an agent sees of the conversation.

    Args:
        max_tokens: An estimated budget for the conversation. Past it, old tool output is replaced
            by references that the agent can expand; if that is not enough, old turns are left out.
            The first turn and the latest are always shown.
        others: `"answers"` hides other agents' tool calls and results.
    """

    max_tokens: int | None = None
    others: Literal["all", "answers"] = "all"

    def __post_init__(self) -> None:
        if self.others not in ("all", "answers"):
            raise UsageError(f'A view\'s others is "all" or "answers", not {self.others!r}.')
        limit = self.max_tokens
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise UsageError(f"A view's max_tokens is a whole number above zero, not {limit!r}.")


def choose_cut(
    session: Session, agent: str, answers: bool, budget: int | None, *, tight: bool = False
) -> tuple[Cut, int]:
    """What to hide, and the estimate of what is left. `tight` masks even the latest output.

    The cut moves only when the budget is passed, and then far enough to free half of it. So it is
    a function of the history that holds for many steps, and the prompt cache keeps hitting.
    """
    plain = Cut(answers)
    entries = graph.conversation(node_of(session))
    fold = _Fold(entries)
    for position, entry in enumerate(entries):
        is_shown = hiding(entry, position, agent, plain) != "dropped"
        fold.add(estimate(entry.chunk) if is_shown else 0)
        if budget is None or fold.total <= budget:
            continue
        fold.mask(budget // 2, before=position + 1 if tight else fold.latest_turn)
        earlier_turns = fold.total - sum(fold.sizes[fold.latest_turn :])
        if earlier_turns > budget * 3 // 4 or (tight and fold.total > budget):
            fold.drop(budget // 2)
    return Cut(answers, fold.masked, fold.dropped if fold.dropped > 1 else 0), fold.total


class _Fold:
    """The estimated sizes of a conversation's entries so far, and how far it has been cut."""

    def __init__(self, entries: Sequence[graph.PlacedChunk]) -> None:
        self._entries = entries
        self.sizes: list[int] = []
        self.total = 0
        self.latest_turn = 0
        self.masked = 0
        self.dropped = 1  # the first entry always stays

    def add(self, size: int) -> None:
        if not self._answers_a_call(len(self.sizes)):
            self.latest_turn = len(self.sizes)
        self.sizes.append(size)
        self.total += size

    def mask(self, target: int, before: int) -> None:
        while self.total > target and self.masked < before:
            chunk = self._entries[self.masked].chunk
            is_long_output = chunk.kind == "tool_result" and len(chunk.text) >= MASKABLE
            if is_long_output and self.sizes[self.masked]:
                self._resize(self.masked, _PER_REFERENCE)
            self.masked += 1

    def drop(self, target: int) -> None:
        """It stops only at the start of a turn, so that no result loses its call."""
        while self.dropped < self.latest_turn:
            if self.total <= target and not self._answers_a_call(self.dropped):
                return
            self._resize(self.dropped, 0)
            self.dropped += 1

    def _answers_a_call(self, position: int) -> bool:
        return self._entries[position].chunk.detail.index is not None

    def _resize(self, position: int, size: int) -> None:
        self.total += size - self.sizes[position]
        self.sizes[position] = size
