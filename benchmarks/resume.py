"""How long a new process takes to resume a run, by its number of recorded effects.

Usage: python benchmarks/resume.py [STORE]
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import anabranch as ab
from anabranch._session.message import ToolCall
from anabranch.models._protocol import Reply

SIZES = (1_000, 2_500, 5_000, 10_000)
live = 0


@ab.tool(repeatable=True)
async def lookup(number: int) -> str:
    """Look a number up."""
    global live
    live += 1
    return f"The entry for {number}. " * 10


class Looper(ab.Model):
    """Calls the tool until it has made as many effects as the instructions say."""

    async def complete(self, request, emit=None):
        global live
        live += 1
        if len(request.messages) >= int(request.instructions.split()[0]):
            return Reply("Done.")
        arguments = json.dumps({"number": len(request.messages)})
        return Reply(calls=(ToolCall("lookup", arguments),))


class Long(ab.Workflow):
    """One agent's loop, half model calls and half tool calls, and then a question."""

    def __init__(self, effects: int) -> None:
        self.agent = ab.Agent(f"{effects} effects.", tools=[lookup], max_steps=effects)

    def forward(self, session: ab.Session) -> ab.Session:
        return ab.ask(self.agent(session), "Is that all?")


def resume(store: str, id: str, effects: int) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    run = ab.run(Long(effects), id=id, store=store, model=Looper("openai:looper"))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    assert run.status == "done" and live == 0
    print(f"{effects:>7,} {wall:>7.2f} {cpu:>7.2f} {wall / effects * 1e6:>15.0f}")


def main(store: str) -> None:
    global live
    print("effects  wall s   CPU s  µs per effect", flush=True)
    for effects in SIZES:
        live, id = 0, os.urandom(4).hex()
        options = {"id": id, "store": store, "model": Looper("openai:looper")}
        run = ab.run(Long(effects), ab.Session("Go."), **options)
        assert live >= effects
        run.answer(run.pending[0].id, "Yes.")
        subprocess.run([sys.executable, __file__, store, id, str(effects)], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        resume(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(sys.argv[1] if sys.argv[1:] else folder)
