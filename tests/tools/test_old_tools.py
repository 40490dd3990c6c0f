"""Runs that the release recorded with its own tools still replay and resume.

Never change the packs or the workflow. They were made with release bfaf82b on the path:
`PYTHONPATH=RELEASE/src python tests/tools/test_old_tools.py`
"""

import tempfile
from functools import partial, wraps
from pathlib import Path

import anabranch as ab
from anabranch.stores import care
from anabranch.testing import ScriptedModel, call
from anabranch.tools import coding, edit_file, list_files, read_file, search_files

PACKS = Path(__file__).parent / "edition-1"
FILES = {"src/m.py": "A = 1\nB = 2\n", "src/deep/n.py": "C = 3\n", "logo.png": b"\x89PNG\r\n\0"}
TURNS = [
    [call("list_files", glob="src/*.py"), call("search_files", pattern="B"), call("peek")],
    [call("read_file", path="src/m.py"), call("read_file", path="logo.png")],
    [call("edit_file", path="src/m.py", old="1", new="10"), call("edit_file", path="src/m.py")],
    [call("write_file", path="new", content="x\n"), call("logged", path="new")],
    [call("guarded_edit", path="src/m.py", old="2", new="20")],
    [call("read_file", path="src/m.py"), call("list_files", glob="src/*.py")],
]


def script(request):
    done = sum(message.role == "assistant" for message in request.messages)
    return TURNS[done] if done < len(TURNS) else "Done."


@wraps(read_file)
async def logged(*args, **kwargs):
    return await read_file(*args, **kwargs)


class Coding(ab.Workflow):
    def __init__(self):
        others = [
            ab.tool(edit_file, name="guarded_edit", approve=True),
            ab.tool(partial(read_file, path="src/deep/n.py"), name="peek"),
            ab.tool(logged, name="logged"),
        ]
        self.coder = ab.Agent("Work.", tools=[*coding, *others])

    def forward(self, session):
        session = search_files.call(list_files.call(session), pattern="A")
        session = self.coder(read_file.call(session, path="src/m.py"))
        return edit_file.call(session, path="src/deep/n.py", old="3", new="30")

    def _flow_source(self):
        return "coding.py:Coding"


def finish(id, model, store=None):
    run = ab.load_run(id, store=store)
    run.approve(run.pending[0].id)
    return ab.run(Coding(), id=id, model=model, store=store)


def texts(run):
    return [chunk.text for chunk in run.result.chunks]


def test_a_finished_run_replays():
    care.unpack(PACKS / "done.pack")
    assert ab.replay(Coding(), "done").result == ab.load_run("done").result


def test_a_paused_run_goes_on_with_the_schemas_and_results_that_it_began_with():
    done = ab.load_run(care.unpack(PACKS / "done.pack"))
    model = ScriptedModel(script)
    run = finish(care.unpack(PACKS / "paused.pack"), model)
    assert texts(run) == texts(done)
    assert run.result.files["src/m.py"] == b"A = 10\nB = 20\n"
    assert "edits" not in str(model.requests[0].tools)
    assert ab.replay(Coding(), "paused").result == run.result


def test_a_new_run_has_the_new_tools_under_any_name():
    model = ScriptedModel(script)
    ab.run(Coding(), ab.Session("Go.", files=FILES), id="new", model=model)
    seen = texts(finish("new", model))
    assert "Edited src/m.py at line 2.\n1\tA = 10\n2\tB = 20" in seen
    assert "1\tC = 3\n" in seen
    assert "x\n" in seen  # a user's own function called the tool


if __name__ == "__main__":
    PACKS.mkdir()
    with tempfile.TemporaryDirectory() as store:
        for id in ("paused", "done"):
            start = ab.Session("Go.", files=FILES)
            ab.run(Coding(), start, id=id, model=ScriptedModel(script), store=store)
        finish("done", ScriptedModel(script), store)
        for id in ("paused", "done"):
            care.pack(id, PACKS / f"{id}.pack", store=store)
