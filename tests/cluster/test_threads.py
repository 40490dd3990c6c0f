"""A thread whose turns run on a cluster."""

import asyncio

import pytest
from support.temporal import temporal  # noqa: F401

import anabranch as ab
from anabranch.temporal import Temporal
from anabranch.testing import ScriptedModel, call


def test_workers_move_the_thread(temporal):  # noqa: F811
    paid = []

    @ab.tool(approve=True)
    def refund(dollars: int) -> str:
        """Refund."""
        paid.append(dollars)
        return "Paid."

    def reply(request):
        said = request.messages[-1].text
        return call("refund", dollars=int(said)) if said.isdigit() else f"re: {said}"

    desk = ab.Agent("Help.", ScriptedModel(reply), tools=[refund], name="desk")
    engine = Temporal(temporal.address)
    chat = ab.Thread("t")

    async def talk():
        sent = asyncio.ensure_future(chat.asend(desk, "hello", engine=engine))
        while not chat.runs:
            await asyncio.sleep(0.01)
        with pytest.raises(ab.RunBusy):  # it waits for a worker, and has no owner
            await chat.asend(desk, "too soon", engine=engine)
        worker = asyncio.ensure_future(engine.awork(desk))
        assert (await sent).result == chat.session

        given_up = await chat.asend(desk, "5", engine=engine)
        run = await chat.asend(desk, "7", engine=engine, pending="reject")
        await run.aapprove(run.pending[0].id)
        await ab.arun(desk, id=run.id, engine=engine)
        assert (given_up.status, chat.session.text, paid) == ("cancelled", "re: Paid.", [7])
        worker.cancel()
        await asyncio.wait([worker])

    asyncio.run(asyncio.wait_for(talk(), 120))
