"""Nodes from their encoded objects, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from anabranch import _objects
from anabranch._objects import Read, Stored
from anabranch._session.graph import Node
from anabranch._session.step import Encoded, read_steps
from anabranch.errors import NotFound


def load_graph(
    ids: Iterable[str], read: Read, home: object, known: Mapping[str, Node] | None = None
) -> dict[str, Node]:
    """The named nodes and all their ancestors, by id. Files are read when they are used.

    The walk stops at nodes that are already `known`.
    """
    loaded: dict[str, Node] = {}
    encoded: dict[str, Encoded] = {}
    wanted = set(ids)
    # One request for each generation, and then one for all the chunks: the store may be remote.
    while wanted:
        if known:
            loaded |= {id: node for id in wanted if (node := known.get(id)) is not None}
        unread = [id for id in wanted if id not in loaded]
        if not unread:
            break
        for id, data in read(unread).items():
            if data[:1] != _objects.NODE:
                raise NotFound(f"{id} is the id of a chunk or a file, not of a Session.")
            encoded[id] = Encoded(data)
        wanted = {
            parent for id in unread for parent in encoded[id].parents if parent not in encoded
        }
    steps = read_steps(encoded, read, home)

    # A node is built after its parents.
    stack = list(encoded)
    while stack:
        id = stack[-1]
        if unbuilt := [parent for parent in encoded[id].parents if parent not in loaded]:
            stack += unbuilt
            continue
        stack.pop()
        if id not in loaded:
            parents = tuple([loaded[parent] for parent in encoded[id].parents])
            loaded[id] = Node(parents, steps[id], id, home)
    return loaded


def flatten(node: Node) -> dict[str, bytes]:
    """Everything that a Node holds, by id."""
    objects: dict[str, bytes] = {}
    stack: list[Stored] = [node]
    while stack:
        item = stack.pop()
        if item.id not in objects:
            objects[item.id] = item.encode()
            stack.extend(item.links())
    return objects
