"""Workflows for the cluster's tests. Effects leave a line in the file named by LEDGER."""

import asyncio
import os
import time
from dataclasses import dataclass

import anabranch as ab
from anabranch.testing import ScriptedModel, call
from anabranch.tools import write_file


def log(*words):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(" ".join(map(str, (*words, os.getpid()))) + "\n")


@ab.tool
async def pay(label: str) -> str:
    await asyncio.sleep(0.05)
    log("paid", label)
    await asyncio.sleep(0.05)
    return f"paid {label}"


async def clerk(request):
    label = next(m.text for m in reversed(request.messages) if m.role == "user")
    await asyncio.sleep(0.02)
    if request.messages[-1].role == "tool":
        return f"done {label}"
    return [call("pay", label=label), call("write_file", path=label, content=label)]


class Team(ab.Workflow):
    def __init__(self):
        self.clerk = ab.Agent("Pay.", ScriptedModel(clerk), tools=[pay, write_file])

    def forward(self, session):
        tasks = [session.say(f"{session.text}.{n}") for n in range(10)]
        return session.merge(*self.clerk.map(tasks))


class Company(ab.Workflow):
    def __init__(self):
        self.team = Team()

    async def forward(self, session):
        tasks = [session.say(str(n)) for n in range(int(session.text))]
        return session.merge(*await self.team.amap(tasks))


@dataclass
class Plan:
    size: int


@ab.tool(approve=True)
def ship(size: int) -> str:
    log("shipped", size)
    return "shipped"


@ab.step
def note(what: str) -> None:
    if what == "flaky" and not os.path.exists(os.environ["LEDGER"] + ".mended"):
        raise ConnectionError("down")
    log("noted", what)
    time.sleep(600 * (what == "hang"))


planner = ab.Agent("Plan.", ScriptedModel(lambda request: {"size": 3}), output=Plan)
talker = ab.Agent("Talk.", ScriptedModel(lambda request: "words"))


@ab.workflow
def branch(session):
    what = session.branch
    if what == "ship":
        return ship.call(session, size=session.output.size)
    if what == "sleep":
        ab.sleep(3)
    if what == "talk":
        for _ in range(50):
            session = talker(session)
    note(what)
    return session.say(what)


@ab.workflow
def mixed(session):
    """Runs a branch for each word of the prompt, then one that cannot be sent anywhere."""
    planned = planner(session)
    done = branch.map([planned.fork(word) for word in session.text.split()])
    return session.merge(*done, *ab.parallel(session, [lambda s: s.say("local")]))


parrot = ab.Agent("Speak.", ScriptedModel(lambda request: request.instructions), name="parrot")
