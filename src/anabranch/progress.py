"""Shows on standard error what a run is doing."""

from __future__ import annotations

import sys
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from anabranch._run.events import Event
from anabranch._session.graph import MAIN
from anabranch._text import one_line

if TYPE_CHECKING:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

__all__ = ["Progress"]

_MAX_ROWS = 30
_TAIL = 60
_MARKS = {"running": "cyan", "done": "green", "failed": "red", "paused": "yellow", "stopped": "dim"}


@dataclass(eq=False)
class _Node:
    """One call of an agent or workflow. Its tokens include those of the calls below it."""

    label: str
    parent: _Node | None = None
    state: str = "running"
    doing: str = ""
    tokens: int = 0
    spoke: bool = False
    running: dict[str, _Node] = field(default_factory=dict)
    ended: deque[_Node] = field(default_factory=lambda: deque(maxlen=_MAX_ROWS))
    ended_count: int = 0


class Progress:
    """A live tree of the agents at work on a terminal, and plain lines anywhere else.

    ```python
    with Progress() as progress:
        ab.run(flow, session, on_event=progress)
    ```
    """

    def __init__(self) -> None:
        self._top = _Node("")
        self._nodes: dict[str, _Node] = {}
        self._lock = threading.Lock()
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True)
            if console.is_terminal and not console.is_dumb_terminal:
                self._live = Live(
                    console=console,
                    get_renderable=lambda: self._render(console),
                    refresh_per_second=5,
                    # What is printed to a pipe or a file must still arrive there.
                    redirect_stdout=sys.stdout.isatty(),
                )
                self._live.start()
        return self

    def __exit__(self, *details: object) -> None:
        if self._live is not None:
            self._live.stop()
        self._live = None
        self._top = _Node("")
        self._nodes = {}

    def __call__(self, event: Event) -> None:
        with self._lock:
            news = self._take(event)
        if news and self._live is None:
            who = event.agent if event.branch == MAIN else f"{event.agent} ({event.branch})"
            print(f"{one_line(who)}: {one_line(news, 200)}", file=sys.stderr, flush=True)

    def _nearest(self, event: Event) -> _Node:
        scope = event.scope
        while scope and f"{event.run}/{scope}" not in self._nodes:
            scope = scope[: scope.rfind("/", 0, -1) + 1]
        return self._nodes.get(f"{event.run}/{scope}", self._top)

    def _take(self, event: Event) -> str:
        """Updates the tree, and returns what a log should say of the event, if anything."""
        node = self._nearest(event)
        key = f"{event.run}/{event.scope}"
        news = ""
        match event.type:
            case "run_start":
                return f"run {event.run}"
            case "branch_start" | "agent_start" if key not in self._nodes:
                child = _Node(_label(event), node)
                self._nodes[key] = child
                node.running[key] = child
                node.doing = ""
            case "agent_end" if key in self._nodes:
                return self._end(key, event.error)
            case "branch_end" if event.error and _state(event.error) == "failed":
                return event.error
            case "request":
                node.doing = ""
            case "text" | "reasoning":
                node.doing = (node.doing + event.text[-_TAIL:])[-_TAIL:]
            case "usage" if event.usage is not None:
                node.spoke = node.spoke or not event.replayed
                above: _Node | None = node
                while above is not None:
                    above.tokens += event.usage.tokens
                    above = above.parent
            case "tool_call":
                node.doing = f"{event.name} {event.text[:200]}"
            case "progress":
                node.doing = f"{event.name} {event.text[:200]}"
            case "tool_result":
                news = f"{event.name} failed: {event.error}" if event.error else node.doing
                news = news if news.startswith(event.name) else event.name
                node.doing = ""
            case "decision" | "retry" | "pause" | "handoff":
                news = _remark(event)
                node.doing = news
        return "" if event.replayed else news

    def _end(self, key: str, error: str) -> str:
        node = self._nodes.pop(key)
        assert node.parent is not None
        node.state = _state(error)
        node.doing = ""
        del node.parent.running[key]
        node.parent.ended.append(node)
        node.parent.ended_count += 1
        if node.parent is not self._top:
            node.ended.clear()  # a call that has ended is shown as one row
        return f"{node.state}, {node.tokens:,} tokens" if node.spoke else ""

    def _render(self, console: Console) -> Text:
        from rich.text import Text

        room = max(3, min(_MAX_ROWS, console.height - 2))
        with self._lock:
            rows = _rows_below(self._top, room, indent=None)
        lines = [Text.assemble(*row) for row in rows]
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


_Row = list[tuple[str, str]]


def _label(start: Event) -> str:
    name = start.branch if start.type == "branch_start" else start.agent
    if name == start.agent:
        name = name.rpartition(".")[2]
    return one_line(name, 50)


def _remark(event: Event) -> str:
    if event.type == "decision":
        return f"chose {event.name or 'nothing'}: {event.text}"
    if event.type == "handoff":
        return f"{event.text} hands off to {event.name}"
    if event.type == "retry":
        return f"trying again: {event.text}"
    return f"waits for a person: {event.name} {event.text}"


def _state(error: str) -> str:
    if not error:
        return "done"
    return {"Paused": "paused", "CancelledError": "stopped"}.get(error.split(":")[0], "failed")


def _rows_below(node: _Node, room: int, indent: str | None) -> list[_Row]:
    """At most `room` rows. The top ones have no `indent`, and no lines lead to them."""
    total = len(node.running) + node.ended_count
    if not total or room < 1:
        return []
    ended, running = _shown_below(node, room)
    shown = [*ended, *running]
    is_folded = len(shown) < total
    spare = room - len(shown) - int(is_folded)
    unfolded = running or ended
    rows: list[_Row] = []
    for child in shown:
        stem, below = _lines_to(indent, is_last=child is shown[-1] and not is_folded)
        rows.append(_row(child, stem))
        if child in unfolded:
            rows += _rows_below(child, spare // len(unfolded), below)
    if is_folded:
        more = {"running": len(node.running) - len(running), "ended": node.ended_count - len(ended)}
        summary = ", ".join(f"{count:,} more {what}" for what, count in more.items() if count)
        rows.append([(f"{indent or ''}└─ {summary}", "dim")])
    return rows


def _shown_below(node: _Node, room: int) -> tuple[list[_Node], list[_Node]]:
    """The ended and the running calls that get a row. With too little room, the running do."""
    running = list(node.running.values())
    total = len(running) + node.ended_count
    all_are_kept = len(node.ended) == node.ended_count
    places = total if total <= room and all_are_kept else room - 1
    if len(running) == 1 and running[0].running:  # leave the room to the calls below it
        places = min(places, max(1, room // 4))
    running = running[:places]
    left_out = max(0, len(node.ended) - (places - len(running)))
    return list(node.ended)[left_out:], running


def _lines_to(indent: str | None, *, is_last: bool) -> tuple[str, str]:
    """What stands before a row, and before the rows below it."""
    if indent is None:
        return "", ""
    if is_last:
        return f"{indent}└─ ", f"{indent}   "
    return f"{indent}├─ ", f"{indent}│  "


def _row(node: _Node, stem: str) -> _Row:
    tokens = f"  {node.tokens:,} tokens" if node.tokens else ""
    state = "" if node.state in ("running", "done") else f"  {node.state}"
    return [
        (stem, "dim"),
        ("✓ " if node.state == "done" else "● ", _MARKS[node.state]),
        (node.label, "bold" if node.state == "running" else ""),
        (state, _MARKS[node.state]),
        (tokens, "cyan"),
        (f"  {one_line(node.doing, 2 * _TAIL)}".rstrip(), "dim"),
    ]
