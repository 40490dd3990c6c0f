"""Memory in an OpenViking server, over HTTP. The server embeds and searches.

Each current fact is a memory file there. The server rewrites such files (it drops comments and
links) and has no transactions, so a scope's exact record is a ledger: one JSON resource, replaced
only if it is unchanged since it was read.
"""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from threading import Lock
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from msgspec.structs import replace

from anabranch._install import install_hint
from anabranch._net.blocking import RequestFailed, request_json
from anabranch._net.urls import is_web_url
from anabranch._secrets import hide_variable
from anabranch.errors import StoreError, UsageError
from anabranch.memory._embeddings import Embeddings
from anabranch.memory._protocol import Fact
from anabranch.memory._terms import fingerprint

T = TypeVar("T")

_FORMAT = 1
_PATIENCE = 60.0
_PAGE = 1000
_THRESHOLD = 0.65
"""The server scores (1 + cosine) / 2, so unrelated texts get about 0.5."""
_NAME = re.compile(r"\w[\w.@-]*", re.ASCII)
_USAGE = (
    "An OpenViking memory is openviking+http://HOST:PORT or openviking+https://HOST, with at most "
    "?account=NAME&user=NAME&threshold=NUMBER after it. Put the key in OPENVIKING_API_KEY."
)


class _Ledger(msgspec.Struct):
    format: int = _FORMAT
    scope: str | None = None
    threads: dict[str, list[Fact]] = {}
    """The versions of each fact, oldest first, by the fingerprint of the current one."""

    def find(self, id: str | None) -> str | None:
        return next((mark for mark, facts in self.threads.items() if _has(facts, id)), None)

    def add(self, fact: Fact) -> Fact:
        mark = fingerprint(fact.text)
        old = self.find(fact.supersedes)
        *earlier, current = self.threads.get(mark) or [replace(fact, supersedes=None)]
        if old and old != mark:
            corrected = self.threads.pop(old)
            earlier += corrected
            current = replace(current, supersedes=corrected[-1].id)
        self.threads[mark] = [*earlier, current]
        return current

    def forget(self, id: str) -> bool:
        if not (mark := self.find(id)):
            return False
        if self.threads[mark][-1].id == id:
            del self.threads[mark]
        else:
            self.threads[mark] = [fact for fact in self.threads[mark] if fact.id != id]
        return True


def _has(facts: list[Fact], id: str | None) -> bool:
    return any(fact.id == id for fact in facts)


def _key(scope: str) -> str:
    # Of one length, so that no scope's path is the start of another's.
    return sha256(scope.encode()).hexdigest()[:32]


class OpenVikingMemory:
    def __init__(self, url: str, embeddings: Embeddings = None) -> None:
        if embeddings is not None:
            raise UsageError(
                "OpenViking uses the embedding model of its own. Leave embeddings out."
            )
        address = url.removeprefix("openviking+")
        if not is_web_url(address):
            raise UsageError(_USAGE)
        parts = urlsplit(address)
        try:
            options = dict(parse_qsl(parts.query))
            self._threshold = float(options.pop("threshold", _THRESHOLD))
        except ValueError:
            raise UsageError(_USAGE) from None
        account = options.pop("account", "default")
        user = options.pop("user", "anabranch")
        has_more = options or "@" in parts.netloc
        is_named = _NAME.fullmatch(account) and _NAME.fullmatch(user)
        if has_more or not is_named or not 0 <= self._threshold <= 1:
            raise UsageError(_USAGE)
        self._server = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self._identity = {"X-OpenViking-Account": account, "X-OpenViking-User": user}
        self._memories = f"viking://user/{user}/memories/anabranch"
        self._ledgers = f"viking://user/{user}/resources/anabranch"
        self._turns = [Lock() for _ in range(16)]

    def _call(self, method: str, route: str, body: object = None, **query: object) -> Any:
        """The result; None where a file is missing or a folder exists. Waits out locks."""
        key = hide_variable("OPENVIKING_API_KEY")
        headers = self._identity | ({"X-API-Key": key} if key else {})
        url = f"{self._server}/api/v1/{route}?{urlencode(query)}"
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                return request_json(method, url, headers, body)["result"]
            except RequestFailed as fault:
                if fault.status == 404 and body is None and "viking://" in str(fault):
                    return None
                if fault.status == 409 and "revision changed" in str(fault):
                    raise _Stale from None
                if fault.status == 409 and "already exists" in str(fault):
                    return None
                if "defer_processing" in str(fault):
                    raise self._error(
                        "the server is too old. Upgrade it to 0.5.2 or later"
                    ) from None
                if fault.status != 409 or time.monotonic() > deadline:
                    raise self._error(fault) from None
            except (KeyError, TypeError):
                raise self._error("its reply is not OpenViking's") from None
            time.sleep(random.uniform(0.02, 0.2))

    def _error(self, cause: object) -> StoreError:
        return StoreError(
            f"Cannot use the OpenViking memory at {self._server}: {cause}. "
            "Check the server, its log and OPENVIKING_API_KEY."
        )

    def _ledger(self, scope: str) -> str:
        return f"{self._ledgers}/{_key(scope)}.json"

    def _file(self, scope: str, mark: str) -> str:
        return f"{self._memories}/{_key(scope)}/{mark}.md"

    def _read(self, uri: str) -> tuple[_Ledger, str | None]:
        text = self._call("GET", "content/read", uri=uri, raw="true")
        try:
            ledger = msgspec.json.decode((text or "").strip() or "{}", type=_Ledger)
        except msgspec.DecodeError as error:
            raise self._error(f"{uri} is damaged ({error})") from None
        if ledger.format != _FORMAT:
            raise StoreError(f"{uri} has the newer format {ledger.format}. {install_hint()}")
        return ledger, text

    def _change(self, scope: str, change: Callable[[_Ledger], T]) -> T:
        uri = self._ledger(scope)
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            ledger, before = self._read(uri)
            if before is None:
                # Appending creates a file without overwriting another writer's.
                self._call("POST", "fs/mkdir", {"uri": self._ledgers})
                self._write({"uri": uri, "content": " ", "mode": "append"})
                continue
            result = change(ledger)
            ledger.scope = scope if ledger.threads else None
            if (after := msgspec.json.encode(ledger).decode()) == before:
                return result
            try:
                expected = sha256(before.encode()).hexdigest()
                self._write({"uri": uri, "content": after, "expected_sha256": expected})
                return result
            except _Stale:
                time.sleep(random.uniform(0, 0.2))
        raise self._error("other writers kept changing the scope")

    def _write(self, operation: dict[str, str]) -> None:
        batch = {"root_uri": self._ledgers, "operations": [operation], "defer_processing": True}
        self._call("POST", "content/batch-write", batch)

    def add(self, scope: str, facts: Sequence[Fact]) -> list[Fact]:
        def change(ledger: _Ledger) -> tuple[list[Fact], set[str], set[str]]:
            before = set(ledger.threads)
            return list(map(ledger.add, facts)), before, set(ledger.threads)

        if not facts:
            return []
        # Only spares this process's threads from retrying; the ledger's check is the guard.
        with self._turns[hash(scope) % len(self._turns)]:
            stored, before, after = self._change(scope, change)
        for mark, text in {fingerprint(fact.text): fact.text for fact in stored}.items():
            uri = self._file(scope, mark)
            # A duplicate's file is missing if the first add was cut short.
            if mark in after and not (mark in before and self._call("GET", "fs/stat", uri=uri)):
                self._publish(uri, text)
        for mark in before - after:
            self._call("DELETE", "fs", uri=self._file(scope, mark))
        return stored

    def _publish(self, uri: str, text: str) -> None:
        try:
            result = self._call(
                "POST", "content/write", {"uri": uri, "content": text, "wait": True}
            )
            if result.get("vector_status") == "failed":
                raise self._error("it could not embed the fact, so add it again")
        except StoreError:
            with suppress(StoreError):  # a file that is there counts as indexed
                self._call("DELETE", "fs", uri=uri)
            raise

    def search(self, scope: str, query: str, k: int) -> list[Fact]:
        if not (threads := self._read(self._ledger(scope))[0].threads):
            return []
        wanted = {
            "query": query,
            "target_uri": f"{self._memories}/{_key(scope)}",
            "limit": k + 10,  # the ledger may rule some out
            "level": 2,
            "score_threshold": self._threshold,
        }
        current = {self._file(scope, mark): facts[-1] for mark, facts in threads.items()}
        hits = self._call("POST", "search/find", wanted)["memories"]
        scores = {hit["uri"]: round(hit["score"], 4) for hit in hits if hit["uri"] in current}
        best = sorted(scores, key=lambda uri: (-scores[uri], uri))[:k]
        return [replace(current[uri], score=scores[uri]) for uri in best]

    def facts(self, scope: str) -> list[Fact]:
        return [facts[-1] for facts in self._read(self._ledger(scope))[0].threads.values()]

    def history(self, scope: str, id: str) -> list[Fact]:
        ledger = self._read(self._ledger(scope))[0]
        return ledger.threads.get(ledger.find(id) or "", [])

    def forget(self, scope: str, id: str) -> bool:
        ledger = self._read(self._ledger(scope))[0]
        versions = ledger.threads.get(ledger.find(id) or "", [])
        if not ledger.forget(id):
            return False
        # The files first: while the ledger has the fact, forgetting it again finishes the job.
        for mark in {fingerprint(fact.text) for fact in versions} - ledger.threads.keys():
            self._call("DELETE", "fs", uri=self._file(scope, mark))
        self._change(scope, lambda ledger: ledger.forget(id))
        return True

    def scopes(self) -> list[str]:
        uris: list[str] = []
        while page := self._call(
            "GET", "fs/ls", uri=self._ledgers, simple="true", limit=_PAGE, offset=len(uris)
        ):
            uris += page
        ledgers = (self._read(uri)[0] for uri in uris if uri.endswith(".json"))
        return sorted(ledger.scope for ledger in ledgers if ledger.scope is not None)


class _Stale(Exception):
    """The ledger changed after it was read."""
