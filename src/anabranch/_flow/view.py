"""Limits on what an agent sees. Whatever a view hides stays in the Session."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from anabranch._session import graph, rendering
from anabranch._session.chunk import ChunkData
from anabranch._session.projection import MASKABLE, Cut, hiding
from anabranch._session.session import Session, node_of
from anabranch.errors import UsageError

_CHARACTERS_PER_TOKEN, _PER_TURN, _PER_FILE, _PER_REFERENCE = 4, 8, 1000, 25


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
    sizes: list[int] = []
    total = masked = latest = 0
    dropped = 1
    for position, entry in enumerate(entries):
        shown = hiding(entry, position, agent, plain) != "dropped"
        sizes.append(estimate(entry.chunk) if shown else 0)
        total += sizes[-1]
        latest = latest if entry.chunk.detail.index is not None else position
        if budget is None or total <= budget:
            continue
        while total > budget // 2 and masked < (position + 1 if tight else latest):
            chunk = entries[masked].chunk
            if chunk.kind == "tool_result" and len(chunk.text) >= MASKABLE and sizes[masked]:
                total -= sizes[masked] - _PER_REFERENCE
                sizes[masked] = _PER_REFERENCE
            masked += 1
        if total - sum(sizes[latest:]) > budget * 3 // 4 or (tight and total > budget):
            # It stops only at the start of a turn, so that no result loses its call.
            while dropped < latest and (
                total > budget // 2 or entries[dropped].chunk.detail.index is not None
            ):
                total -= sizes[dropped]
                sizes[dropped] = 0
                dropped += 1
    return Cut(answers, masked, dropped if dropped > 1 else 0), total
