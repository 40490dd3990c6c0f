"""The peer workloads at their size and at ten times it, and the cost of `import anabranch`.

Each figure is from a fresh process, against the peer benchmark's mock server.
"""

import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anabranch as ab

PEERS, PORT = Path(__file__).parent / "peers", 18300
sys.path.insert(0, str(PEERS))

import benchkit  # noqa: E402


def model(name):
    return ab.Model(f"openai:{name}", base_url=f"http://127.0.0.1:{PORT}/v1", api_key="unused")


def history(size):
    return ab.Session.from_messages(
        {"role": ("user", "assistant")[n % 2], "content": benchkit.history_text(n)}
        for n in range(size)
    )


def loop(steps):
    @ab.tool(repeatable=True)
    async def lookup(step: int) -> str:
        return benchkit.tool_result(step)

    return ab.Agent(
        "Look.", model(f"loop-{steps}"), tools=[lookup], max_steps=steps + 1
    ), ab.Session("Go.")


def agents(count):
    agent = ab.Agent("Answer.", model("sleep-500"))

    async def forward(session):
        return session.merge(*await agent.amap(session.say(f"task {n}") for n in range(count)))

    return ab.workflow(forward), history(50)


async def recorded(flow, session):
    with tempfile.TemporaryDirectory() as store:
        await ab.arun(ab.Agent("Warm up.", model("warmup")), ab.Session("Go."), store=store)
        began = time.process_time()
        await ab.arun(flow, session, store=store)
        return time.process_time() - began


def measure(workload, size):
    server = [sys.executable, PEERS / "mock_server.py", str(PORT)]
    with subprocess.Popen(server, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mock:
        mock.stdout.readline()
        seconds, peak = json.loads(
            subprocess.check_output([sys.executable, __file__, workload, str(size)])
        )
        sent = json.loads(mock.communicate()[0])["request_bytes"]
    print(f"| {workload} | {size:,} | {seconds:.2f} | {peak / 1e3:.0f} | {sent / 1e6:,.0f} |")


def fork_microseconds(size):
    base, times = history(size), []
    for _ in range(5):
        began = time.process_time()
        forks = [base.say(f"task {n}") for n in range(1000)]
        times.append((time.process_time() - began) / len(forks) * 1e6)
    return sorted(times)[2]


def import_seconds():
    code = "import time; t = time.process_time(); import anabranch; print(time.process_time() - t)"
    with tempfile.TemporaryDirectory() as bytecode:
        command = [sys.executable, "-E", "-X", f"pycache_prefix={bytecode}", "-c", code]
        return sorted(float(subprocess.check_output(command)) for _ in range(5))[2]


_, most = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 20_000), most))  # for the mock's sockets
if sys.argv[1:]:
    seconds = asyncio.run(recorded(*globals()[sys.argv[1]](int(sys.argv[2]))))
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
else:
    print("| Recorded | Size | CPU s | Peak MB | Sent MB |\n|---|--:|--:|--:|--:|")
    for case in (("loop", 200), ("loop", 2000), ("agents", 1000), ("agents", 10_000)):
        measure(*case)
    for size in (1000, 100_000):
        print(f"A fork of {size:,} messages: {fork_microseconds(size):.1f} microseconds")
    print(f"import anabranch: {import_seconds():.3f} s of CPU")
