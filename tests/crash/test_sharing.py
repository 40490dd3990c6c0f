"""Many processes on one store."""

import os
import subprocess
import sys
import time

import pytest
from support import ROOT, crashes
from support.postgres import postgres  # noqa: F401

import anabranch as ab
from anabranch.stores import care

WORKER = """
import os, sys, traceback
import anabranch as ab
from anabranch.stores import care
from support import crashes

def work(number):
    trials = crashes.Trials(crashes.NESTED, sys.argv[1], number)
    for _ in range(2):
        # The next run shares its input with this one, which is garbage for a while.
        care.remove(trials.id, store=sys.argv[1])
        trials.trial(lambda: ())
    assert not any(trials.totals[name] for name in ("lost", "repeated", "different"))

for number in range(8):
    if not os.fork():
        work(number)
        sys.exit()
assert not any([os.wait()[1] for _ in range(8)])
"""


def start(code, *args):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    return subprocess.Popen([sys.executable, "-c", code, *args], env=env, stderr=subprocess.PIPE)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_eight_processes_beside_gc(kind, tmp_path, request):
    store = str(tmp_path) if kind == "sqlite" else request.getfixturevalue("postgres").database()
    collected = 0
    with start(WORKER, store) as workers:
        while workers.poll() is None:
            collected += care.gc(store=store).objects
            time.sleep(0.02)
        assert (workers.returncode, workers.stderr.read().decode()) == (0, "")
    runs = ab.list_runs(store=store)
    assert collected > 0 and len(runs) == 16
    assert all(run.result.files["start.txt"] == b"start" for run in runs)
    assert care.verify(store=store) == []


def test_a_workflow_outlasts_a_crash_of_postgres(postgres):  # noqa: F811
    trials = crashes.Trials(crashes.NESTED, postgres.database(), 0)
    write, writes = trials.store.write, []

    def crashing(batch):
        writes.append(batch)
        if len(writes) in (4, 15):
            postgres.restart()
        return write(batch)

    trials.store.write = crashing
    trials.trial(lambda: ())
    assert len(writes) > 15
    assert not any(trials.totals[name] for name in ("lost", "repeated", "different", "unknown"))
    assert ab.load_run(trials.id, store=trials.store).usage.requests == 3
