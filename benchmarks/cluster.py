"""How a run scales with workers, what a branch costs, and what a step writes to PostgreSQL."""

import asyncio
import sys
import time
from pathlib import Path

import anabranch as ab
from anabranch.temporal import Temporal
from anabranch.testing import ScriptedModel, call

SLOTS, BRANCHES, LATENCY = 8, 128, 3.0


class Wide(ab.Workflow):
    """The prompt says how many branches there are, and how long the model takes."""

    def __init__(self):
        self.agent = ab.Agent("Wait.", ScriptedModel(lambda r: self.reply(r.messages[0].text)))

    async def reply(self, prompt):
        return await asyncio.sleep(float(prompt.split()[1]), "done")

    def forward(self, session):
        return session.merge(*ab.parallel(session, [self.agent] * int(session.text.split()[0])))


def scaling(temporal, store):
    engine, flow = Temporal(temporal.address), f"{Path(__file__).resolve()}:Wide"

    def seconds(branches, latency):
        began = time.perf_counter()
        run = ab.run(Wide(), ab.Session(f"{branches} {latency}"), store=store, engine=engine)
        assert run.usage.requests == branches
        return time.perf_counter() - began

    times = {}
    for workers in (1, 4):
        while len(temporal.workers) < workers:
            temporal.worker(flow, store, SLOTS)
        time.sleep(5)
        seconds(64, 0.2)  # so that every worker has started and connected
        times[workers] = seconds(BRANCHES, LATENCY)
        print(f"{workers} worker(s), {BRANCHES} branches of {LATENCY:g} s: {times[workers]:.1f} s")
        print(f"  with no latency, 400 branches: {seconds(400, 0) / 400 * 1000:.1f} ms each")
    print(f"Four workers are {times[1] / times[4]:.2f} times as fast as one.")


def writes(database):
    """A step is one model call and one tool call with a result of 1 KB."""
    import psycopg

    for repeatable in (True, False):
        url, steps = database.database(), 200
        calls = iter([call("work", n=n) for n in range(steps)])
        work = ab.tool(lambda n: f"{n:04}" * 256, name="work", repeatable=repeatable)
        agent = ab.Agent("Work.", tools=[work], max_steps=steps + 1)
        ab.save_session(ab.Session("start"), store=url)
        with psycopg.connect(url, autocommit=True) as server:
            probe = "SELECT txid_current(), pg_current_wal_insert_lsn() - '0/0'"
            before, began = server.execute(probe).fetchone(), time.perf_counter()
            model = ScriptedModel(lambda request, calls=calls: next(calls, "done"))
            ab.run(agent, ab.Session("Go."), store=url, model=model)
            after, seconds = server.execute(probe).fetchone(), time.perf_counter() - began
        commits, wal = ((b - a) / steps for a, b in zip(before, after, strict=True))
        print(
            f"A step with repeatable={repeatable}: {commits:.1f} commits, "
            f"{wal / 1000:.1f} KB of WAL, {seconds / steps * 1000:.1f} ms"
        )


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from support.postgres import Postgres
    from support.temporal import Server

    with Postgres(fsync=True) as database, Server(durable=False) as temporal:
        scaling(temporal, database.url())
        temporal.stop_workers()
        writes(database)
