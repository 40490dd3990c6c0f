"""A write that fails, as on a full disk, ends the run with a clear error and loses nothing."""

from functools import partial
from itertools import count

import pytest
from support import crashes

import anabranch as ab
from anabranch.stores import open_store


class Full:
    """A store that refuses `length` writes, from the one with this number on."""

    def __init__(self, first, length):
        self._store, self.refused, self.writes = open_store(None), range(first, first + length), 0

    def __getattr__(self, name):
        return getattr(self._store, name)

    def write(self, batch):
        self.writes += 1
        if self.writes - 1 in self.refused:
            raise ab.StoreError("The disk is full.")
        return self._store.write(batch)


@pytest.mark.parametrize("length", [1, 1000])
def test_every_write_fails_in_turn(length):
    trials = crashes.Trials(crashes.NESTED, None, 0)

    def lives(store):
        try:
            crashes.finish(trials.flow, trials.id, store)
        except ab.StoreError as error:
            assert str(error) == "The disk is full."
            yield

    for first in count():
        store = Full(first, length)
        trials.trial(partial(lives, store))
        if store.writes <= first:
            break
    assert trials.totals["kills"] > 15
    assert not any(trials.totals[name] for name in ("lost", "repeated", "different"))
