"""Finding text in one run: in what was said, called and returned, and in branches' names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from anabranch._audit.lineage import describe_node
from anabranch._audit.trace import Role, Trace, failure, wording
from anabranch._audit.why import edited_arguments
from anabranch._session.graph import Node

_MOST_HITS = 200
_AROUND = 60


@dataclass(frozen=True)
class Hit:
    """A Session, with its first match and the text on either side."""

    node: str
    name: str
    branch: str
    role: Role
    before: str
    match: str
    after: str


@dataclass(frozen=True)
class Hits:
    """The first Sessions that match, and how many do in all."""

    hits: list[Hit]
    total: int


def search(trace: Trace, text: str) -> Hits:
    """Letter case does not count."""
    if not text:
        return Hits([], 0)
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    found = []
    for node in trace.nodes:
        if match := next(filter(None, map(pattern.search, _texts(trace, node))), None):
            found.append((node, match))
    return Hits([_hit(trace, *one) for one in found[:_MOST_HITS]], len(found))


def _texts(trace: Trace, node: Node) -> Iterator[str]:
    yield node.step.branch or ""
    yield edited_arguments(node) or ""
    for chunk in node.step.chunks:
        yield wording(chunk)
        if chunk.kind == "tool_result":
            yield from (call.arguments for call in chunk.detail.calls)
        for hosted in chunk.detail.hosted:
            yield from (hosted.name, hosted.arguments, hosted.result)
        for citation in chunk.detail.citations:
            yield from (citation.title, citation.url)
        yield chunk.detail.tool or chunk.author
    for note in trace.notes.get(node.id, ()):
        yield failure(note.record) or ""


def _hit(trace: Trace, node: Node, match: re.Match[str]) -> Hit:
    described = describe_node(trace, node)
    start, end = match.span()
    return Hit(
        node=node.id,
        name=described.name or described.op,
        branch=node.branch,
        role=described.role,
        before=match.string[max(0, start - _AROUND) : start],
        match=match[0],
        after=match.string[end : end + _AROUND],
    )
