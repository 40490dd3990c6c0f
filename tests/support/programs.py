"""Random workflows, and random edits of them. `trials.py` runs them and judges what they did.

A program is a tree of `Part`s. Every effect is logged outside the store under its part's label,
which no edit changes, and puts a token that is new each time into its result.
"""

import asyncio
import json
import os
import random
import time
from dataclasses import dataclass, replace

import anabranch as ab
from anabranch.models import Reply, ToolCall

LEAVES = "pay pay pay ship step dice ask agent boss nap decline flaky timeout fraud bug".split()  # noqa: SIM905
STOPPERS = ["race", "deadline", "wait_for"]
FANS = ["parallel", "collect", "map", "gather", "group"]
NESTS = [*STOPPERS, *FANS, "chain", "chain", "plain", "catch", "catch", "finally"]


@dataclass(frozen=True)
class Part:
    kind: str
    label: str
    parts: tuple = ()
    version: int = 0
    """Of its prompt and of its tools."""
    alias: str = ""
    """Added to the name of its agent or tool."""

    def walk(self):
        yield self
        for part in self.parts:
            yield from part.walk()

    def swapped(self, label, *others):
        """This tree, with the others in the place of one part."""
        parts = []
        for part in self.parts:
            parts += others if part.label == label else [part.swapped(label, *others)]
        return replace(self, parts=tuple(parts))


class World:
    """What lies outside the store. The ledger is a file, so it outlasts a kill."""

    path = ""
    life = 0
    outage = 0.0
    chance = random.Random()

    @classmethod
    def log(cls, verb, label, detail="-"):
        with open(cls.path, "a") as ledger:
            ledger.write(f"{verb} {label} {detail} {cls.life}\n")

    @classmethod
    def lines(cls):
        with open(cls.path) as ledger:
            return [line.split() for line in ledger]

    @classmethod
    def has(cls, verb, label):
        return any(line[:2] == [verb, label] for line in cls.lines())

    @classmethod
    def act(cls, verb, label):
        nonce = os.urandom(4).hex()
        cls.log(verb, label, nonce)
        return f"<{label}#{nonce}>"

    @classmethod
    def jitter(cls):
        return cls.chance.choice([0, 0, 0.0005, 0.002])


class Fraud(Exception):
    pass


class Bug(Exception):
    """Raised by the workflow's own code, until somebody mends it. Nothing catches it."""


def pay_plainly(label: str, how: str = "") -> str:
    is_first = not World.has("paid", label)
    token = World.act("paid", label)
    time.sleep(World.jitter())
    return _paid(token, how, is_first)


async def pay_async(label: str, how: str = "") -> str:
    is_first = not World.has("paid", label)
    token = World.act("paid", label)
    await asyncio.sleep(World.jitter())
    return _paid(token, how, is_first)


def _paid(token, how, is_first):
    if how == "timeout" and is_first:
        raise TimeoutError(token)
    if how == "decline" or (how == "flaky" and is_first):
        raise ValueError(token)
    return token


def paying(part, name="pay", **options):
    function = pay_plainly if len(part.label) % 2 else pay_async
    return ab.tool(function, name=name, version=part.version, **options)


async def lookup(label: str) -> str:
    await asyncio.sleep(World.jitter())
    return World.act("did", label)


@ab.step
async def fetch(label: str) -> str:
    await asyncio.sleep(World.jitter())
    return World.act("did", label)


@ab.step
async def check(label: str) -> None:
    await asyncio.sleep(World.jitter())
    if not World.has("mended", label):
        raise Fraud(label)


@ab.step
async def announce(label: str, course: str) -> None:
    """Tells the world which way the code went, and that all within that part is over."""
    World.log("took", label, course)


class Clerk(ab.Model):
    """Calls every tool that it was first offered, and then answers. It keeps no state."""

    async def complete(self, request, emit=None):
        label = request.instructions.split()[0]
        await asyncio.sleep(World.jitter())
        if World.chance.random() < World.outage:
            raise ab.ModelError("down")
        if request.messages[-1].role == "tool":
            return Reply(World.act("did", f"{label}.answer"))
        names = [tool.name for tool in request.tools if tool.name != "spare"]
        calls = [
            ToolCall(
                name,
                json.dumps({"task": "Go."} if "agent" in name else {"label": f"{label}.{name}"}),
            )
            for name in names
        ]
        return Reply(World.act("did", f"{label}.calls"), tuple(calls))


MODEL = Clerk("openai:clerk")


def agent(part, *more):
    tools = [ab.tool(lookup, repeatable=True, version=part.version), paying(part), *more]
    tools += [paying(part, "spare")] * (part.version % 2)
    name = f"agent_{part.label}{part.alias}"
    return ab.Agent(
        f"{part.label} is you, in version {part.version}.", MODEL, name=name, tools=tools
    )


def failure_of(error):
    """Names a caught failure, down to the try that made it."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return "_".join(f"{type(error).__name__} {error}".split())[:80]


def reraise_bugs(*errors):
    for error in errors:
        if isinstance(error, Bug):
            raise error
        if isinstance(error, ExceptionGroup) and error.subgroup(Bug):
            raise error


class Flow(ab.Workflow):
    """A part that has others inside it. A chain calls its leaves itself."""

    def __init__(self, part):
        self.name = part.kind
        self.part = part
        self.inner = [build(one) for one in part.parts]

    async def forward(self, session):
        return await getattr(self, f"run_{self.part.kind}")(session)

    def each(self, session):
        return [flow.acall(session) for flow in self.inner]

    async def took(self, session, course):
        await announce(self.part.label, course)
        return session

    async def run_chain(self, session):
        for part, flow in zip(self.part.parts, self.inner, strict=True):
            session = await (flow.acall(session) if flow else leaf(part, session))
        return session

    async def run_parallel(self, session):
        return session.merge(*await ab.aparallel(session, self.inner, limit=2))

    async def run_map(self, session):
        async def item(given):
            return await self.inner[int(given.text)].acall(given)

        items = [session.say(str(n)) for n in range(len(self.inner))]
        return session.merge(*await ab.workflow(item).amap(items))

    async def run_collect(self, session):
        results = await ab.aparallel(session, self.inner, errors="collect")
        errors = [one.error for one in results if isinstance(one, ab.Failure)]
        reraise_bugs(*errors)
        done = [one for one in results if isinstance(one, ab.Session)]
        return await self.took(session.merge(*done), "+".join(map(failure_of, errors)) or "ok")

    async def run_gather(self, session):
        return session.merge(*await asyncio.gather(*self.each(session)))

    async def run_group(self, session):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in self.each(session)]
        return session.merge(*(task.result() for task in tasks))

    async def run_race(self, session):
        won = await ab.arace(session, self.inner)
        return await self.took(won, won.branch.rpartition("[")[2])

    async def run_deadline(self, session):
        try:
            with ab.timeout(0.008):
                session = await self.inner[0].acall(session)
        except ab.Timeout:
            return await self.took(session, "late")
        return await self.took(session, "ok")

    async def run_wait_for(self, session):
        try:
            session = await asyncio.wait_for(self.inner[0].acall(session), 0.008)
        except TimeoutError:
            return await self.took(session, "late")
        return await self.took(session, "ok")

    async def run_catch(self, session):
        try:
            session = await self.inner[0].acall(session)
        except Exception as error:
            reraise_bugs(error)
            return await self.took(session, failure_of(error))
        return await self.took(session, "ok")

    async def run_finally(self, session):
        try:
            for flow in self.inner[:-1]:
                session = await flow.acall(session)
        finally:
            session = await self.inner[-1].acall(session)
        return session


class Plain(Flow):
    """A chain whose `forward` is plain Python, on a thread."""

    def forward(self, session):
        for flow in self.inner:
            session = flow(session)
        return session


async def leaf(part, session):
    label = part.label
    match part.kind:
        case "pay" | "decline" | "flaky" | "timeout":
            return await paying(part, f"pay{part.alias}").acall(session, label=label, how=part.kind)
        case "ship":
            return await paying(part, "ship", approve=True).acall(session, label=label)
        case "step":
            return session.say(await fetch(label))
        case "dice":
            await announce(label, f"{ab.now().timestamp()}/{ab.random()}")
        case "ask":
            answered = await ab.aask(session, f"Is {label} right?")
            assert answered.output == f"{label} is right.", "an answer went to another question"
            return answered
        case "nap":
            await ab.asleep(0.012)
        case "fraud":
            await check(label)
        case "bug" if not World.has("mended", label):
            raise Bug(label)
    return session


def build(part):
    """The workflow of a part, or None for a leaf that its chain calls itself."""
    if part.kind == "agent":
        return agent(part)
    if part.kind == "talker":
        return ab.Agent(f"{part.label} has no tools.", MODEL, name=f"agent_{part.label}")
    if part.kind == "boss":
        return agent(part, agent(replace(part, label=f"{part.label}s")))
    if part.kind in LEAVES:
        return None
    return (Plain if part.kind == "plain" else Flow)(part)


def random_program(chance):
    return _random_nest(chance, "chain", "p", depth=3)


def _random_nest(chance, kind, label, depth):
    size = 1 if kind in ("deadline", "wait_for", "catch") else chance.randint(2, 3)
    parts = [_random_part(chance, f"{label}{n}", depth - 1) for n in range(size)]
    if kind != "chain":
        parts = [one if one.parts else Part("chain", f"{one.label}c", (one,)) for one in parts]
    return Part(kind, label, tuple(parts))


def _random_part(chance, label, depth):
    if depth > 0 and chance.random() < 0.3 * depth + 0.1:
        return _random_nest(chance, chance.choice(NESTS), label, depth)
    return Part(chance.choice(LEAVES), label)


SAFE_EDITS = ["reword", "rename an agent", "insert a step", "insert an agent"]
"""An upgrade must get past these, and repeat nothing."""
EDITS = [*SAFE_EDITS, "rename a tool", "insert any", "remove"]


def edited(program, chance):
    """The kind of a random edit, and the program after it."""
    kind = chance.choice(EDITS)
    leaves = [part for part in program.walk() if part.kind in LEAVES]
    agents = [part for part in leaves if part.kind in ("agent", "boss")]
    pays = [part for part in leaves if part.kind == "pay"]
    target = chance.choice(
        {"rename an agent": agents, "rename a tool": pays}.get(kind, leaves) or [None]
    )
    if target is None:
        return "reword", program
    new = f"n{chance.getrandbits(24):x}"
    others = [target]
    if kind == "reword":
        others = [replace(target, version=target.version + 1)]
    elif kind.startswith("rename"):
        others = [replace(target, alias=f"_{new}")]
    elif kind == "remove":
        others = []
    else:
        kinds = {"insert a step": ["step"], "insert an agent": ["talker"]}.get(kind, LEAVES)
        others.insert(chance.randrange(2), Part(chance.choice(kinds), new))
    return kind, program.swapped(target.label, *others)
