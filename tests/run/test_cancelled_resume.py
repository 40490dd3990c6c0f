"""A resume is cancelled as it retraces, so its clean-up runs where the record has other calls."""

import asyncio

import pytest

import anabranch as ab


@pytest.mark.parametrize("upgrade", [False, True])
def test_the_cancellation_comes_out_and_the_run_stays_as_it_was(tmp_path, upgrade):
    done = []
    callers = []

    @ab.step
    async def do(what: str) -> None:
        done.append(what)

    @ab.workflow
    async def order(session):
        try:
            await do("reserve")
            if callers:
                callers.pop().cancel()
                await asyncio.Event().wait()
            await do("pack")
            return await ab.aask(session, "Ship it?")
        finally:
            await do("release")

    given = {"id": "order", "store": tmp_path}

    async def cancelled_resume():
        resume = asyncio.ensure_future(ab.arun(order, upgrade=upgrade, **given))
        callers.append(resume)
        await asyncio.wait([resume])
        return resume

    (question,) = ab.run(order, ab.Session("Go."), **given).pending

    assert asyncio.run(cancelled_resume()).cancelled()

    run = ab.replay(order, **given)
    assert run.status == "paused"
    assert [item.id for item in run.pending] == [question.id]
    assert done == ["reserve", "pack"]
    run.answer(question.id, "Yes.")
    assert ab.run(order, **given).result.output == "Yes."
    assert done == ["reserve", "pack", "release"]
