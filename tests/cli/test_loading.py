import sys

import pytest
from support.cli import shell  # noqa: F401

import anabranch as ab
from anabranch._run.run import stored_of

FLOWS = """
    from __future__ import annotations
    import dataclasses
    import anabranch as ab
    from sibling import WORD

    @dataclasses.dataclass
    class Reply:
        word: str

    @ab.step
    def reply() -> Reply:
        return Reply(WORD)

    class Flow(ab.Workflow):
        def forward(self, session):
            return session.say(reply().word)

    class Needy(Flow):
        def __init__(self, rounds): ...

    class Holder:
        inner = Flow()

    instance = Needy(3)

    def function(session):
        return Flow()(session)

    @ab.workflow
    async def decorated(session):
        return await Flow().acall(session)

    def broken(session):
        return {}["key"]

    def helper(): ...

    if __name__ == "__main__":
        print(ab.run(Flow(), ab.Session(), id="script").status)
"""


@pytest.fixture
def sh(shell):  # noqa: F811
    shell.write("app/flows.py", FLOWS)
    shell.write("app/sibling.py", "WORD = 'loaded'")
    return shell


@pytest.mark.parametrize("name", ["Flow", "instance", "function", "decorated", "Holder.inner"])
def test_what_a_flow_may_name(sh, name):
    assert sh("run", f"app/flows.py:{name}", "--id", "a").out == "loaded\n"
    assert stored_of(ab.load_run("a")).state.source == f"{sh.folder / 'app/flows.py'}:{name}"
    assert sh("replay", "a").out == "loaded\n"


@pytest.mark.parametrize("file", ["json.py", "my flow.py", "v1.2.py", "__main__.py", "a:b.py"])
def test_a_file_whose_name_cannot_be_imported(sh, file):
    json = sys.modules["json"]
    sh.write(f"app/{file}", FLOWS)
    assert sh("run", f"app/{file}:Flow").out == "loaded\n" and sys.modules["json"] is json


@pytest.mark.parametrize("flow", ["app.flows:Flow", "app/flows.py:Flow"])
def test_a_package_with_relative_imports_replays_from_anywhere(sh, flow):
    sh.write("app/__init__.py", "")
    sh.write("app/flows.py", FLOWS.replace("from sibling", "from .sibling"))
    assert sh("run", flow, "--id", "a").out == "loaded\n"
    assert sh.child("replay", "a", cwd="/").out == "loaded\n"


def test_a_run_that_a_script_made_replays(sh):
    assert sh.child("app/flows.py", command=[sys.executable]).out == "done\n"
    assert sh("replay", "script").out == "loaded\n"


def test_a_run_whose_code_is_unknown_or_gone(sh):
    ab.run(ab.workflow(lambda session: session.say("x")), ab.Session(), id="a")
    sh("replay", "a").refused(2, "--flow")
    sh("run", "app/flows.py:Flow", "--id", "b")
    (sh.folder / "app/flows.py").rename(sh.folder / "app/moved.py")
    sh("replay", "b").refused(2, "no file", "--flow")
    assert sh("replay", "b", "--flow", "app/moved.py:Flow").out == "loaded\n"


@pytest.mark.parametrize(
    "flow, words",
    [
        ("nowhere.py:Flow", "no file"),
        ("app:Flow", "no 'Flow'"),
        ("no.where:Flow", "no module"),
        (":", "no module"),
        ("app/flows.py", "Flow, Needy, instance, decorated"),
        ("app/flows.py:Flo", "Flow, Needy, instance, decorated"),
        ("app/flows.py:Needy", "flow = Needy(...)"),
        ("app/flows.py:Reply", "not a Workflow"),
        ("app/flows.py:WORD", "not a Workflow"),
        ("app/flows.py:helper", "takes one Session"),
    ],
)
def test_a_wrong_flow(sh, flow, words):
    sh("run", flow).refused(2, words)


def test_a_misuse_of_the_library_names_the_users_line(sh):
    sh.write("bad.py", "import anabranch as ab\nflow = ab.Agent(1)")
    sh("run", "bad.py:flow").refused(2, "instructions are text", "bad.py, line 2")


def test_a_script_without_a_guard(sh):
    sh.write("script.py", "raise SystemExit(0)")
    sh("run", "script.py:Flow").refused(2, "__main__")


def test_the_users_own_exception_shows_where_it_came_from(sh):
    failed = sh("run", "app/flows.py:broken", "--id", "a")
    assert failed.code == 1 and 'flows.py", line 35, in broken' in failed.err
    assert failed.err.count('File "') == 1 and "KeyError: 'key'" in failed.err
    assert "KeyError: 'key'" in sh("show", "a").out


@pytest.mark.parametrize("line", ["def (", "import nowhere_at_all", "1 / 0"])
def test_a_file_that_fails_to_import_shows_the_line(sh, line):
    sh.write("bad.py", f"\n{line}\n")
    failed = sh("run", "bad.py:Flow")
    assert failed.code == 1 and 'bad.py", line 2' in failed.err
    assert failed.err.count('File "') == 1


@pytest.mark.parametrize("script", ["ab.run(flow, ab.Session('x'))", "flow(ab.Session('x'))"])
def test_a_script_with_no_main_guard_spends_nothing_on_import(sh, script):
    source = f"""
        import pathlib
        import anabranch as ab
        from anabranch.testing import ScriptedModel

        def reply(request):
            pathlib.Path("called").touch()
            return "ok"

        flow = ab.Agent("Go.", ScriptedModel(reply))
        {script}
    """
    sh.write("unguarded.py", source)
    refused = sh("run", "unguarded.py:flow", "hi")
    assert refused.code == 2 and "__main__" in refused.err
    assert not (sh.folder / "called").exists()
    assert "anabranch resume" not in refused.err and not ab.list_runs()
    assert sh("run", "app/flows.py:Flow").out == "loaded\n"
