import subprocess
import sys

import pytest
from support import ROOT

import anabranch as ab
from anabranch._run import order, verdicts
from anabranch.testing import ScriptedModel


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_short_soak_leaks_nothing():
    command = [sys.executable, ROOT / "benchmarks/soak.py", "162", "81"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert done.stdout.startswith("162 runs")


def test_a_shared_model_does_not_keep_a_note_of_every_run(monkeypatch):
    monkeypatch.setattr(order, "known_models", {})
    monkeypatch.setattr(order, "_MAX_MODELS", 3)
    model, agent = ScriptedModel(lambda request: "Hello."), ab.Agent("Greet.")
    ab.run(ab.workflow(lambda session: session), ab.Session(), model="openai:named")
    assert not order.known_models
    for _ in range(5):
        ab.run(agent, ab.Session("Hi."), model=model)
    assert len(order.known_models) == 3
    monkeypatch.setattr(order, "_MAX_MODELS", 0)
    order.known_models.clear()
    assert ab.run(agent, ab.Session("Hi."), model=model).result.text == "Hello."


def test_a_settled_approval_lets_go_of_its_tool():
    pay = ab.tool(lambda: "Paid.", name="pay", approve=True)
    flow = ab.workflow(lambda session: pay.call(session))
    run = ab.run(flow, ab.Session())
    run.approve(run.pending[0].id)
    assert ab.run(flow, id=run.id).result.text == "Paid."
    assert not [key for key in verdicts.checks if key.startswith(run.id)]
