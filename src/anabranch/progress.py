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
        self._live, self._top, self._nodes = None, _Node(""), {}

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
        node, key, news = self._nearest(event), f"{event.run}/{event.scope}", ""
        match event.type:
            case "run_start":
                return f"run {event.run}"
            case "branch_start" | "agent_start" if key not in self._nodes:
                name = event.branch if event.type == "branch_start" else event.agent
                label = one_line(name.rpartition(".")[2] if name == event.agent else name, 50)
                self._nodes[key] = node.running[key] = _Node(label, node)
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
            case "tool_result":
                news = f"{event.name} failed: {event.error}" if event.error else node.doing
                news = news if news.startswith(event.name) else event.name
                node.doing = ""
            case "decision":
                news = node.doing = f"chose {event.name or 'nothing'}: {event.text}"
            case "retry":
                news = node.doing = f"trying again: {event.text}"
            case "pause":
                news = node.doing = f"waits for a person: {event.name} {event.text}"
        return "" if event.replayed else news

    def _end(self, key: str, error: str) -> str:
        node = self._nodes.pop(key)
        assert node.parent is not None
        node.state, node.doing = _state(error), ""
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
            rows = _rows_below(self._top, room, None)
        lines = [Text.assemble(*row) for row in rows]
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


_Row = list[tuple[str, str]]


def _state(error: str) -> str:
    if not error:
        return "done"
    return {"Paused": "paused", "CancelledError": "stopped"}.get(error.split(":")[0], "failed")


def _rows_below(node: _Node, room: int, indent: str | None) -> list[_Row]:
    """At most `room` rows. Calls that are running come first when there is too little."""
    total = len(node.running) + node.ended_count
    if not total or room < 1:
        return []
    running = list(node.running.values())
    places = total if total <= room and len(node.ended) == node.ended_count else room - 1
    if len(running) == 1 and running[0].running:  # leave the room to the calls below it
        places = min(places, max(1, room // 4))
    running = running[:places]
    ended = list(node.ended)[max(0, len(node.ended) - (places - len(running))) :]
    shown = [*ended, *running]
    folded = len(shown) < total
    spare, deep = room - len(shown) - folded, len(running) or len(ended)
    rows: list[_Row] = []
    for child in shown:
        last = child is shown[-1] and not folded
        stem = "" if indent is None else indent + ("└─ " if last else "├─ ")
        tokens = f"  {child.tokens:,} tokens" if child.tokens else ""
        state = "" if child.state in ("running", "done") else f"  {child.state}"
        rows.append(
            [
                (stem, "dim"),
                ("✓ " if child.state == "done" else "● ", _MARKS[child.state]),
                (child.label, "bold" if child.state == "running" else ""),
                (state, _MARKS[child.state]),
                (tokens, "cyan"),
                (f"  {one_line(child.doing, 2 * _TAIL)}".rstrip(), "dim"),
            ]
        )
        below = "" if indent is None else indent + ("   " if last else "│  ")
        if child.state == "running" or not running:
            rows += _rows_below(child, spare // deep, below)
    if folded:
        more = {"running": len(node.running) - len(running), "ended": node.ended_count - len(ended)}
        summary = ", ".join(f"{count:,} more {what}" for what, count in more.items() if count)
        rows.append([(f"{indent or ''}└─ {summary}", "dim")])
    return rows
