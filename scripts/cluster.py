"""A throw-away cluster on loopback: PostgreSQL, Temporal and two workers. Ctrl-C removes it."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.postgres import Postgres  # noqa: E402
from support.temporal import Server  # noqa: E402

flow = sys.argv[1] if sys.argv[1:] else f"{ROOT}/examples/cluster.py:Survey"
signal.signal(signal.SIGTERM, signal.default_int_handler)
with suppress(KeyboardInterrupt), Postgres() as database, Server() as temporal:
    for _ in range(2):
        temporal.worker(flow, database.url())
    print(
        "The cluster is up. In another terminal:\n"
        f"  export ANABRANCH_STORE={database.url()}\n"
        f'  anabranch run {flow} "Bicycles" --temporal {temporal.address}\n'
        "  anabranch ui",
        flush=True,
    )
    signal.pause()
