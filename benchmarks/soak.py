"""Many runs of every kind in one process, and what the process holds before and after them.

python benchmarks/soak.py [RUNS [WARM_UP]]

It exits with 1 if anything leaked. It takes a few minutes.
"""

import asyncio
import gc
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from aiohttp import web

import anabranch as ab
from anabranch._run import order, verdicts
from anabranch.sandboxes import confinement_available
from anabranch.sandboxes._local import stash
from anabranch.tools import shell, write_file

# With more boxes allowed, how many are kept depends on when Python collects a finished branch.
SANDBOX = ab.Sandbox("local" if confinement_available() else "local:unconfined", concurrency=1)


async def complete(request):
    """Calls the first tool once, then answers."""
    body = await request.json()
    last = body["messages"][-1]
    if "refuse" in str(last["content"]):
        return web.json_response({"error": {"message": "No."}}, status=400)
    if "dawdle" in str(last["content"]):
        await asyncio.sleep(5)
    delta = {"content": '{"stars": 4}'}
    if body.get("tools") and last["role"] != "tool":
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"n": 2}'}
        delta = {"tool_calls": [{"index": 0, "id": "c", "function": function}]}
    choice = {"index": 0, "delta": delta, "finish_reason": "stop"}
    event = {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}
    text = f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"
    return web.Response(text=text, content_type="text/event-stream")


def serve(listener):
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, sock=listener, print=None, handler_cancellation=True, shutdown_timeout=0.1)


@dataclass
class Rating:
    stars: int


@ab.tool
def double(ctx: ab.ToolContext, n: int) -> int:
    """Double a number."""
    ctx.workspace.write("n.txt", str(n))
    return 2 * n


@ab.tool(approve=True)
async def pay(n: int) -> str:
    """Pay an amount."""
    return f"Paid {n}."


@ab.step
def look_up(text: str) -> int:
    return len(text)


plain, cashier = ab.Agent("Answer."), ab.Agent("Pay.", tools=[pay])
keyed = ab.Model("openai:mock", api_key="another-made-up-key")
memory = ab.Memory(scope="soak", embeddings=False)


def bare(task):
    # Built afresh, as a request handler would.
    def triple(n: int) -> int:
        """Triple a number."""
        return 3 * n

    agent = ab.Agent(f"Rate {task.text}.", ab.Model("openai:mock"), tools=[triple], output=Rating)
    assert agent(task).output == Rating(4)


def recorded(task):
    @ab.workflow
    def flow(session):
        session = session.say(f"{ab.now()} {look_up(session.text)}")
        return session.merge(*ab.parallel(session, [ab.Agent("Work.", tools=[double]), plain]))

    run = ab.run(flow, task)
    assert ab.replay(flow, run.id).result.files["n.txt"] == b"2"


def failing(task):
    try:
        ab.run(plain, task.say("refuse"))
    except ab.ModelError:
        return
    raise AssertionError("The run should have failed.")


def approved(task):
    run = ab.run(cashier, task)
    run.approve(run.pending[0].id)
    assert ab.run(cashier, id=run.id).status == "done"


def abandoned(task):
    @ab.workflow
    def flow(session):
        return ab.ask(session, "Well?")

    assert ab.run(flow, task, deps=bytearray(10_000)).status == "paused"


def interrupted(task):
    with ab.stream(plain, task) as events:
        next(event for event in events if event.type == "request")
    events.run.cancel()


def remembering(task):
    assert ab.run(ab.workflow(memory.recall), task).status == "done"


def commands(task):
    @ab.workflow
    def flow(session):
        session = write_file.call(session, path="in", content=session.text)
        return shell.call(session, command='cp in out; touch "$TMPDIR/scratch"')

    assert ab.run(flow, task.to(SANDBOX)).result.files["out"] == task.text.encode()


async def gathered(task):
    assert len(await asyncio.gather(plain.acall(task), plain.acall(task))) == 2


async def raced(task):
    @ab.workflow
    async def flow(session):
        async def slow(session):
            return await plain.acall(session.say("dawdle"))

        with suppress(ab.Timeout), ab.timeout(0.002):
            await slow(session)
        return await ab.arace(session, [slow, plain])

    assert (await ab.arun(flow, task)).status == "done"


def in_a_new_loop(task):
    assert asyncio.run(ab.arun(plain, task, model=keyed)).status == "done"


KINDS = [bare, recorded, failing, approved, abandoned, interrupted, remembering, gathered]
KINDS = [*KINDS, *KINDS, *KINDS, raced, in_a_new_loop, commands]


def soak(loop, numbers):
    for number in numbers:
        task = ab.Session(f"Task {number}. " * 50, files={"notes.txt": f"{number}\n" * 100})
        if asyncio.iscoroutine(work := KINDS[number % len(KINDS)](task)):
            loop.run_until_complete(work)


def empty_bounded_caches():
    """Some take longer to fill than the soak runs, and would hide a small leak or look like one."""
    assert len(verdicts.checks) <= 1000 and len(order.known_models) <= 1000
    verdicts.checks.clear()
    order.known_models.clear()
    wrapper = type(lru_cache(print))
    for item in gc.get_objects():
        if type(item) is wrapper and item.cache_info().maxsize is not None:
            item.cache_clear()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def held(loop, temporary):
    """What the process holds once idle threads have ended."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline and any(
        thread.name == "anabranch-call" for thread in threading.enumerate()
    ):
        loop.run_until_complete(asyncio.sleep(0.1))
    empty_bounded_caches()
    gc.collect()
    stash.empty_trash()  # as the next command would, for a branch that was collected only now
    files = Counter()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            files["sockets" if os.readlink(descriptor).startswith("socket:") else "other"] += 1
    return {
        "threads": threading.active_count(),
        "sockets": files["sockets"],
        "other descriptors": files["other"],
        "child processes": len(
            [p for f in Path("/proc/self/task").glob("*/children") for p in f.read_text().split()]
        ),
        "temporary entries": sum(len(a) + len(b) for _, a, b in os.walk(temporary)),
        "live Sessions": sum(type(item) is ab.Session for item in gc.get_objects()),
        "memory blocks": sys.getallocatedblocks(),
        "resident KiB": int(Path("/proc/self/statm").read_text().split()[1])
        * (os.sysconf("SC_PAGESIZE") // 1024),
    }


def main(runs=10_000, warm_up=1_000):
    listener = socket.create_server(("127.0.0.1", 0))
    server = multiprocessing.get_context("fork").Process(target=serve, args=[listener], daemon=True)
    server.start()
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(temporary := f"{folder}/tmp")
        tempfile.tempdir = temporary
        os.environ.update(
            TMPDIR=temporary,
            ANABRANCH_STORE=f"{folder}/store",
            ANABRANCH_MODEL="openai:mock",
            OPENAI_API_KEY="not-a-real-key",
            OPENAI_BASE_URL=f"http://127.0.0.1:{listener.getsockname()[1]}/v1",
        )
        memory.add("Task 1 is done.")
        loop = asyncio.new_event_loop()
        soak(loop, range(warm_up))
        before = held(loop, temporary)
        soak(loop, range(warm_up, warm_up + runs))
        after = held(loop, temporary)
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
    server.terminate()
    # Pooled connections, and the cancelled timers that asyncio drops in batches, hold the context
    # of a few recent calls. The allocator and SQLite's cache keep pages.
    slack = {
        "sockets": 4,
        "live Sessions": 50,
        "memory blocks": 3000,
        "resident KiB": 8192,
    }
    leaks = [name for name in before if after[name] - before[name] > slack.get(name, 0)]
    print(f"{runs:,} runs, after {warm_up:,} to warm up\n{'':18}{'before':>10}{'after':>10}")
    for name in before:
        print(f"{name:18}{before[name]:>10,}{after[name]:>10,}{'  LEAK' * (name in leaks)}")
    return bool(leaks)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
