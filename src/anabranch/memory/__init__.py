"""Memory back ends: the protocol, and opening one by its URL."""

from __future__ import annotations

import os
from threading import Lock

from anabranch import _plugins
from anabranch._secrets import hide_in_url
from anabranch.memory._embeddings import Embeddings
from anabranch.memory._protocol import Backend, Fact
from anabranch.memory._terms import fingerprint

__all__ = ["Backend", "Fact", "fingerprint", "open_memory"]

_BUILTIN = {
    "postgres": "anabranch.memory._postgres:PostgresMemory",
    "postgresql": "anabranch.memory._postgres:PostgresMemory",
    "openviking": "anabranch.memory._openviking:OpenVikingMemory",
}
_EMBEDDED = {"": "anabranch.memory._sqlite:SqliteMemory"}

_opening = Lock()
_open: dict[tuple[object, ...], Backend] = {}


def open_memory(url: str | os.PathLike[str], embeddings: Embeddings = None) -> Backend:
    """The back end at a folder or URL. A process opens each once, so connections are shared.

    A plugin is an entry point in `anabranch.memory`, named after its URL scheme (up to any "+")
    and called as `factory(url, embeddings)`.
    """
    url = os.fspath(url)
    scheme, remote, _ = url.partition("://")
    if remote:
        hide_in_url(url)
        factory = _plugins.find("memory", scheme.partition("+")[0], _BUILTIN)
    else:
        factory = _plugins.find("memory", "", _EMBEDDED)
        url = os.path.abspath(os.path.expanduser(url))
    # Connections do not survive a fork.
    key = (os.getpid(), url, _identity(embeddings))
    with _opening:
        if key not in _open:
            _open[key] = factory(url, embeddings)
        return _open[key]


def _identity(embeddings: Embeddings) -> object:
    if isinstance(embeddings, str | bool | None):
        return embeddings
    return embeddings.spec, embeddings.base_url, embeddings.api_key, repr(embeddings.settings)
