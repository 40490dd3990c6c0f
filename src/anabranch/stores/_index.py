"""What a store needs beyond `Store`: threads, and finding a page of runs among very many.

The protocol was released without these, so they are a second one, which only the two SQL stores
have. A run's state is the truth about its tags and its thread. The index is a copy, written with
the run, so any other store can answer the same questions by reading every run.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from typing import Protocol, TypeAlias, TypeGuard

import msgspec

from anabranch.errors import StoreError, UsageError
from anabranch.stores._protocol import RunRow, Status, Store, ThreadRow

Tags: TypeAlias = Mapping[str, str]

MAX_TAGS = 32
MAX_TAG_NAME = 64
MAX_TAG_VALUE = 500
MAX_THREAD_NAME = 500

_LONGEST_TERM = 40
_MOST_TERM_CHARACTERS = 100_000
"""PostgreSQL holds up to a megabyte of one run's terms."""
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Scripts that do not part every word by a space, so that each character counts as one."""
_TERM = rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+"
"""Compiled on use, which keeps `import anabranch` quick."""


class Query(msgspec.Struct, frozen=True):
    """Which runs are wanted. Each part narrows it."""

    tags: Tags = {}
    statuses: tuple[Status, ...] = ()
    """As they are stored, where a run whose owner has died is still `running`."""
    thread: str | None = None
    terms: tuple[str, ...] = ()
    """Each must begin a term of the run's card."""
    before: str | None = None
    """The id of a run. Only older ones are wanted."""
    limit: int | None = None
    without: str | None = None
    """The name of a tag. Runs that have it are not wanted."""


class IndexedStore(Store, Protocol):
    """A store that also writes the `card` and the `thread` of a batch."""

    def find(self, query: Query) -> list[RunRow] | None:
        """The runs that match, newest first. None while the store has format 1, and no index."""
        ...

    def thread(self, name: str) -> ThreadRow | None: ...

    def threads(self, tags: Tags, before: ThreadRow | None, limit: int | None) -> list[ThreadRow]:
        """Those with all these tags, the most recently changed first."""
        ...

    def remove_thread(self, name: str) -> None: ...

    def purge(self) -> None:
        """Rewrites the store's files, so that they keep no trace of what was deleted."""
        ...


def is_indexed(store: Store) -> TypeGuard[IndexedStore]:
    return bool(getattr(store, "_is_indexed", False))


def with_threads(store: Store) -> IndexedStore:
    if not is_indexed(store):
        raise StoreError(
            f"The store {store.url} cannot keep threads, which move in the same transaction as "
            "their runs. Use a folder or PostgreSQL, or go on from the last run's result: "
            "ab.run(flow, run.result.say(text))."
        )
    return store


def checked_tags(tags: object) -> dict[str, str]:
    """Tags as a user gave them, if a store can hold them."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping):
        raise UsageError(f'tags is a mapping, such as {{"user": "ada"}}, not {tags!r:.80}.')
    if len(tags) > MAX_TAGS:
        raise UsageError(f"A run has up to {MAX_TAGS} tags, not {len(tags):,}.")
    for name, value in tags.items():
        if not (_fits(name, MAX_TAG_NAME) and name and "=" not in name):
            raise UsageError(
                f"A tag's name is 1 to {MAX_TAG_NAME} printable characters other than =, "
                f"not {name!r:.80}."
            )
        if not _fits(value, MAX_TAG_VALUE):
            raise UsageError(
                f"The tag {name} must be text, of up to {MAX_TAG_VALUE} printable characters, "
                f"not {value!r:.80}."
            )
    return {str.__str__(name): str.__str__(tags[name]) for name in sorted(tags)}


def check_thread_name(name: object) -> None:
    if not (name and _fits(name, MAX_THREAD_NAME)):
        raise UsageError(
            f"A thread's name is 1 to {MAX_THREAD_NAME} printable characters, not {name!r:.80}."
        )


def _fits(text: object, length: int) -> bool:
    return isinstance(text, str) and len(text) <= length and text.isprintable()


def spelled(tags: Tags) -> list[str]:
    """Each tag as one value, which is how the index has it."""
    return [f"{name}={value}" for name, value in tags.items()]


def has_tags(held: Tags, wanted: Tags) -> bool:
    return wanted.items() <= held.items()


def terms_of(text: str) -> list[str]:
    """The distinct words of a text, in one spelling. Both databases are given these."""
    words = re.findall(_TERM, unicodedata.normalize("NFKC", text).casefold())
    terms = []
    room = _MOST_TERM_CHARACTERS
    for term in dict.fromkeys(word[:_LONGEST_TERM] for word in words):
        room -= len(term)
        if room < 0:
            break
        terms.append(term)
    return terms
