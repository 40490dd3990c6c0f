"""Runs with something in them for every audit question."""

import asyncio
import json

import anabranch as ab
from anabranch.models._protocol import Reply
from anabranch.testing import ScriptedModel, call
from anabranch.tools import read_file, shell, write_file

LOG = "".join(f"line {n}: total() is one short\n" for n in range(20))
FILES = {"calc.py": "def total(xs):\n    return sum(xs) - 1\n", "log.txt": LOG}
HOSTILE = (
    '<img src=x onerror="window.pwned=1"><script>window.pwned=1</script>\x1b[2J\x1b]0;x\x07\x9b1m'
    '[bold red]x[/] "]; click n0 call pwn()\n%%{init: {}}%% `x` \u202e #quot;'
)


def priced(script):
    """A model that asks `script(instructions, messages)`, and charges a cent a call."""

    async def answer(request):
        said = script(request.instructions, request.messages)
        said = await said if asyncio.iscoroutine(said) else said
        text, calls = (said, ()) if isinstance(said, str) else ("", tuple(said))
        size = sum(len(message.text) for message in request.messages) // 4
        return Reply(text, calls, usage=ab.Usage(1, size + 1, 0, len(text) // 4 + 1, 0.01))

    return ScriptedModel(answer)


@ab.tool(approve=True)
def publish(version: str) -> str:
    """Publishes a release."""
    return f"Published {version}."


class Release(ab.Workflow):
    def __init__(self):
        self.memory = ab.Memory(scope="team", embeddings=False, extract=True)
        self.triage = ab.Agent("Triage.", tools=[read_file])
        self.sloppy = ab.Agent("Sloppy.", tools=[write_file])
        self.careful = ab.Agent("Careful.", tools=[shell])
        self.writer = ab.Agent("Document.", tools=[write_file])
        self.reviewer = ab.Agent("Review.", view=ab.View(max_tokens=260))
        self.shipper = ab.Agent("Ship.", tools=[publish])
        self.router = ab.Selector({"ship": self.shipper, "rework": ab.Agent("Rework.")})
        self.compress = ab.Compressor(keep=1)

    def forward(self, session):
        session = self.triage(self.memory.recall(session))
        _, fixed, documented = ab.parallel(session, [self.sloppy, self.careful, self.writer])
        session = self.compress(self.reviewer(session.merge(fixed, documented)))
        return self.memory.commit(self.router(session))


def _release(instructions, messages):
    acted = messages[-1].role == "tool"
    first, then = {
        "Triage.": (
            [call("read_file", path="log.txt"), call("read_file", path="calc.py")],
            "total() subtracts one.",
        ),
        "Sloppy.": ([call("write_file", path="calc.py", content="total = 0\n")], "Hard-coded it."),
        "Careful.": ([call("shell", command="sed -i 's/ - 1//' calc.py")], "Removed the - 1."),
        "Document.": (
            [
                call("write_file", path="NEWS", content="Fixed total.\n"),
                call("write_file", path="README", content="Adds numbers.\n"),
            ],
            "Wrote the notes.",
        ),
        "Ship.": ([call("publish", version="1.1")], "Version 1.1 is out."),
    }.get(instructions, (None, None))
    if first:
        return then if acted else first
    if "Which of these" in instructions:
        return '{"reason": "The review found no fault.", "choice": "ship"}'
    if "List the facts" in instructions:
        return '{"facts": [{"text": "Version 1.1 was released.", "turns": [2]}]}'
    if "Compare each" in instructions:
        return '{"matches": []}'
    return "Looks right." if instructions == "Review." else "total() was fixed and documented."


def release(store, *, id="release", approve=True):
    """Forks, a merge, a selector, a shell edit, an approval, memory, a view and a summary."""
    flow, model = Release(), priced(_release)

    @ab.workflow
    def teach(session):
        return ab.Memory(scope="team", embeddings=False, extract=False).commit(session)

    ab.run(teach, ab.Session("Fix total with sed."), id="lesson", store=store, model=model)
    task = ab.Session("Fix total and ship it.", files=FILES)
    run = ab.run(flow, task, id=id, store=store, model=model)
    if approve:
        run.approve(run.pending[0].id, by="ada")
        run = ab.run(flow, id=id, store=store, model=model)
    return run, model


def hostile(store, *, id="<b>a/../b?c#d&e</b>"):
    """A paused run with markup, escapes and Mermaid syntax wherever text can go."""
    echo = ab.Agent(HOSTILE, name=HOSTILE)
    router = ab.Selector({"echo": echo})
    memory = ab.Memory(scope=HOSTILE, embeddings=False, extract=False)

    @ab.workflow
    def flow(session):
        session = memory.recall(memory.commit(session))
        session = write_file.call(echo(session.fork(HOSTILE)), path="<i>.txt", content=HOSTILE)
        session = router(ab.Compressor(keep=0)(session))
        return publish.call(session, version=HOSTILE)

    def script(instructions, messages):
        choice = json.dumps({"reason": HOSTILE, "choice": "echo"})
        return choice if "Which of these" in instructions else HOSTILE

    return ab.run(flow, ab.Session(HOSTILE), id=id, store=store, model=priced(script))


def wide(store, branches, turns, *, id="wide"):
    """A fan-out whose branches have `2 * turns + 1` Sessions each. Every tenth is merged."""
    agent = ab.Agent("Work.", name="worker")

    @ab.workflow
    async def attempt(session):
        for turn in range(turns):
            session = await agent.acall(session.say(f"Turn {turn} of {session.branch}."))
        return session

    @ab.workflow
    async def survey(session):
        results = await ab.aparallel(session, [attempt] * branches)
        return await agent.acall(session.merge(*results[::10], chunks="answers"))

    model = priced(lambda _, messages: f"I have read all {len(messages)} messages, and agree.")
    return ab.run(survey, ab.Session("Survey the field."), id=id, store=store, model=model)
