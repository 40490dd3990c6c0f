import random
import subprocess
import sys

from rich.console import Console
from support.cli import HOSTILE, Terminal, harmless, shell  # noqa: F401

import anabranch as ab
from anabranch.progress import Progress
from anabranch.testing import ScriptedModel, call

WIDE = f"""
    import asyncio, os
    import anabranch as ab
    from anabranch.progress import Progress
    from anabranch.testing import ScriptedModel

    class Team(ab.Workflow):
        worker = ab.Agent("Work.")

        async def attempt(self, session):
            session = await self.worker.acall(session)
            await released.wait()
            return session

        async def forward(self, session):
            work = asyncio.ensure_future(ab.aparallel(session, [self.attempt] * 300))
            await asyncio.to_thread(input)
            print("to stdout")
            released.set()
            return (await work)[0]

    released = asyncio.Event()
    with Progress() as progress:
        model = ScriptedModel(lambda request: {HOSTILE!r})
        ab.run(Team(), ab.Session("Go."), model=model, on_event=progress)
"""


def test_a_terminal_gets_a_bounded_tree(shell):  # noqa: F811
    script = shell.write("wide.py", WIDE)
    with Terminal(script, command=[sys.executable], rows=12, stdout=subprocess.PIPE) as terminal:
        terminal.expect("├─ ● attempt[0]")
        terminal.expect("292 more running", "\n")
        assert terminal.wait() == 0
        assert terminal.process.stdout.read() == b"to stdout\n"
    last = terminal.text[terminal.text.rindex("✓ Team") :].splitlines()
    assert len(last) <= 10 and last[0].endswith(f"{ab.list_runs()[0].usage.tokens:,} tokens")
    assert b"\x1b[2J" not in terminal.raw and b"\x1b]0" not in terminal.raw


def test_anything_else_gets_plain_lines(capsys):
    def look(up: str) -> str:
        raise ab.ToolError(HOSTILE)

    agent = ab.Agent("Look.", name="scout", tools=[look])
    model = ScriptedModel(call("look", up="a\nb"), "Done.")
    with Progress() as progress:
        run = ab.run(agent, ab.Session("Go."), id="a", model=model, on_event=progress)
    out, err = capsys.readouterr()
    start, tool, end = err.splitlines()
    assert (out, start, end) == ("", "scout: run a", f"scout: done, {run.usage.tokens} tokens")
    assert tool.startswith("scout: look failed: \\x1b[2J") and harmless(err)


def test_no_shape_of_run_outgrows_the_screen(capsys):
    chance, console, progress = random.Random(5), Console(height=14, width=60), Progress()
    heights = set()

    def shape(depth):
        if depth == 0 or chance.random() < 0.2:
            return ab.Agent("Work.")
        parts = [shape(depth - 1) for _ in range(chance.choice([1, 1, 2, 3, 5]))]
        if chance.random() < 0.4:
            return ab.Sequential(*parts)
        return ab.workflow(lambda session: ab.parallel(session, parts)[0])

    def watch(event):
        progress(event)
        heights.add(len(progress._render(console).plain.splitlines()))

    for _ in range(6):
        ab.run(shape(4), ab.Session("Go."), model=ScriptedModel(lambda _: "a\nb"), on_event=watch)
    assert 8 < max(heights) <= 12 and not progress._nodes
