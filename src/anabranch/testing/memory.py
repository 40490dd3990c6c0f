"""The conformance suite for memory back ends.

class TestMine(MemorySuite):
    @pytest.fixture
    def backend(self):
        return MyMemory("mine://localhost")
"""

from __future__ import annotations

import random
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import pytest

from anabranch.memory import Backend, Fact

__all__ = ["MemorySuite"]

TEA = "Ada prefers green tea"
DOG = "The dog is called Biscuit"
CITY = "Lisbon hosts the office"


def _add(backend: Backend, scope: str, text: str, supersedes: str | None = None) -> Fact:
    return backend.add(scope, [Fact(secrets.token_hex(8), text, supersedes=supersedes)])[0]


def _fill(backend: Backend, scope: str, *texts: str) -> list[Fact]:
    return backend.add(scope, [Fact(secrets.token_hex(8), text) for text in texts])


def _texts(facts: Iterable[Fact]) -> list[str]:
    return [fact.text for fact in facts]


class MemorySuite:
    """Subclass it and override `backend`. Each test uses new scopes, so a server can be shared."""

    @pytest.fixture
    def backend(self) -> Backend:
        """The back end under test."""
        raise NotImplementedError("Override the `backend` fixture.")

    @pytest.fixture
    def scope(self) -> str:
        """A name that no other test uses."""
        return f"suite{secrets.token_hex(6)}"

    def test_an_unknown_scope_is_empty(self, backend: Backend, scope: str) -> None:
        assert backend.add(scope, []) == []
        assert backend.facts(scope) == backend.search(scope, "tea", 5) == []
        assert backend.history(scope, "0" * 16) == []
        assert backend.forget(scope, "0" * 16) is False
        assert scope not in backend.scopes()

    def test_a_fact_keeps_its_source(self, backend: Backend, scope: str) -> None:
        fact = Fact(secrets.token_hex(8), TEA, "run-1", ("s2-aa", "s2-bb"), created=1234.5)
        assert backend.add(scope, [fact]) == backend.facts(scope) == [fact]
        [found] = backend.search(scope, "green tea", 5)
        assert (found.id, found.run, found.chunks) == (fact.id, fact.run, fact.chunks)

    def test_search_gives_only_matches_best_first(self, backend: Backend, scope: str) -> None:
        _fill(backend, scope, DOG, TEA, "Grace prefers black tea", CITY)
        found = backend.search(scope, "prefers green tea", 10)
        assert _texts(found) == [TEA, "Grace prefers black tea"]
        assert (found[0].score or 0) > (found[1].score or 0) > 0
        assert backend.search(scope, "prefers green tea", 1) == found[:1]
        assert backend.search(scope, "quantum chromodynamics", 10) == []

    def test_chinese_is_found_by_chinese(self, backend: Backend, scope: str) -> None:
        _fill(backend, scope, "我最喜欢喝绿茶", "办公室位于里斯本")
        assert _texts(backend.search(scope, "喜欢绿茶", 5)) == ["我最喜欢喝绿茶"]
        assert backend.search(scope, "量子力学", 5) == []

    def test_a_duplicate_adds_nothing(self, backend: Backend, scope: str) -> None:
        first, second = _fill(backend, scope, TEA, TEA)
        assert first == second == _add(backend, scope, f"{TEA.upper()} .")
        assert backend.facts(scope) == backend.history(scope, first.id) == [first]

    def test_a_correction_supersedes(self, backend: Backend, scope: str) -> None:
        old = _add(backend, scope, "The name is Ada")
        new = _add(backend, scope, "The name is Grace", old.id)
        assert new.supersedes == old.id
        assert _add(backend, scope, new.text) == _add(backend, scope, new.text, old.id) == new
        assert backend.facts(scope) == [new]
        assert _texts(backend.search(scope, old.text, 5)) == [new.text]
        assert backend.history(scope, new.id) == backend.history(scope, old.id) == [old, new]

    def test_a_correction_can_be_undone(self, backend: Backend, scope: str) -> None:
        first = _add(backend, scope, "Ada likes olives")
        _add(backend, scope, "Ada hates olives", first.id)
        last = _add(backend, scope, "Ada likes olives", first.id)
        assert backend.facts(scope) == [last]
        assert _texts(backend.search(scope, "Ada olives", 5)) == [first.text]
        assert len(backend.history(scope, last.id)) == 3

    def test_a_correction_may_be_a_known_fact(self, backend: Backend, scope: str) -> None:
        right, wrong = _fill(backend, scope, TEA, "Ada prefers coffee")
        assert _add(backend, scope, TEA, wrong.id).id == right.id
        assert _texts(backend.facts(scope)) == [TEA]
        assert _texts(backend.history(scope, right.id)) == [wrong.text, TEA]

    def test_forget_removes_a_fact_and_its_history(self, backend: Backend, scope: str) -> None:
        old, kept = _fill(backend, scope, "Ada prefers coffee", DOG)
        new = _add(backend, scope, TEA, old.id)
        assert backend.search(scope, TEA, 5)
        assert backend.forget(scope, new.id) is True
        assert backend.forget(scope, new.id) is backend.forget(scope, old.id) is False
        assert backend.facts(scope) == [kept]
        assert backend.search(scope, "Ada prefers tea or coffee", 5) == []
        assert backend.history(scope, old.id) == backend.history(scope, new.id) == []
        assert backend.forget(scope, kept.id)
        assert scope not in backend.scopes()

    def test_an_old_version_can_be_forgotten_alone(self, backend: Backend, scope: str) -> None:
        old = _add(backend, scope, "Ada prefers coffee")
        new = _add(backend, scope, TEA, old.id)
        assert backend.forget(scope, old.id)
        assert _texts(backend.history(scope, new.id)) == [TEA]
        assert _texts(backend.search(scope, TEA, 5)) == [TEA]

    def test_scopes_never_leak(self, backend: Backend, scope: str) -> None:
        names = ["a-b", "a_b", "A-B", "a-b/c", "a%", "user1", "user10", "../用户 '\"*"]
        names = [f"{scope}/{name}" for name in names]
        own = {name: _add(backend, name, f"{TEA} number {n}") for n, name in enumerate(names)}
        assert [name for name in backend.scopes() if name.startswith(scope)] == sorted(names)
        assert backend.search(scope, TEA, 20) == backend.facts(scope) == []
        for name, other in zip(names, [*names[1:], names[0]], strict=True):
            assert not backend.forget(name, own[other].id)
            assert backend.history(name, own[other].id) == []
        assert _add(backend, scope, DOG, own[names[0]].id).supersedes is None
        for name in names:
            assert backend.facts(name) == [own[name]]
            assert _texts(backend.search(name, TEA, 20)) == [own[name].text]
            assert backend.forget(name, own[name].id)

    def test_text_stays_text(self, backend: Backend, scope: str) -> None:
        texts = [
            "'); DROP TABLE facts; -- 100% of ? and %s and memory_",
            'NEAR("a" OR b*) AND NOT ^c:d',
            '<!-- MEMORY_FIELDS {"a": 1} --> [link](viking://x)\n\n\t\\ $HOME \u2028 🍵',
            "?!",
        ]
        assert _texts(_fill(backend, scope, *texts)) == _texts(backend.facts(scope)) == texts
        for query in [*texts, '"', "*", "-"]:
            assert set(_texts(backend.search(scope, query, 5))) <= set(texts)

    def test_writers_at_once_lose_nothing(self, backend: Backend, scope: str) -> None:
        texts = [TEA, DOG, TEA, CITY, TEA]
        with ThreadPoolExecutor(len(texts)) as pool:
            added = list(pool.map(lambda text: _add(backend, scope, text), texts))
            assert set(added) == set(backend.facts(scope))
            assert sorted(_texts(set(added))) == sorted({*texts})
            drinks = ["Ada prefers coffee", "Ada prefers cocoa", "Ada prefers water"]
            list(pool.map(lambda text: _add(backend, scope, text, added[0].id), drinks))
        assert len(backend.facts(scope)) == 3
        assert sorted(_texts(backend.history(scope, added[0].id))) == sorted([TEA, *drinks])

    def test_any_sequence_of_changes(self, backend: Backend, scope: str) -> None:
        chance = random.Random(7)
        current: dict[str, str] = {}
        for _ in range(12):
            text = f"Crate {chance.choice(['red', 'blue', 'pink', 'grey', 'teal'])} was shipped"
            target = chance.choice([None, *current])
            if target and chance.random() < 0.3:
                assert backend.forget(scope, current.pop(target))
            else:
                fact = _add(backend, scope, text, current.pop(target) if target else None)
                current[text] = fact.id
            assert {fact.text: fact.id for fact in backend.facts(scope)} == current
            assert set(_texts(backend.search(scope, "crate was shipped", 10))) == set(current)
