"""A desk that emails and then asks to refund. PROMPT stands for the code that a deploy changes."""

import asyncio
import os

import anabranch as ab
from anabranch.testing import ScriptedModel, call
from support.served import enter


@ab.tool
def email(to: str) -> str:
    """Write to a customer."""
    return enter(f"emailed {to}")


@ab.tool(approve=True)
def refund(to: str) -> str:
    """Pay a customer back."""
    return enter(f"refunded {to}")


def clerk(request):
    customer = [message.text for message in request.messages if message.role == "user"][-1]
    tools = ["email"] if customer == "content" else ["email", "refund"]
    done = sum(message.role == "tool" for message in request.messages)
    return call(tools[done], to=customer) if done < len(tools) else request.instructions


class Desk(ab.Workflow):
    def __init__(self):
        prompt = os.environ.get("PROMPT", "Help.")
        self.clerk = ab.Agent(prompt, ScriptedModel(clerk), tools=[email, refund])

    def forward(self, session):
        """Each word names a customer. Several get a branch each, and `later` waits an hour."""
        customers = session.text.split()
        if customers == ["later"]:
            session = self.clerk(session.say("content"))
            enter("sleeps")
            ab.sleep(3600)
            return session
        if len(customers) == 1:
            return self.clerk(session)
        return session.merge(*self.clerk.map([session.say(one) for one in customers]))


@ab.workflow
async def leak(session):
    enter("leaked")
    abandoned = asyncio.get_running_loop().create_future()
    abandoned.cancel()
    await abandoned


@ab.workflow
async def leaky(session):
    if session.text == "in a branch":
        await leak.amap([session.say("one")])
    return await leak.acall(session)


@ab.workflow
def quitter(session):
    """Its run is cancelled just as its worker lets go of it. The prompt names the store."""
    ab.load_run("r", store=session.text).cancel()
    ab.sleep(3600)
    return session


def sign(call, proceed):
    return proceed(call.replace(instructions="Signed.") if call.kind == "model" else call)


signed = Desk().wrap(sign)
