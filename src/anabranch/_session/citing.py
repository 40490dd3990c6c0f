"""Citations from the many forms that providers give them, in replies and in message lists."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from anabranch._objects import canonical
from anabranch._session.message import Citation

_URLS = ("url", "uri", "source")
_TITLES = ("title", "document_title", "filename", "domain")
_WRAPPERS = ("url_citation", "web", "retrievedContext", "maps", "location")


def citations_in(lists: Iterable[Any]) -> tuple[Citation, ...]:
    """The sources in these lists of annotations, each once. Anything else in them is passed by."""
    found: dict[str, Citation] = {}
    for notes in lists:
        for note in notes if isinstance(notes, list | tuple) else ():
            fields = _flattened(note)
            citation = Citation(_first_text(fields, _URLS), _first_text(fields, _TITLES))
            key = citation.url or citation.title
            if key and not (key in found and found[key].title):
                found[key] = citation
    return tuple(found.values())


def _flattened(note: Any) -> dict[str, Any]:
    if not isinstance(note, Mapping):
        return {"url": note}
    fields = dict(note)
    for name in _WRAPPERS:
        if isinstance(inner := note.get(name), Mapping):
            fields |= _flattened(inner)
    return fields


def _first_text(fields: Mapping[str, Any], names: tuple[str, ...]) -> str:
    values = map(fields.get, names)
    return next((canonical(value) for value in values if value and isinstance(value, str)), "")
