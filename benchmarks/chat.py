"""Many users at once through `anabranch serve`, each holding a thread of two turns.

In a turn the model calls a tool and then answers. It takes 0.3 s to a call or a first piece, and
writes twenty pieces in a second. Users arrive all at once, or spread over 20 s with
20 s, on average, between their turns.

Usage: python benchmarks/chat.py [THREADS [STORE]]
"""

import asyncio
import json
import os
import random
import resource
import statistics
import sys
import tempfile
import time

import aiohttp

import anabranch as ab
from anabranch.models import Reply, ToolCall
from anabranch.web import User

TURNS = 2
PIECES = 20
WAIT = 0.3
THINKING = 20


async def look_up(ctx: ab.ToolContext[str]) -> str:
    """Find the customer's booking."""
    return f"{ctx.deps} has seat 12A."


class Paced(ab.Model):
    async def complete(self, request, emit=None):
        await asyncio.sleep(WAIT)
        if request.messages[-1].role == "user":
            return Reply("", (ToolCall("look_up", "{}"),))
        for _ in range(PIECES):
            emit("text", "word ")
            await asyncio.sleep(1 / PIECES)
        return Reply("word " * PIECES)


agent = ab.Agent("Help.", Paced("paced"), tools=[look_up])


async def sign_in(request):
    name = request.headers["x-user"]
    return User(name, deps=name)


async def turn(http, user):
    """Seconds until its first text, and until its end."""
    began = time.perf_counter()
    first = None
    headers = {"x-user": user, "accept": "text/event-stream"}
    async with http.post("/threads/t/turns", json={"prompt": "My seat?"}, headers=headers) as reply:
        async for line in reply.content:
            if first is None and line == b"event: text\n":
                first = time.perf_counter() - began
            if line.startswith(b"data: "):
                last = line
    call, answer = json.loads(last.removeprefix(b"data: "))["parts"]
    assert (call["result"], answer["text"]) == (f"{user} has seat 12A.", "word " * PIECES)
    return first, time.perf_counter() - began


async def thread(http, user, thinking):
    chance = random.Random(user)
    timings = []
    await asyncio.sleep(chance.uniform(0, thinking))
    for number in range(TURNS):
        if number:
            await asyncio.sleep(chance.uniform(0, 2 * thinking))
        timings.append(await turn(http, user))
    return timings


async def measure(threads, thinking, store):
    """The timings of all turns, and the CPU seconds that the server took, its start included."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    server = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "anabranch", "serve", f"{__file__}:agent", "--store", store),
        *("--port", "0", "--max-runs", str(2 * threads), "--authenticate", f"{__file__}:sign_in"),
        env=os.environ | {"ANABRANCH_MODEL": "openai:unused"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        address = (await server.stdout.readline()).decode().partition("?")[0]
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(
            address, connector=connector, raise_for_status=True
        ) as http:
            batch = os.urandom(4).hex()
            await turn(http, batch)
            users = [thread(http, f"{batch}-{number}", thinking) for number in range(threads)]
            timings = [one for own in await asyncio.gather(*users) for one in own]
    finally:
        server.terminate()
        await server.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return timings, sum(after[:2]) - sum(before[:2])


def spread(values):
    slow = statistics.quantiles(values, n=20, method="inclusive")[-1]
    return f"{statistics.median(values):.2f} s (median), {slow:.2f} s (95th percentile)"


async def main(threads, store):
    print(f"The model alone takes {2 * WAIT:.1f} s to the first text, {2 * WAIT + 1:.1f} s in all.")
    start = None
    for count, thinking in ((1, 0), (threads, THINKING), (threads, 0)):
        timings, cpu = await measure(count, thinking, store)
        first, ended = zip(*timings, strict=True)
        print(f"{count} threads of {TURNS} turns, {thinking} s between turns:")
        print(f"  first text after {spread(first)}\n  ended after {spread(ended)}")
        if start is None:
            start = cpu
        else:
            print(f"  server: {(cpu - start) / ((count - 1) * TURNS) * 1000:.0f} ms of CPU a turn")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    megabytes = peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    print(f"The server took {megabytes:.0f} MB at most.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        count, place = [*sys.argv[1:], None, None][:2]
        asyncio.run(main(int(count or 500), place or folder))
