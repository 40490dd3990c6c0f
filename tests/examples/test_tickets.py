"""The ticket router."""

import runpy

import pytest
from support import ROOT, embedded_model

import anabranch as ab
from anabranch.testing import ScriptedModel

EXAMPLE = runpy.run_path(str(ROOT / "examples/tickets.py"))


def desks(session):
    return [chunk.author for chunk in session.chunks[1:]]


def test_a_ticket_goes_from_desk_to_desk_until_the_router_stops():
    model = ScriptedModel("shipping", "It is lost.", "billing", "Refunded.", "none")
    run = ab.run(EXAMPLE["Support"](), ab.Session("Where is it?"), model=model)
    assert desks(run.result) == ["shipping", "billing"] and run.result.text == "Refunded."


@embedded_model
@pytest.mark.parametrize(("number", "desk"), list(enumerate(["billing", "technical", "shipping"])))
def test_the_embedded_model_routes_and_then_stops(number, desk):
    ticket = ab.Session(EXAMPLE["TICKETS"][number])
    model = ab.Model("local", temperature=0, threads=1)
    run = ab.run(EXAMPLE["Support"](), ticket, model=model, budget=ab.Budget(requests=10))
    assert desks(run.result) == [desk]
