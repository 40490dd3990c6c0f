"""Facts that outlast a run, read and written through the journal."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Coroutine, Sequence
from copy import copy
from functools import partial
from typing import Any, TypeVar

import msgspec

from anabranch._bridge import check_may_block, wait
from anabranch._flow.memory.access import Address, addresses, perform, place_of
from anabranch._flow.memory.extraction import Draft, Extractor, recalled_text, verbatim
from anabranch._objects import canonical
from anabranch._run.calls import operation
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch._secrets import scrub
from anabranch._session import graph
from anabranch._session.chunk import ChunkData
from anabranch._session.graph import Node
from anabranch._session.session import Session, node_of, require_session
from anabranch._session.step import Step
from anabranch.errors import NotFound, UsageError
from anabranch.memory import Backend, Fact
from anabranch.memory import fingerprint as wording
from anabranch.models._model import Model, as_model
from anabranch.models._presets import hide_keys

T = TypeVar("T")

MAX_TEXT = 20_000
MAX_SCOPE = 500
MAX_K = 1000
_RELATED = 5


class Memory:
    """Facts that last across runs, in one scope. Building one opens nothing.

    Args:
        url: A folder, `postgresql://...`, `openviking+http://...` or a back end; else the store.
        scope: Whose facts these are, such as "user/ada". It sees no other scope's.
        model: Extracts facts in a commit; else the agent's, else the run's.
        extract: False makes a commit store text as it is. So does the default, None, if the model
            is the embedded one, which is too small to extract well.
        embeddings: A model such as "openai:text-embedding-3-small", or False to search by words
            only. By default the local one, if the `local` extra is installed.
        k: How many facts a recall or a search gives at most.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | Backend | None = None,
        *,
        scope: str,
        model: str | Model | None = None,
        extract: bool | None = None,
        embeddings: str | Model | bool | None = None,
        k: int = 10,
    ) -> None:
        self._url: str | Backend | None
        if isinstance(url, str | os.PathLike):
            text = os.fsdecode(url)
            if not text or "\0" in text:
                raise UsageError(f"{text!r} names no memory. Give a folder or a URL.")
            self._url = text if "://" in text else os.path.abspath(os.path.expanduser(text))
            self._place = place_of(self._url)
        elif url is None or hasattr(url, "forget"):
            self._url = url
            self._place = "" if url is None else type(url).__name__
        else:
            raise UsageError(f"A memory is a folder, a URL or a back end, not {url!r:.80}.")
        self._scope = _scope(scope)
        self._k = _count(k)
        self._extract = extract
        self._model = None if model is None else as_model(model)
        if not isinstance(embeddings, str | Model | bool | None):
            raise UsageError("A memory's embeddings are a model's name, an ab.Model or False.")
        address = addresses[self._place] = Address(self._url, self._place, embeddings)
        self._perform = partial(perform, address)

    @property
    def scope(self) -> str:
        """The name of the scope."""
        return self._scope

    def scoped(self, name: str) -> Memory:
        """The same memory in the scope `SCOPE/name`, which shares no fact with this one."""
        narrower: Memory = copy(self)
        # Escaped, so that a name chosen by one user cannot spell a scope below another's.
        name = _scope(name).replace("%", "%25").replace("/", "%2F")
        narrower._scope = _scope(f"{self._scope}/{name}")
        return narrower

    def __repr__(self) -> str:
        return f"Memory(scope={self._scope!r})"

    def _plain(
        self, name: str, request: object, kind: type[T], work: Callable[[Backend, Scope], T]
    ) -> Coroutine[object, None, T]:
        async def body(scope: Scope) -> T:
            def recordable(backend: Backend) -> Outcome:
                return Outcome(value=msgspec.to_builtins(work(backend, scope)))

            outcome = await self._perform(self._scope, scope, name, request, recordable)
            return msgspec.convert(outcome.value, kind)

        return operation(f"memory.{name}", body)

    def _store(self, backend: Backend, scope: Scope, drafts: Sequence[Draft]) -> list[Fact]:
        run = scope.context.id or None
        facts = [
            Fact(os.urandom(8).hex(), _clean(text), run, chunks, supersedes, time.time())
            for text, chunks, supersedes in drafts
        ]
        return backend.add(self._scope, facts) if facts else []

    def _meta(self, facts: Sequence[Fact]) -> dict[str, Any]:
        items = []
        for fact in facts:
            item = {"id": fact.id, "text": fact.text, "run": fact.run, "chunks": list(fact.chunks)}
            optional = {"score": fact.score, "supersedes": fact.supersedes}
            items.append(item | {name: one for name, one in optional.items() if one is not None})
        return {"scope": self._scope, "items": items}

    def _search(self, backend: Backend, query: str, k: int) -> list[Fact]:
        return _scrubbed(backend.search(self._scope, query, k)) if query else []

    def aadd(self, text: str, *, supersedes: str | None = None) -> Coroutine[object, None, Fact]:
        """The async form of `add`."""
        draft = Draft(_text(text, "A fact"), (), None if supersedes is None else _id(supersedes))
        if not draft.text:
            raise UsageError("A fact cannot be empty.")

        def work(backend: Backend, scope: Scope) -> Fact:
            if draft.supersedes is not None and not backend.history(self._scope, draft.supersedes):
                raise NotFound(
                    f"The scope {self._scope!r} has no fact {supersedes!r:.80} to supersede. "
                    "Use an id that `search` or `facts` gave."
                )
            return self._store(backend, scope, [draft])[0]

        return self._plain("add", [draft.text, draft.supersedes], Fact, work)

    def add(self, text: str, *, supersedes: str | None = None) -> Fact:
        """Stores text as it is, unless it is there already. `supersedes` is what it corrects."""
        check_may_block("memory.aadd")
        return wait(self.aadd(text, supersedes=supersedes))

    def asearch(self, query: str, k: int | None = None) -> Coroutine[object, None, list[Fact]]:
        """The async form of `search`."""
        request = _text(query, "A query"), self._k if k is None else _count(k)
        return self._plain("search", request, list[Fact], lambda b, _: self._search(b, *request))

    def search(self, query: str, k: int | None = None) -> list[Fact]:
        """The current facts that match, best first."""
        check_may_block("memory.asearch")
        return wait(self.asearch(query, k))

    def afacts(self) -> Coroutine[object, None, list[Fact]]:
        """The async form of `facts`."""
        return self._plain("facts", "", list[Fact], lambda b, _: _scrubbed(b.facts(self._scope)))

    def facts(self) -> list[Fact]:
        """All the current facts, oldest first."""
        check_may_block("memory.afacts")
        return wait(self.afacts())

    def ahistory(self, id: str) -> Coroutine[object, None, list[Fact]]:
        """The async form of `history`."""
        id = _id(id)
        return self._plain(
            "history", id, list[Fact], lambda b, _: _scrubbed(b.history(self._scope, id))
        )

    def history(self, id: str) -> list[Fact]:
        """Every version of a fact, oldest first; none if the scope has no such fact."""
        check_may_block("memory.ahistory")
        return wait(self.ahistory(id))

    def aforget(self, id: str) -> Coroutine[object, None, bool]:
        """The async form of `forget`."""
        id = _id(id)
        return self._plain("forget", id, bool, lambda b, _: b.forget(self._scope, id))

    def forget(self, id: str) -> bool:
        """Erases a fact with its history, or one old version. Says whether there was one."""
        check_may_block("memory.aforget")
        return wait(self.aforget(id))

    def arecall(
        self, session: Session[T], query: str | None = None
    ) -> Coroutine[object, None, Session[T]]:
        """The async form of `recall`."""
        require_session(session)
        wanted = _clean(_topic(session)) if query is None else _text(query, "A query")

        def work(backend: Backend) -> Outcome:
            facts = self._search(backend, wanted, self._k)
            # By age, so that the same facts make the same request even if their scores moved.
            text = recalled_text(sorted(facts, key=lambda fact: (fact.created, fact.id)))
            chunks = (ChunkData("memory", "memory", text),) if facts else ()
            return Outcome(Step("recall", chunks, meta=self._meta(facts)))

        async def body(scope: Scope) -> Any:
            return (
                await self._perform(self._scope, scope, "recall", [wanted, self._k], work, session)
            ).session

        return operation("memory.recall", body, session)

    def recall(self, session: Session[T], query: str | None = None) -> Session[T]:
        """Adds the facts that bear on `query`, or else on the latest turn, marked as data."""
        check_may_block("memory.arecall")
        return wait(self.arecall(session, query))

    def acommit(self, session: Session[T]) -> Coroutine[object, None, Session[T]]:
        """The async form of `commit`."""
        return self._acommit(require_session(session), None)

    def commit(self, session: Session[T]) -> Session[T]:
        """Stores what was said since the last commit. The text and output stay as they were."""
        check_may_block("memory.acommit")
        return wait(self.acommit(session))

    def _acommit(self, session: Session, agents_model: Model | None) -> Coroutine[Any, Any, Any]:
        async def body(scope: Scope) -> Any:
            model = self._model or agents_model
            chunks, how = await self._plan(scope, session, model)
            extractor = Extractor(scope, session, model)
            if how == "extract":
                drafts = await extractor.extract(chunks)
                if old := await self._related(scope, drafts):
                    drafts = await extractor.reconcile(drafts, old)
            else:
                drafts = verbatim(chunks, answers=how == "all")

            def work(backend: Backend) -> Outcome:
                facts = {fact.id: fact for fact in self._store(backend, scope, drafts)}
                meta = self._meta(_scrubbed(list(facts.values()))) | {"place": self._place}
                usage = extractor.usage if extractor.receipt else None
                return Outcome(Step("commit", (), None, extractor.receipt, usage, meta))

            # Reusable, so that a rerun does not bring back what was since corrected or forgotten.
            request = [[_clean(text), *rest] for text, *rest in drafts]
            outcome = await self._perform(
                self._scope, scope, "commit", request, work, session, reusable=True
            )
            return outcome.session

        return operation("memory.commit", body, session)

    async def _plan(
        self, scope: Scope, session: Session, model: Model | None
    ) -> tuple[list[ChunkData], str]:
        """The chunks to commit, and how. Journalled: a resume may bring another model or URL."""
        entries = graph.conversation(node_of(session))

        async def live(effect: Effect) -> Outcome:
            how = "extract" if self._extract else "all"
            if self._extract is None:
                spec = (model or scope.context.model or as_model(None)).spec
                # What so small a model says is no more worth keeping than what it extracts.
                how = "people" if spec.partition(":")[0] == "local" else "extract"
            node = node_of(session)
            while node.parents and not self._made(node):
                node = node.parents[0]
            done = graph.conversation(node) if self._made(node) else ()
            seen = {(entry.node, entry.chunk.id) for entry in done}
            new = [at for at, one in enumerate(entries) if (one.node, one.chunk.id) not in seen]
            return Outcome(value=[new, how])

        request = [len(entries), entries[-1].chunk.id if entries else "", self._extract]
        digest = fingerprint("plan", self._scope, request)
        effect = Effect(
            scope,
            Kind.MEMORY,
            digest,
            name="plan",
            reusable=False,
            fits=lambda old: old.digest == digest,  # its positions are in that very conversation
            waits=False,
        )
        new, how = (await effect.perform(live)).value
        return [entries[at].chunk for at in new], how

    def _made(self, node: Node) -> bool:
        """Whether this node is a commit to this memory and scope."""
        where = node.meta.get("scope"), node.meta.get("place")
        return node.step.op == "commit" and where == (self._scope, self._place)

    async def _related(self, scope: Scope, drafts: Sequence[Draft]) -> list[Fact]:
        """The facts that these drafts may repeat or correct."""

        def work(backend: Backend) -> Outcome:
            related: dict[str, Fact] = {}
            for draft in drafts:
                found = self._search(backend, _clean(draft.text), _RELATED)
                if wording(draft.text) not in {wording(fact.text) for fact in found}:
                    related.update((fact.id, Fact(fact.id, fact.text)) for fact in found)
            return Outcome(value=msgspec.to_builtins(list(related.values())))

        if not drafts:
            return []
        request = [draft.text for draft in drafts]
        outcome = await self._perform(self._scope, scope, "related", request, work, reusable=True)
        return msgspec.convert(outcome.value, list[Fact])


def commit_with(memory: Memory, session: Session, model: Model | None) -> Coroutine[Any, Any, Any]:
    """An agent's commit, in which its own model extracts the facts unless the memory has one."""
    return memory._acommit(session, model)  # noqa: SLF001 - the model is no argument of `commit`


def _topic(session: Session) -> str:
    """The latest turn of a person, with the latest answer after it."""
    texts: list[str] = []
    for chunk in reversed(session.chunks):
        if chunk.kind == "message" or (chunk.kind == "answer" and not texts):
            text = scrub(chunk.text)  # before it is cut, which could leave half a secret
            texts.insert(0, text if len(text) <= 2000 else f"{text[:1000]} {text[-1000:]}")
            if chunk.kind == "message":
                break
    return "\n".join(texts)


def _clean(text: str) -> str:
    hide_keys()
    return scrub(canonical(text)).replace("\0", "\ufffd").strip()


def _scrubbed(facts: list[Fact]) -> list[Fact]:
    """A value may have become a secret after it was stored."""
    return [msgspec.structs.replace(fact, text=scrub(fact.text)) for fact in facts]


def _text(text: str, what: str) -> str:
    if not isinstance(text, str):
        raise UsageError(f"{what} is text, not a {type(text).__name__}.")
    if len(text) > MAX_TEXT:
        raise UsageError(
            f"{what} has at most {MAX_TEXT:,} characters, not {len(text):,}. Split it."
        )
    return _clean(text)


def _id(id: str) -> str:
    return _text(id, "A fact's id")


def _scope(name: str) -> str:
    # Refused rather than mended: mending could make two names one.
    fits = isinstance(name, str) and 0 < len(name) <= MAX_SCOPE
    if not fits or "\0" in name or canonical(name) != name:
        raise UsageError(
            f"A scope is 1 to {MAX_SCOPE} characters of valid text without NUL, such as "
            f'"user/ada", not {name!r:.80}.'
        )
    return name


def _count(k: int) -> int:
    if type(k) is not int or not 1 <= k <= MAX_K:
        raise UsageError(f"k is a whole number from 1 to {MAX_K}, not {k!r}.")
    return k
