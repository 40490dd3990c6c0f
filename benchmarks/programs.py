"""Takes 5,000 random workflows through kills, outages, cancellations and deploys.

Most run on SQLite, and some on PostgreSQL and on Temporal, which `make services` installs.

Usage: python benchmarks/programs.py [PROGRAMS [FIRST_SEED]]
"""

import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import crashes, postgres, temporal, trials

BATCH = 50
ON_POSTGRES = 0.06
ON_TEMPORAL = 0.02


def main(programs: int = 5000, first: int = 0) -> int:
    began = time.monotonic()
    totals = Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        postgres.Postgres() as database,
        temporal.Server() as cluster,
    ):

        def run(start: int) -> dict:
            seeds = first + start, first + min(start + BATCH, programs)
            where = "SQLite"
            arguments = f"{folder}/{start}", seeds
            if start < programs * ON_TEMPORAL:
                where = "Temporal"
                arguments = database.database(), seeds, cluster.address
            elif start < programs * (ON_TEMPORAL + ON_POSTGRES):
                where = "PostgreSQL"
                arguments = database.database(), seeds
            try:
                found = crashes.drive(trials.in_random_programs, *arguments)
            except AssertionError as error:  # a trial hung, or something wrote to standard error
                return {"violations": [f"In seeds {seeds[0]} to {seeds[1] - 1}:\n{error}"]}
            return found | {where: found["programs"]}

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for found in pool.map(run, range(0, programs, BATCH)):
                for violation in found.pop("violations"):
                    print(violation, file=sys.stderr, flush=True)
                    totals["violations"] += 1
                totals.update(found)

    print(f"{totals['programs']:,} programs in {time.monotonic() - began:.0f} s")
    for title, name in {
        "on SQLite": "SQLite",
        "on PostgreSQL": "PostgreSQL",
        "on Temporal": "Temporal",
        "kills": "killed",
        "outages": "outage",
        "cancellations": "cancel",
        "upgrades": "upgrades",
        "of those, refused": "refused",
        "reruns": "reruns",
        "payments": "payments",
        "unknown outcomes": "unknown",
        "violations": "violations",
    }.items():
        print(f"{title + ':':20}{totals[name]:8,}")
    return bool(totals["violations"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
