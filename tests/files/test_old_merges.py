"""A run of edition 1 keeps that edition's merges, though today's rules give other results.

The first release wrote the pack, by running this file. Never change it or the workflow.
"""

import sys
import tempfile
from pathlib import Path

import anabranch as ab
from anabranch import audit
from anabranch.stores import care

PACK = Path(__file__).with_name("edition-1-merges.pack")
BASE = {"old": "1\n2\n3\n", "d/a": "a\n", "near": "1\n\n\n\n\n2\n", "aligned": "x\n}\n}\n}\n"}
OURS = {"new": "1\n2\n3\n", "e/a": "a\n", "near": "a\n\n\n\n\nb\n", "aligned": "}\n}\n}\nx\n"}
THEIRS = {
    "old": "1\n2\nfix\n",
    "d/a": "a\n",
    "d/b": "b\n",
    "near": "c\n\n\n\n\nd\n",
    "aligned": "x\n}\n}\ny\n}\n",
}


@ab.tool(repeatable=True)
def become(ctx: ab.ToolContext, gone: list[str], files: dict[str, str]) -> None:
    """Replace the files."""
    for path in gone:
        ctx.workspace.delete(path)
    for path, content in files.items():
        ctx.workspace.write(path, content)


class Merges(ab.Workflow):
    def forward(self, session):
        ours = become.call(session.fork("ours"), gone=list(BASE), files=OURS)
        theirs = become.call(session.fork("theirs"), gone=list(BASE), files=THEIRS)
        merged = ours.merge(theirs)
        # Without renames, the second branch adds nothing to the first.
        moved = become.call(merged, gone=["e/a"], files={"e/z": "a\n"})
        deleted = become.call(merged, gone=["e/a"], files={})
        return moved.merge(deleted)

    def _flow_source(self):
        return "merges.py:Merges"


def test_an_old_run_replays_with_its_own_merges():
    care.unpack(PACK)
    old = ab.load_run("merges").result
    assert ab.replay(Merges(), "merges").result.id == old.id
    assert old.conflicts == ("near", "old")

    new = ab.run(Merges(), ab.Session(files=BASE)).result
    assert new.conflicts == ("aligned", "e/b", "e/z", "near")
    assert new.files["new"] == b"1\n2\nfix\n"
    assert [each.files["near"].count(b"<<<<<<<") for each in (old, new)] == [1, 2]


def test_an_old_merge_is_explained_by_its_own_rules():
    care.unpack(PACK)
    why = str(audit.why(ab.load_run("merges")))
    assert why.count("2 files in conflict; merged") == 2
    assert "files only from" not in why


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        ab.run(Merges(), ab.Session(files=BASE), id="merges", store=store)
        care.pack("merges", sys.argv[1], store=store)
