"""The queries of the index, which both SQL stores share.

A page must cost the same among 200,000 runs as among 200. Each filter has an index, and the quick
plan reads the one with the fewest runs and checks the others run by run. Neither database can be
relied on to see which that is: SQLite has no statistics, and PostgreSQL's may be stale. So each
filter is counted, up to a bound, and the query is written so as to leave the planner no choice.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anabranch.stores import _format
from anabranch.stores._index import Query, Tags, spelled
from anabranch.stores._protocol import ThreadRow

_FEW = 2000
"""Up to so many runs can be fetched and sorted in a few milliseconds."""
_ALL = (1 << 63) - 1
_THREADS = "SELECT name, head, turn, tags, version, updated FROM {t}threads h"


class Sql(NamedTuple):
    """Part of a statement. `?` stands for a value, and `{t}` for the prefix of a table's name."""

    text: str
    values: Sequence[object] = ()


class Filter(NamedTuple):
    source: Sql
    """Selects the `run` and `created` of the runs that pass, by an index."""
    check: Sql
    """Whether the run `r` passes."""
    is_in_order: bool = True
    """Whether that index has them by age, so that a page of it can be read without a sort."""


_EVERY_RUN = Filter(Sql("SELECT n AS run, created FROM {t}runs"), Sql("1 = 1"))


class Finder:
    """`ask` runs a statement, and `having_terms` is the one filter that the databases differ in."""

    def __init__(
        self, ask: Callable[[Sql], list[Any]], having_terms: Callable[[Sequence[str]], Filter]
    ) -> None:
        self._ask = ask
        self._having_terms = having_terms

    def runs(self, query: Query) -> list[str]:
        """The ids of the runs that match, newest first."""
        if len(query.statuses) > 1:
            # An index is in order within one status only.
            pages = [self._page(query, status) for status in query.statuses]
            found = sorted((row for page in pages for row in page), reverse=True)[: query.limit]
        else:
            found = self._page(query, *query.statuses)
        return [id for _, _, id in found]

    def _page(self, query: Query, status: str | None = None) -> list[tuple[float, int, str]]:
        filters = [_having_tag(tag) for tag in spelled(query.tags)]
        for column, value in (("status", status), ("thread", query.thread)):
            if value is not None:
                filters.append(_having_column(column, value))
        if query.terms:
            filters.append(self._having_terms(query.terms))
        leader = self._narrowest(filters)
        checks = [one.check for one in filters if one is not leader]
        if query.without is not None:
            checks.append(_lacking_tag(query.without))
        if query.before is not None:
            sql = Sql("SELECT created, n FROM {t}runs WHERE id = ?", [query.before])
            if not (places := self._ask(sql)):
                return []
            checks.append(Sql("(d.created, d.run) < (?, ?)", places[0]))
        conditions = "".join(f" AND {check.text}" for check in checks)
        text = (
            f"SELECT d.created, d.run, r.id FROM ({leader.source.text}) d CROSS JOIN {{t}}runs r"
            f" WHERE r.n = d.run{conditions} ORDER BY d.created DESC, d.run DESC LIMIT ?"
        )
        values = [*leader.source.values, *(value for check in checks for value in check.values)]
        return self._ask(Sql(text, [*values, _bound(query.limit)]))

    def _narrowest(self, filters: list[Filter]) -> Filter:
        in_order = [one for one in filters if one.is_in_order]
        if len(filters) > 1 or filters != in_order:
            counts = [self._count(one.source) for one in filters]
            if min(counts) < _FEW:
                return filters[counts.index(min(counts))]
        return in_order[0] if in_order else _EVERY_RUN

    def _count(self, source: Sql) -> int:
        text = f"SELECT count(*) FROM ({source.text} LIMIT {_FEW}) few"
        count: int = self._ask(Sql(text, source.values))[0][0]
        return count

    def thread(self, name: str) -> ThreadRow | None:
        found = self._ask(Sql(f"{_THREADS} WHERE name = ?", [name]))
        return _thread_row(*found[0]) if found else None

    def threads(self, tags: Tags, before: ThreadRow | None, limit: int | None) -> list[ThreadRow]:
        values: list[object] = [*spelled(tags)]
        conditions = ["name IN (SELECT thread FROM {t}thread_tags WHERE tag = ?)"] * len(values)
        if before is not None:
            conditions.append("(updated, name) < (?, ?)")
            values += [before.updated, before.name]
        where = " AND ".join(conditions) or "1 = 1"
        text = f"{_THREADS} WHERE {where} ORDER BY updated DESC, name DESC LIMIT ?"
        return [_thread_row(*row) for row in self._ask(Sql(text, [*values, _bound(limit)]))]


def _having_tag(tag: str) -> Filter:
    source = Sql("SELECT run, created FROM {t}tags WHERE tag = ?", [tag])
    check = Sql("(SELECT 1 FROM {t}tags WHERE run = r.n AND tag = ?) = 1", [tag])
    return Filter(source, check)


def _lacking_tag(name: str) -> Sql:
    start = f"{name}="
    is_named_so = f"substr(tag, 1, {len(start)}) = ?"
    return Sql(f"(SELECT 1 FROM {{t}}tags WHERE run = r.n AND {is_named_so}) IS NULL", [start])


def _having_column(column: str, value: str) -> Filter:
    source = Sql(f"{_EVERY_RUN.source.text} WHERE {column} = ?", [value])
    return Filter(source, Sql(f"r.{column} || '' = ?", [value]))


def _bound(limit: int | None) -> int:
    return _ALL if limit is None else min(limit, _ALL)


def _thread_row(
    name: str, head: bytes, turn: str | None, tags: str, version: int, updated: float
) -> ThreadRow:
    return ThreadRow(name, _format.name(head), turn, json.loads(tags), version, updated)


def thread_columns(thread: ThreadRow) -> tuple[object, ...]:
    """A thread as its table has it."""
    (head,) = _format.raw_ids([thread.head])
    return thread.name, head, thread.turn, json.dumps(thread.tags), thread.version, thread.updated
