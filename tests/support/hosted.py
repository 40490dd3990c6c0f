"""A user's own application with the service mounted in it, and a workflow for the odd cases."""

import os

from fastapi import FastAPI, HTTPException
from starlette.applications import Starlette

import anabranch as ab
from anabranch import web
from anabranch.models import Citation, Reply
from anabranch.testing import ScriptedModel, call
from support.served import book, enter, pay
from support.service import TOKEN


@ab.tool
def crash() -> str:
    """Fail."""
    raise KeyError("BACKSTAGE")


@ab.tool(approve=True)
def waive(amount: int) -> str:
    """Needs a manager."""
    return enter(f"waived {amount} for {ab.deps()}")


@ab.step
def whose() -> str:
    return str(ab.deps())


def cite(request):
    if request.messages[-1].role == "tool":
        return Reply("Done.", citations=(Citation(title="terms.pdf"),))
    page = Citation("https://fares.example/", "Fares")
    return Reply("It is 3.", calls=(call("pay", amount=3),), citations=(page,))


class Panel(ab.Workflow):
    """Asks two at once."""

    def __init__(self):
        self.member = ab.Agent("BACKSTAGE")

    def forward(self, session):
        self.member.map([session.say("BACKSTAGE"), session.say("BACKSTAGE-too")])
        return session.say("Agreed.", author="panel")


class Shop(ab.Workflow):
    def __init__(self):
        payer = ab.Agent("BACKSTAGE.", tools=[pay], name="payer")
        self.clerk = ab.Agent(
            "BACKSTAGE", tools=[book, pay, crash, waive, payer, Panel().as_tool(name="panel")]
        )
        self.citing = ab.Agent("BACKSTAGE", ScriptedModel(cite), tools=[pay])

    def forward(self, session):
        if session.text == "ask":
            count = ab.ask(session.say("Let me ask.", author="shop"), "How many?", output=int)
            return count.say(f"{count.output} it is.", author="shop")
        if session.text == "cite":
            return self.citing(session)
        if session.text == "token":
            return session.say(f"It is {TOKEN}.", author="shop")
        if session.text == "both":
            return session.merge(*self.clerk.map([session.say("left"), session.say("right")]))
        answered = self.clerk(session)
        return answered.write("owner.txt", whose()).say("BACKSTAGE", author="system")


shop = Shop()


async def sign_in(request):
    name = request.headers.get("authorization", "").removeprefix("Bearer ").removesuffix("-demo")
    if name == "banned":
        raise HTTPException(403, "No entry.")
    return web.User(name, deps=f"{name}'s request") if name else None


def deps_for(user):
    return f"{user}'s record"


def agent():
    return web.app(
        shop,
        authenticate=sign_in,
        deps_for=deps_for if os.environ.get("DEPS_FOR") else None,
        tokens=[TOKEN],
        origins=["https://app.example.com"],
        private_tools=["waive"],
        name="shop",
    )


def in_fastapi():
    api = FastAPI()
    api.mount("/v1/agent", agent())
    return api


def in_starlette():
    mounted = agent()
    api = Starlette(lifespan=mounted.lifespan)
    api.mount("/v1/agent", mounted)
    return api
