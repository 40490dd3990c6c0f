"""Which tool call wrote each line of a file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from anabranch._audit.report import Report, short
from anabranch._audit.trace import Trace
from anabranch._session.blame import Line
from anabranch._session.blame import blame as blame_lines
from anabranch._text import brief
from anabranch.errors import NotFound, UsageError


@dataclass(frozen=True)
class Blame(Report):
    """A file as the Session `node` has it, line by line."""

    path: str
    node: str
    lines: tuple[Line, ...]

    def _lines(self) -> Iterator[str]:
        heading = f"{self.path} at {short(self.node)}"
        yield heading if self.lines else f"{heading} is empty."
        width = len(str(len(self.lines)))
        for _, run in groupby(enumerate(self.lines, 1), key=lambda pair: pair[1].node):
            numbered = list(run)
            first = numbered[0][1]
            call = f": {first.tool}({brief(first.arguments or '', 160)})" if first.tool else ""
            yield ""
            yield f"{short(first.node)}  {first.author} on {first.branch}{call}"
            yield from (f"  {number:>{width}} | {line.text}" for number, line in numbered)


def blame(trace: Trace, path: str, node: str | None) -> Blame:
    if not isinstance(path, str):
        raise UsageError(f"A file's path is text, not {type(path).__name__}.")
    at = trace.ends[0] if node is None else trace.find(node)
    try:
        return Blame(path, at.id, tuple(blame_lines(at, path)))
    except NotFound:
        changed = [name for name, _, new in at.tree.changes(trace.input.tree) if new]
        hint = f" The run changed: {', '.join(map(repr, changed[:10]))}." if changed else ""
        raise NotFound(f"Run {trace.id} has no file {path!r} at {short(at.id)}.{hint}") from None
