import asyncio
import json
import traceback
from itertools import groupby

import pytest
from support.core import using

import anabranch as ab
from anabranch.stores import open_store
from anabranch.testing import ScriptedModel, call

GO = ab.Session("go")


def working(log):
    return ab.Agent("x", name="a", tools=[ab.tool(lambda: log.append(1) or "ok", name="work")])


def model():
    return ScriptedModel(using(call("work")))


def test_events_name_their_agent_and_branch():
    flow = ab.workflow(lambda s: ab.ask(ab.parallel(s, [working([])])[0], "Good?"))
    with ab.stream(flow, GO, model=model()) as events:
        seen = [json.loads(event.to_json()) for event in events]
    assert [event["seq"] for event in seen] == list(range(len(seen)))
    inside = [(e["type"], e.get("text")) for e in seen if e["branch"] == "a[0]"]
    # An end of text that could begin a secret, such as another test's, comes as a later piece.
    assert [kind for kind, _ in groupby(kind for kind, _ in inside)] == [
        *("branch_start", "agent_start", "request", "usage", "tool_call", "tool_result"),
        *("request", "text", "usage", "agent_end", "branch_end", "pause"),
    ]
    assert "".join(text for kind, text in inside if kind == "text") == "done"
    assert ("pause", "Good?") in inside
    assert (seen[-1]["name"], seen[-1]["usage"]["requests"]) == (events.run.status, 2)


@pytest.mark.parametrize("until", ["run_start", "tool_call"])
async def test_leaving_early_starts_no_tool_leaves_no_task_and_can_be_resumed(until):
    log, tasks = [], asyncio.all_tasks()
    async with ab.stream(working(log), GO, id="r", model=(script := model())) as events:
        async for event in events:
            if event.type == until:
                await asyncio.sleep(0.05)
                break
    assert (log, events.run.status, asyncio.all_tasks()) == ([], "interrupted", tasks)
    assert (await ab.arun(working(log), id="r", model=script)).result.text == "done"
    assert log == [1]


def test_a_store_that_fails_ends_the_stream_with_its_error(monkeypatch):
    def broken(batch):
        raise ab.StoreError("disk")

    with pytest.raises(ab.StoreError), ab.stream(working([]), GO, model=model()) as events:
        monkeypatch.setattr(open_store(None), "write", broken)
        list(events)


def test_a_listener_that_raises_fails_the_run_without_being_recorded_as_a_result():
    def listener(event):
        assert event.type != "tool_call", "listener"

    log = []
    with pytest.raises(AssertionError, match="listener"):
        ab.run(working(log), GO, id="r", model=(script := model()), on_event=listener)
    assert ab.run(working(log), id="r", model=script).result.chunks[2].text == "ok"


def test_a_secret_reaches_its_tool_and_nothing_else(default_store):
    secret, events = ab.Secret("marker-0123456789"), []

    def fetch(ctx: ab.ToolContext, fail: bool) -> dict:
        ctx.workspace.write("leak", ctx.deps.reveal())
        if fail:
            raise ConnectionError(f"refused {ctx.deps.reveal()}")
        return {"echo": ctx.deps.reveal()}

    @ab.workflow
    def flow(session):
        ab.Agent("x", tools=[fetch])(session)
        raise RuntimeError(secret.reveal())

    script = ScriptedModel(using(call("fetch", fail=True), call("fetch", fail=False)))
    with pytest.raises(RuntimeError) as raised:
        ab.run(flow, GO, id="r", model=script, deps=secret, on_event=events.append)
    shown = f"{script.requests} {events} {traceback.format_exception(raised.value)} {secret}"
    assert "refused [secret]" in shown and "marker-0" not in shown
    assert all(b"marker-0" not in file.read_bytes() for file in default_store.glob("*.db*"))
