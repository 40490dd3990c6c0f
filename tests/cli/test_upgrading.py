"""`resume` after the code has changed."""

import runpy
import shlex

import pytest
from support.cli import shell  # noqa: F401
from support.ledger import GO

import anabranch as ab
from anabranch.stores import open_store

STORE = "--store", "my store"


@pytest.fixture
def ledger(shell, monkeypatch):  # noqa: F811
    file = shell.write("ledger", "")
    monkeypatch.setenv("LEDGER", str(file))
    return lambda: file.read_text().splitlines()


def advised(ended):
    """The last command that it tells the user to type."""
    return shlex.split(ended.err.rpartition("anabranch ")[2])


def test_it_changes_nothing_and_its_advice_finishes_the_run(shell, ledger, monkeypatch):  # noqa: F811
    assert shell("run", "support.deployed:Desk", "ada", "--id", "r 1", *STORE).code == 3
    assert shell("approve", "r 1", *STORE).code == 0
    store = open_store("my store")
    before = store.run("r 1"), store.rows("r 1")

    monkeypatch.setenv("PROMPT", "Help kindly.")
    refused = shell("resume", "r 1", *STORE)
    refused.refused(1, "+ instructions: Help kindly.")
    assert refused.err.count("anabranch resume") == 1
    assert advised(refused) == ["resume", "r 1", "--upgrade", "--store", store.url]
    assert (store.run("r 1"), store.rows("r 1")) == before
    assert ledger() == ["emailed ada"]

    done = shell(*advised(refused))
    assert (done.code, done.out) == (0, "Help kindly.\n")
    assert ledger() == ["emailed ada", "refunded ada"]
    assert shell("replay", "r 1", *STORE).code == 0
    calls = shell("show", "r 1", "--timeline", "--json", *STORE).json["calls"]
    assert [call["before_upgrade"] for call in calls] == [True, True, True, False, False]


def test_a_replay_under_other_code_advises_a_rerun_in_the_same_store(shell, ledger, monkeypatch):  # noqa: F811
    assert shell("run", "support.deployed:Desk", "content", "--id", "r", *STORE).code == 0
    monkeypatch.setenv("PROMPT", "Help kindly.")
    refused = shell("replay", "r", *STORE)
    assert advised(refused) == ["rerun", "r", "--store", open_store("my store").url]


FLOW = """
    import anabranch as ab
    from support.deployed import email

    def flow(session):
        for to in {customers}:
            session = email.call(session, to=to)
        return ab.ask(session, "Anything else?")
"""


def test_redo_lets_an_upgrade_make_a_call_that_may_be_a_repeat(shell, ledger):  # noqa: F811
    shell.write("old.py", FLOW.format(customers=["ada"]))
    shell.write("new.py", FLOW.format(customers=["bob", "ada"]))
    assert shell("run", "old.py:flow", "Hello", "--id", "r").code == 3
    assert shell("answer", "r", "No").code == 0

    refused = shell("resume", "r", "--flow", "new.py:flow")
    assert advised(refused) == ["resume", "r", "--flow", "new.py:flow", "--upgrade"]
    refused = shell(*advised(refused))
    refused.refused(1, "not repeatable", "--redo email")
    assert "To go on" not in refused.err
    assert (ab.load_run("r").status, ledger()) == ("paused", ["emailed ada"])

    done = shell("resume", "r", "--flow", "new.py:flow", "--upgrade", "--redo", "email")
    assert (done.code, done.out) == (0, "No\n")
    assert ledger() == ["emailed ada", "emailed bob"]


def test_a_refused_rerun_is_not_told_to_resume(shell, ledger):  # noqa: F811
    shell.write("old.py", FLOW.format(customers=["ada"]))
    shell.write("new.py", FLOW.format(customers=["bob"]))
    assert shell("run", "old.py:flow", "Hello", "--id", "r").code == 3
    refused = shell("rerun", "r", "--flow", "new.py:flow", "--id", "s")
    refused.refused(1, "--redo email", "Run s keeps its work")
    assert "To go on" not in refused.err
    assert shell("resume", "s", "--redo", "email").code == 3


def test_a_resume_that_lacks_deps_is_not_told_to_resume(shell):  # noqa: F811
    source = """
        import anabranch as ab

        @ab.tool(approve=True)
        def refund(ctx: ab.ToolContext) -> str:
            return ctx.deps

        @ab.workflow
        def flow(session):
            return refund.call(session)
    """
    ab.run(runpy.run_path(str(shell.write("bank.py", source)))["flow"], GO, id="r", deps="bank")
    assert shell("approve", "r").code == 0
    refused = shell("resume", "r", "--flow", "bank.py:flow")
    refused.refused(1, "Pass deps= again")
    assert "To go on" not in refused.err
