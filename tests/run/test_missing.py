"""A resume that lacks what the run was given stops before the first call that needs it."""

import gc
import subprocess
import sys

import pytest
from support.ledger import GO, all_of, effect, settle

import anabranch as ab
from anabranch.models import Reply
from anabranch.testing import ScriptedModel, call


@pytest.mark.parametrize("repeatable", [False, True])
def test_missing_deps_are_named_and_spend_no_approval(log, repeatable):
    @ab.tool(approve=True, repeatable=repeatable)
    def refund(ctx: ab.ToolContext) -> None:
        try:
            log.append(ctx.deps)
        except Exception:
            log.clear()

    flow = ab.workflow(refund.call)
    settle(ab.run(flow, GO, id="r", deps="bank"))
    before = all_of("r")
    with pytest.raises(ab.UsageError, match=r"refund needs them\. Pass deps= again"):
        ab.run(flow, id="r")
    assert all_of("r") == before
    assert (ab.run(flow, id="r", deps="bank").status, log) == ("done", ["bank"])


def test_tools_that_take_no_deps_go_on_without_them(log):
    @ab.tool(approve=True)
    def refund(ctx: ab.ToolContext) -> None:
        log.append(len(ctx.idempotency_key))

    flow = ab.Sequential(refund.call, effect(log).call)
    ab.run(flow, id=settle(ab.run(flow, GO, deps="bank")))
    assert log == [32, "pay 1"]


class Keyed(ab.Model):
    async def complete(self, request, emit=None):
        return Reply(f"with {len(self.api_key)}")


FLOW = ab.Sequential(lambda session: ab.ask(session, "Go on?"), ab.Agent("x"))

ELSEWHERE = """
import anabranch as ab
try:
    ab.run(ab.Sequential(lambda session: ab.ask(session, "Go on?"), ab.Agent("x")), id="r")
except ab.UsageError as error:
    print(error)
"""


def test_the_process_that_began_a_run_keeps_its_model():
    settle(ab.run(FLOW, GO, id="r", model=Keyed("openai:x", api_key="sk-0123456789")))
    gc.collect()
    assert ab.run(FLOW, id="r").result.text == "with 13"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Keyed("openai:x"), "a class of its own, Keyed"),
        (ab.Model("openai:x", api_key="sk-0123456789"), "an api_key"),
        (
            ab.Model("local", fallbacks=[ab.Model("openai:x", api_key="sk-0123456789")]),
            "an api_key",
        ),
    ],
)
def test_another_process_names_what_the_model_had(model, words):
    settle(ab.run(FLOW, GO, id="r", model=model))
    said = subprocess.check_output([sys.executable, "-c", ELSEWHERE], text=True)
    assert words in said and "Pass model= again" in said
    assert ab.load_run("r").status == "paused"


@pytest.mark.parametrize("repeatable", [False, True])
def test_an_upgrade_without_the_deps_leaves_the_run_paused(log, repeatable):
    @ab.tool(approve=True, repeatable=repeatable)
    def refund(ctx: ab.ToolContext) -> None:
        log.append(ctx.deps)

    def clerk(prompt):
        model = ScriptedModel(lambda r: "ok" if r.messages[-1].role == "tool" else call("refund"))
        return ab.Agent(prompt, model, name="clerk", tools=[refund])

    settle(ab.run(clerk("Help."), GO, id="r", deps="bank"))
    for _ in range(2):
        with pytest.raises(ab.UsageError, match="Pass deps= again") as raised:
            ab.run(clerk("Help kindly."), id="r", upgrade=True)
        assert "To go on" not in "".join(raised.value.__notes__)
        assert (ab.load_run("r").status, ab.load_run("r").error) == ("paused", None)
    assert (ab.run(clerk("Help kindly."), id="r", deps="bank").status, log) == ("done", ["bank"])
    assert ab.replay(clerk("Help kindly."), "r").status == "done"
