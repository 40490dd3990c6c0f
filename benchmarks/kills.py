"""Kills a workflow at random times, 1,000 times over, and counts lost and repeated effects.

Usage: python benchmarks/kills.py [STORE]
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import crashes

from anabranch.stores import care

KILLS = 1000


def main() -> int:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        store = sys.argv[1] if sys.argv[1:] else folder
        totals = crashes.drive(crashes.at_random_times, store, KILLS)
        damage = care.verify(store=store)
    print(f"{totals['kills']:,} kills in {totals['runs']} runs, {time.monotonic() - began:.0f} s")
    print(f"lost effects:              {totals['lost']}")
    print(f"repeated effects:          {totals['repeated']}")
    print(f"runs with another result:  {totals['different']}")
    print(f"damage in the store:       {len(damage)}")
    print(f"unknown outcomes settled:  {totals['unknown']}")
    return bool(totals["lost"] or totals["repeated"] or totals["different"] or damage)


if __name__ == "__main__":
    sys.exit(main())
