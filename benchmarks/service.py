"""Many runs at once through `anabranch serve`, each followed by its own event stream.

A run is three model calls and two tool calls. A model call takes a second, in ten pieces.

Usage: python benchmarks/service.py [RUNS [STORE]]
"""

import asyncio
import json
import os
import resource
import secrets
import statistics
import sys
import tempfile
import time

import aiohttp

import anabranch as ab
from anabranch.models import Reply, ToolCall

CALLS, PIECES, LATENCY = 3, 10, 1.0


@ab.tool
def note(number: int) -> str:
    """Note a number."""
    return f"Noted {number}."


class Paced(ab.Model):
    async def complete(self, request, emit=None):
        for _ in range(PIECES):
            await asyncio.sleep(LATENCY / PIECES)
            emit("text", "word ")
        made = len(request.messages) // 2 + 1
        calls = (ToolCall("note", json.dumps({"number": made})),) if made < CALLS else ()
        return Reply("word " * PIECES, calls)


agent = ab.Agent("Take notes.", Paced("paced"), tools=[note])


async def client(http):
    """Seconds until the run was accepted, and until its stream had ended."""
    began = time.perf_counter()
    async with http.post("/runs", json={"prompt": "Go."}) as reply:
        id = (await reply.json())["id"]
    accepted = time.perf_counter() - began
    async with http.get(f"/runs/{id}/events") as reply:
        text = await reply.text()
    assert text.count("event: call\n") == 2 * CALLS - 1
    assert json.loads(text.rpartition("data: ")[2])["status"] == "done"
    return accepted, time.perf_counter() - began


async def measure(rounds, store):
    """The timings of the last round, and the CPU seconds that the server took in all."""
    token, before = secrets.token_hex(16), resource.getrusage(resource.RUSAGE_CHILDREN)
    server = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "anabranch", "serve", f"{__file__}:agent", "--store", store),
        *("--port", "0", "--max-runs", str(max(rounds))),
        env=os.environ | {"ANABRANCH_TOKEN": token, "ANABRANCH_MODEL": "openai:unused"},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        async with aiohttp.ClientSession(
            (await server.stdout.readline()).decode().strip(),
            connector=aiohttp.TCPConnector(limit=0),
            headers={"authorization": f"Bearer {token}"},
            raise_for_status=True,
        ) as http:
            for runs in rounds:
                timings = await asyncio.gather(*[client(http) for _ in range(runs)])
    finally:
        server.terminate()
        await server.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return timings, sum(after[:2]) - sum(before[:2])


async def main(runs, store):
    ((accepted, alone),), idle = await measure([1, 1], store)
    print(f"1 run: accepted in {accepted * 1000:.0f} ms, ended after {alone:.2f} s")
    timings, cpu = await measure([1, 1, runs], store)
    print(f"{runs} runs at once, each with {CALLS * LATENCY:.0f} s of model time:")
    for name, values in zip(("accepted", "ended"), zip(*timings, strict=True), strict=True):
        print(
            f"  {name} after {statistics.median(values):.2f} s (median), {max(values):.2f} s (last)"
        )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    megabytes = peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    print(f"  server: {(cpu - idle) / runs * 1000:.0f} ms of CPU a run, {megabytes:.0f} MB at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        count, place = [*sys.argv[1:], None, None][:2]
        asyncio.run(main(int(count or 200), place or folder))
