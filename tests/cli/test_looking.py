import json
import subprocess
import urllib.request

import pytest
from support import audited
from support.cli import COMMAND, HOSTILE, Terminal, harmless, shell  # noqa: F401
from support.windows import needs_sh

import anabranch as ab


@pytest.fixture
def sh(shell):  # noqa: F811
    return shell


@pytest.fixture
def edited(sh):
    """A run that changes files of several encodings."""
    (folder := sh.folder / "project").mkdir()
    before = {"latin.txt": b"caf\xe9\n", "dos.txt": b"a\r\nb\r\n"}
    after = {"latin.txt": b"th\xe9\n", "dos.txt": b"a\r\nc\r\n", "new.txt": HOSTILE.encode()}
    for name, data in before.items():
        (folder / name).write_bytes(data)

    @ab.workflow
    def edit(session):
        for name, data in after.items():
            session = session.write(name, data)
        return session

    return ab.run(edit, ab.Session("Edit.", files=folder), id="edit"), folder, after


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_piped_diff_is_the_exact_patch(sh, edited):
    run, folder, after = edited
    patch = sh.child("diff", "edit").raw
    assert patch == sh("diff", run.result.id).raw
    assert patch.decode(errors="surrogateescape") == sh("diff", "edit", "--json").json["patch"]
    subprocess.run(["git", "apply"], input=patch, cwd=folder, check=True, capture_output=True)
    assert contents(folder) == after


def test_a_diff_on_a_terminal_is_coloured_and_harmless(sh, edited):
    with Terminal("diff", "edit") as terminal:
        assert terminal.wait() == 0
    assert b"\x1b[32m+\\x1b[2J" in terminal.raw and harmless(terminal.text)


def test_export(sh, edited):
    _, folder, after = edited
    (folder / "latin.txt").write_text("mine")
    sh("export", "edit", folder).refused(1, "latin.txt")
    assert sorted(sh("export", "edit", "fresh", "--json").json) == sorted(after)
    assert contents(sh.folder / "fresh") == after


@needs_sh
def test_runs_and_show(sh):
    assert "no runs" in sh("runs").err
    audited.release(None, approve=False)
    header, first, second = sh("runs").out.splitlines()
    assert first.split()[:3] == ["release", "paused", "Release"] and second.startswith("lesson")
    assert header.index("STATUS") == first.index("paused")
    assert [run["id"] for run in sh("runs", "--status", "done", "--json").json] == ["lesson"]
    shown = sh("show", "release").out
    assert 'publish {"version": "1.1"}' in shown and "anabranch approve release" in shown
    sh("diff", "release").refused(1, "paused")
    session = sh("show", "lesson", "--json").json["result"]["id"]
    assert sh("show", session, "--json").json["chunks"][0]["text"] == "Fix total with sed."


@needs_sh
def test_the_audit_of_a_packed_run_in_another_store(sh):
    audited.release(None)
    assert sh("pack", "release", "run.pack").code == 0

    def there(*args):
        done = sh(*args, "--store", "elsewhere")
        assert done.code == 0, done.err
        return done

    assert there("unpack", "run.pack").out == "release\n"
    assert [lost["branch"] for lost in there("why", "release", "--json").json["discarded"]] == [
        "sloppy[0]"
    ]
    assert "The review found no fault." in there("why", "release").out
    assert "sed -i" in there("blame", "release", "calc.py").out
    start = there("show", "release", "--json").json["input"]
    assert "sum(xs) - 1" in there("blame", "release", "calc.py", "--at", start).out
    assert "Fix total with sed." in there("recalled", "release").out
    assert "line 19: total() is one short" in there("dropped", "release").out
    assert "Release.careful" in there("show", "release", "--spending").out
    calls = there("show", "release", "--timeline", "--json").json["calls"]
    call = next(call["id"] for call in calls if call["kind"] == "model")
    assert there("show", "release", "--request", call, "--json").json["instructions"] == "Triage."
    assert "-->" in there("show", "release", "--lineage", "mermaid").out
    lines = there("show", "release", "--lineage", "jsonl").out.splitlines()
    assert len([json.loads(line) for line in lines]) > 20
    sh("blame", "release", "nope.py").refused(2, "calc.py")


def test_foreign_text_stays_text_in_every_command(sh):
    id = audited.hostile(None).id
    commands = [[name, id] for name in ("show", "why", "recalled", "dropped")]
    commands += [["show", id, flag] for flag in ("--spending", "--timeline", "--lineage=jsonl")]
    for command in [*commands, ["blame", id, "<i>.txt"], ["runs"], ["memory"]]:
        text, data = sh(*command), sh(*command, "--json")
        assert text.code == data.code == 0 and data.json
        assert harmless(text.out + text.err + data.out), command
    assert "[bold red]x[/]" in sh("show", id).out
    assert harmless(sh("show", HOSTILE).err + sh("show", "a", HOSTILE).err)


def test_rm_gc_and_verify(sh, edited):
    assert sh("verify", "--json").json == {"problems": []}
    sh("verify", "--store", "misspelt").refused(2, "no store")
    assert sh("gc", "--json").json["objects"] == 0
    assert sh("rm", "edit").code == 0 and sh("gc", "--json").json["objects"] > 0
    sh("rm", "edit").refused(2, "no run")
    sh("unpack", "project/dos.txt").refused(1, "dos.txt")


def test_verify_finds_a_changed_byte(sh):
    sh.write("f.py", "def f(session): return session")
    sh.child("run", "f.py:f", "A marker.", "--store", "s")
    for file in (sh.folder / "s").iterdir():
        if file.is_file():
            file.write_bytes(file.read_bytes().replace(b"A marker.", b"A marked."))
    found = sh("verify", "--store", "s", "--json")
    assert found.code == 1 and len(found.json["problems"]) == 1


def test_memory(sh):
    assert sh("memory", "--json").json == []
    ada, bo = (ab.Memory(scope=name, embeddings=False) for name in ("ada", "bo"))
    old = ada.add("Likes tea.")
    new = ada.add("Likes coffee.", supersedes=old.id)
    bo.add("Hates coffee.")

    def texts(*args):
        return [(fact["scope"], fact["text"]) for fact in sh("memory", "--json", *args).json]

    assert texts() == [("ada", "Likes coffee."), ("bo", "Hates coffee.")]
    assert texts("search", "coffee", "--scope", "bo", "--embeddings", "none") == texts()[1:]
    assert texts("history", new.id) == [("ada", "Likes tea."), ("ada", "Likes coffee.")]
    sh("memory", "forget", new.id, "--scope", "bo").refused(2, "no fact")
    sh("memory", "search").refused(2, "QUERY")
    assert sh("memory", "forget", new.id).code == 0 and ada.facts() == []
    assert "Hates coffee." in sh("memory", "list").out


def test_ui_serves_at_the_address_that_it_prints(sh, edited):
    sh("ui", "--port", "70000").refused(2, "65535")
    with subprocess.Popen([*COMMAND, "ui"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(w for w in server.stdout.readline().split() if w.startswith("http://"))
            assert address.startswith("http://127.0.0.1:")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.add_handler(urllib.request.HTTPCookieProcessor())
            assert b"<html" in direct.open(address, timeout=60).read()
        finally:
            server.terminate()
