"""Invariants 5, 6, 9 and 10 in random programs. `benchmarks/programs.py` runs many more."""

import pytest
from support import crashes, trials
from support.postgres import postgres, postgres_url  # noqa: F401
from support.temporal import temporal  # noqa: F401


def check(store, seeds, *cluster):
    totals = crashes.drive(trials.in_random_programs, str(store), seeds, *cluster)
    assert not totals["violations"], totals["violations"][0]
    return totals


def test_on_sqlite(tmp_path):
    totals = check(tmp_path, (0, 60))
    assert min(totals[what] for what in ("killed", "cancel", "outage", "upgrades", "reruns")) > 2


def test_on_postgres(postgres_url):  # noqa: F811
    assert check(postgres_url, (60, 75))["payments"] > 15


@pytest.mark.timeout(600)
def test_on_temporal(postgres_url, temporal):  # noqa: F811
    assert check(postgres_url, (75, 79), temporal.address)["payments"] > 4


@pytest.mark.timeout(600)
def test_a_time_out_that_a_worker_s_code_has_seen_is_not_withdrawn(postgres_url, temporal):  # noqa: F811
    for _ in range(3):  # which branch stops the other is a matter of timing
        check(postgres_url, (9038, 9039), temporal.address)
