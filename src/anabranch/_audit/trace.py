"""A stored run as one graph: its Sessions, the records that made them, and what became of each.

The journal is written for resuming, and read as it stands it would mislead in three ways:

- The results of one turn's tool calls are recorded as they come, and then put in order. So one
  result may have a *draft* Session beside its *final* one, and only the final one is shown.
- An upgrade *carries* results to new places, so one effect may have several rows. It is shown once,
  in its latest place, with the request that it was first made for.
- Nothing records that a branch was discarded. That follows from the result's lineage: see `Role`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Literal, TypeAlias

from anabranch._run import record
from anabranch._run.journal.paths import generation_of, upwards
from anabranch._run.journal.trails import Entry, read_entries
from anabranch._run.record import Record, Site, State
from anabranch._run.run import Run, stored_of
from anabranch._run.states import RESULT, Kind
from anabranch._run.summary import stated
from anabranch._session.chunk import ChunkData
from anabranch._session.decoding import load_graph
from anabranch._session.graph import Node
from anabranch._session.usage import NOTHING, Usage
from anabranch.errors import NotFound, UsageError
from anabranch.stores._protocol import RunRow
from anabranch.stores._transfer import reader

Role: TypeAlias = Literal["earlier", "kept", "aside", "discarded", "open"]
"""`earlier`: history that the input brought. `kept`: in the result's lineage. `aside`: work for a
kept Session that adds nothing to it, such as a selector's. `open`: the run has no result yet."""

_SHORTEST_PREFIX = 6
_ABOUT_SCOPES = (Kind.END, Kind.ITEMS, Kind.CLEANUP, Kind.UPGRADE)


class Trace:
    """One reading of a run. Given an `earlier` one, it reads only what was written since."""

    def __init__(self, run: Run, earlier: Trace | None = None) -> None:
        if not isinstance(run, Run):
            raise UsageError(
                f"An audit takes a Run, not {type(run).__name__}. Open one with ab.load_run(id)."
            )
        self.id = run.id
        self.store = stored_of(run).store
        # The row comes first: a journal that is read later holds all that the row refers to.
        self.row: RunRow = stored_of(run).refresh().row
        self.state = record.decode(self.row.data, State)
        if earlier and earlier.row.created != self.row.created:  # removed, and its id used again
            earlier = None
        known: dict[str, Node] = earlier.sessions if earlier else {}
        old: list[Entry] = earlier.entries if earlier else []
        new = read_entries(self.store, run.id, after=old[-1].seq if old else 0)
        self.entries: list[Entry] = old + new
        self.successors = {
            e.record.origin: e for e in self.entries if e.is_result and e.record.origin
        }
        """By an effect's key, the result that took its place after an upgrade or a failure."""
        self.results = [entry for entry in self.entries if self._is_shown(entry)]
        linked = (self.state, *[entry.record for entry in self.entries])
        ids = {id for item in linked for id in (item.input, item.node) if id}
        loaded = load_graph(ids, reader(self.store), self.store, known)
        self.sessions: dict[str, Node] = known | loaded
        self.input = self.sessions[self.state.input or ""]
        self.result = self.sessions[self.state.node] if self.state.node else None
        self._finals = _finals(self.sessions.values())
        self.made_by = {self.final(e.record.node): e for e in self.results if e.record.node}

    def _is_shown(self, entry: Entry) -> bool:
        """A result that was carried is shown once, in its latest place."""
        successor = self.successors.get(entry.key)
        was_carried = successor is not None and successor.record.carried
        return entry.is_result and entry.record.kind not in _ABOUT_SCOPES and not was_carried

    def original(self, entry: Entry) -> Entry:
        """The result as it was recorded when the effect was made."""
        while entry.record.carried and entry.record.origin in self.by_key:
            entry = self.by_key[entry.record.origin]
        return entry

    def latest(self, note: Entry) -> Entry | None:
        """The result of the effect that a note is about, in its latest place."""
        key = note.key_in(RESULT)
        while (successor := self.successors.get(key)) is not None:
            was_made_afresh = key in self.by_key and not successor.record.carried
            if was_made_afresh:
                break
            key = successor.key
        return self.by_key.get(key)

    def is_before_upgrade(self, entry: Entry) -> bool:
        """Whether older code than the run's latest made this effect."""
        original = self.original(entry)
        return original.record.carried or generation_of(original.scope) <= self._last_old_generation

    @cached_property
    def _last_old_generation(self) -> int:
        upgrades = [e.scope for e in self.entries if e.record.kind is Kind.UPGRADE]
        generations = [0, *map(generation_of, upgrades)]
        return generations[-2] if upgrades else -1

    def final(self, id: str) -> str:
        """The id by which a Session is shown: a draft goes by that of its final form."""
        return self._finals.get(id, id)

    def place(self, item: Record) -> Node | None:
        """The Session that a record made, or else the one that it was given."""
        id = item.node or item.input
        return self.sessions[self.final(id)] if id else None

    def parents(self, node: Node) -> tuple[Node, ...]:
        if not node.parents:
            return self._detached.get(node.id, ())
        if not self._finals:
            return node.parents
        return tuple([self.sessions[self.final(parent.id)] for parent in node.parents])

    @cached_property
    def _detached(self) -> dict[str, tuple[Node, ...]]:
        """`detach` keeps no link, so its source is found by what the two have in common."""
        wanted: dict[str, list[Node]] = defaultdict(list)
        for node in self.sessions.values():
            if node.step.op == "detach" and node.step.chunks and node is not self.input:
                wanted[node.step.chunks[-1].id].append(node)
        if not wanted:
            return {}
        sources: dict[str, tuple[Node, ...]] = {}
        for id in self.made_by:
            source = self.sessions[id]
            if not source.step.chunks:
                continue
            for node in wanted.get(source.step.chunks[-1].id, ()):
                descends_from_it = source.root is node.step
                is_best_so_far = node.id not in sources or source.tree == node.tree
                if is_best_so_far and not descends_from_it:
                    sources[node.id] = (source,)
        return sources

    def lineage(self, tips: Iterable[Node]) -> list[Node]:
        """The tips and their ancestors, parents first, with each merged branch in one piece."""
        order: list[Node] = []
        seen: set[str] = set()
        for tip in tips:
            if tip.id in seen:
                continue
            seen.add(tip.id)
            stack = [(tip, iter(self.parents(tip)))]
            while stack:
                for parent in stack[-1][1]:
                    if parent.id not in seen:
                        seen.add(parent.id)
                        stack.append((parent, iter(self.parents(parent))))
                        break
                else:
                    order.append(stack.pop()[0])
        return order

    @cached_property
    def nodes(self) -> list[Node]:
        """Every Session but the drafts, parents first, and otherwise in the order of recording."""
        shown = (e for e in self.entries if self._is_shown(e) or self._is_open_note(e))
        ids = [id for e in shown for id in (e.record.input, e.record.node) if id]
        tips = [self.input, *[self.sessions[self.final(id)] for id in dict.fromkeys(ids)]]
        return self.lineage([*tips, self.result or self.input])

    def _is_open_note(self, entry: Entry) -> bool:
        """Whether it is a note on an effect that no other has taken the place of."""
        return not entry.is_result and entry.key_in(RESULT) not in self.successors

    @cached_property
    def own(self) -> list[Node]:
        """The Sessions that this run made."""
        return [n for n in self.nodes if self.roles[n.id] != "earlier" and n is not self.input]

    @cached_property
    def roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {}
        if self.result is not None:
            roles = {node.id: "kept" for node in self.lineage([self.result])}
        roles |= {node.id: "earlier" for node in self.lineage([self.input])}
        roles[self.input.id] = "open" if self.result is None else "kept"
        otherwise: Role = "open" if self.result is None else "discarded"
        checks = set() if self.result is None else _checks(self.nodes)
        for node in self.nodes:
            if node.id in roles:
                continue
            above = roles.get(node.parents[0].id) if node.parents else None
            starts_aside = above != "discarded" and (node.id in checks or _starts_aside(node))
            roles[node.id] = "aside" if above == "aside" or starts_aside else otherwise
        return roles

    @cached_property
    def notes(self) -> dict[str, list[Entry]]:
        """By Session, the results that were given it and made none: decisions and failures."""
        notes: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.results:
            if entry.record.input and not entry.record.node:
                notes[self.final(entry.record.input)].append(entry)
        return notes

    @cached_property
    def by_key(self) -> dict[str, Entry]:
        return {entry.key: entry for entry in self.entries}

    @cached_property
    def ends(self) -> list[Node]:
        """The result; or else where the run waits, failed or last got to."""
        if self.result is not None:
            return [self.result]
        keys = [key for key in (*self.state.pending, *self.state.retry) if key in self.by_key]
        stops = [self.by_key[key].record for key in keys]
        places = [place for item in stops if (place := self.place(item))]
        if self.state.fault is not None and (site := self.state.fault.site) is not None:
            return list(dict.fromkeys([self._failed_at(site), *places]))
        return places or [self._latest_in("") or self.input]

    def _failed_at(self, site: Site) -> Node:
        """Where the call that failed was made, or else how far the workflow that failed had got."""
        for key in self.state.retry:
            call = self.by_key.get(key)
            is_inside = call is not None and call.is_call and call.scope.startswith(site.scope)
            if call and is_inside and (place := self.place(call.record)):
                return place
        if latest := self._latest_in(site.scope):
            return latest
        given = self.sessions.get(self.final(site.session))
        around = (self._latest_in(scope) for scope in upwards(site.scope))
        return given or next(filter(None, around), self.input)

    def _latest_in(self, scope: str) -> Node | None:
        inside = (entry for entry in reversed(self.results) if entry.scope.startswith(scope))
        return next((place for entry in inside if (place := self.place(entry.record))), None)

    def find(self, id: str) -> Node:
        """The Session with this id, or with the only id that starts so."""
        whole = isinstance(id, str) and id in self.sessions
        found = {id} if whole else _starting(id, self.sessions)
        if len(found) != 1:
            problem = "several Sessions" if found else "no Session"
            raise NotFound(f"Run {self.id} has {problem} with the id {id!r}. Give a whole id.")
        return self.sessions[self.final(found.pop())]

    def is_stale(self) -> bool:
        last = self.entries[-1].seq if self.entries else 0
        return self.store.run(self.id) != self.row or bool(self.store.rows(self.id, after=last))


def _starting(prefix: object, ids: Iterable[str]) -> set[str]:
    if not isinstance(prefix, str) or len(prefix) < _SHORTEST_PREFIX:
        return set()
    return {id for id in ids if id.startswith(prefix)}


def _starts_aside(node: Node) -> bool:
    # A workflow that is called as a tool gets a branch. Summarising and extracting facts do not.
    step = node.step
    return step.op == "aside" or (step.op == "delegate" and step.branch is None)


def _checks(nodes: list[Node]) -> set[str]:
    """Tool steps that changed no file and led to nothing but their like, such as a run of tests."""
    checks: set[str] = set()
    built_on: set[str] = set()
    for node in reversed(nodes):
        step = node.step
        is_step = step.op == "tool" and step.chunks[0].detail.index is None
        if is_step and step.tree is None and node.id not in built_on:
            checks.add(node.id)
        elif node.parents:
            built_on.add(node.parents[0].id)
    return checks


def _finals(sessions: Iterable[Node]) -> dict[str, str]:
    """By the id of each draft, that of its final form."""
    forms: dict[object, list[Node]] = defaultdict(list)
    for node in sessions:
        step = node.step
        if step.op != "tool" or not (index := step.chunks[0].detail.index):
            continue
        turn = node
        results = 0
        while turn.step.op == "tool":
            turn = turn.parents[0]
            results += 1
        same = forms[turn.id, step.receipt, step.chunks[0].id]
        follows_all_earlier_results = results > index
        if follows_all_earlier_results:
            same.insert(0, node)
        else:
            same.append(node)
    return {draft.id: same[0].id for same in forms.values() for draft in same[1:]}


def spent(item: Record) -> Usage:
    """What a record cost this run. A result that a rerun took over cost it nothing."""
    return NOTHING if item.usage is None or item.reused else item.usage


def failure(item: Record) -> str | None:
    return stated(item.fault)


def wording(chunk: ChunkData) -> str:
    """A chunk's text, with the calls that it makes."""
    if chunk.kind != "tool_call":
        return chunk.text
    calls = [f"{call.name}({call.arguments})" for call in chunk.detail.calls]
    return "\n".join(filter(None, [chunk.text, *calls]))
