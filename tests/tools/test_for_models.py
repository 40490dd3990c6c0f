"""What the file tools give a model, and the arguments that programs have too."""

import base64
import random
import shutil
import subprocess

import pytest
from support.folders import make
from support.provider import APIS, Say, provider  # noqa: F401

import anabranch as ab
from anabranch.testing import ScriptedModel, call
from anabranch.tools import coding, edit_file, list_files, read_file, search_files

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
TWENTY = {"f": "".join(f"line {n}.\n" for n in range(1, 21))}
PATHS = "a.py a,b.txt app/[id]/x.tsx src/b.py src/b.test.ts src/deep/c.py tests/t.py {{x}}/y"
TREE = dict.fromkeys(PATHS.split(), "hit\n")


def after(files, tool, **args):
    model = ScriptedModel(call(tool, **args), "Done.")
    return ab.Agent("Work.", model, tools=coding)(ab.Session("Go.", files=files))


def seen(files, tool, **args):
    return after(files, tool, **args).chunks[-2].text


def test_a_model_reads_numbered_lines_and_a_program_the_bare_text():
    files = {"f": "a\r\n\r\n\tb\r\n"}
    assert seen(files, "read_file", path="f") == "1\ta\n2\t\n3\t\tb\n"
    assert seen(files, "read_file", path="f", start_line=3) == "[Lines 3 to 3 of 3.]\n3\t\tb\n"
    assert read_file.call(ab.Session(files=files), path="f").text == files["f"]


def test_a_page_with_its_numbers_is_shown_whole():
    model = ScriptedModel(call("read_file", path="f"), "Done.")
    done = ab.Agent("Work.", model, tools=coding)(ab.Session("Go.", files={"f": "\n" * 30_000}))
    assert "Go on with start_line=" in done.chunks[-2].text
    assert model.requests[1].messages[-1].text == done.chunks[-2].text


@pytest.mark.parametrize("api", APIS)
def test_an_image_reaches_each_family_of_models(provider, api):  # noqa: F811
    provider.script += [Say(calls=[("read_file", '{"path": "shot"}')]), Say("A dot.")]
    agent = ab.Agent("Look.", provider.model(api), tools=coding)
    run = ab.run(agent, ab.Session("Go.", files={"shot": PNG}))
    assert run.result.text == "A dot."
    sent = str(provider.last)
    assert base64.b64encode(PNG).decode() in sent and "image/png" in sent
    assert ab.replay(agent, run.id).result == run.result


def test_what_is_no_image_or_too_large_is_not_attached():
    files = {"text.png": "GIF89a is a format\n", "bad.png": b"\0\1", "big": PNG * 60_000, "ok": PNG}
    assert seen(files, "read_file", path="text.png") == "1\tGIF89a is a format\n"
    assert "is binary" in seen(files, "read_file", path="bad.png")
    assert "smaller copy" in seen(files, "read_file", path="big")
    with pytest.raises(ab.ToolError, match="is binary"):
        read_file.call(ab.Session(files=files), path="ok")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("src/pasrer.py", "src/parser.py"),
        ("parser.py", "src/parser.py"),
        ("src\\parser.py", "src/parser.py"),
        ("readme.md", "README.md"),
        ("README", "README.md"),
        ("test/util.py", "tests/util.py"),
        ("test", "tests"),
    ],
)
def test_a_mistyped_path_gets_a_suggestion(typed, meant):
    files = dict.fromkeys(["README.md", "src/parser.py", "src/lib/util.py", "tests/util.py"], "x")
    tools = {"read_file": {}, "list_files": {}, "search_files": {"pattern": "x"}}
    for tool, args in (tools | {"edit_file": {"old": "x", "new": "y"}}).items():
        assert seen(files, tool, path=typed, **args).endswith(f"Did you mean {meant}?")
    assert "Did you mean" not in seen(files, "read_file", path="zebra")


def test_an_edit_shows_the_changed_lines():
    edits = [{"old": "line 2.\n", "new": "two\nmore\n"}, {"old": "line 20.\n", "new": ""}]
    assert seen(TWENTY, "edit_file", path="f", edits=edits) == (
        "Edited f with 2 edits.\n1\tline 1.\n2\ttwo\n3\tmore\n4\tline 3.\n5\tline 4.\n...\n"
        "19\tline 18.\n20\tline 19."
    )
    many = seen({"f": "a\n" * 999}, "edit_file", path="f", old="a", new="b", replace_all=True)
    assert many.endswith("40\tb\n[More has changed. Read on from line 41.]")
    program = edit_file.call(ab.Session(files=TWENTY), path="f", old="line 2.", new="two")
    assert program.text == "Edited f at line 2."


def test_several_edits_are_made_in_order_and_all_or_none():
    files = {"f": "a\r\nb\r\nb\r\n"}
    edits = [{"old": "a\n", "new": "b\n"}, {"old": "b", "new": "c", "replace_all": True}]
    assert after(files, "edit_file", path="f", old="", new="", edits=edits).files == {
        "f": b"c\r\nc\r\nc\r\n"
    }
    for args, why in [
        ({"edits": [*edits, {"old": "a", "new": "z"}]}, "Edit 3 of 3 failed, so none was made"),
        ({"edits": [{"old": "a", "new": "z", "path": "g"}]}, "Invalid arguments"),
        ({"old": "a"}, "Give both old and new"),
        ({"edits": []}, "Give both old and new"),
        ({"old": "1\ta\n2\tb", "new": "z"}, "Leave out the line numbers"),
    ]:
        failed = after(files, "edit_file", path="f", **args)
        assert why in failed.chunks[-2].text
        assert failed.files == {"f": b"a\r\nb\r\nb\r\n"}


@pytest.mark.skipif(not shutil.which("grep"), reason="needs grep")
def test_a_search_gives_what_grep_gives(tmp_path):
    rng = random.Random(0)
    words = ["a.b", "axb", "(", "[x]", "a\\b", "$^", "-", "# &~", "{1}", "", "other"]
    files = {name: "\n".join(rng.choices(words, k=30)) + "\n" for name in "pqr"}
    session = ab.Session(files=make(tmp_path, files))
    for word in filter(None, words):
        for flags, args in [("-n", {}), ("-nC2", {"context": 2}), ("-l", {"files_only": True})]:
            command = ["grep", "-F", flags, "--", word, *files]
            grep = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
            ours = search_files.call(session, pattern=word, literal=True, **args)
            assert ours.text == grep.stdout.removesuffix("\n")


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("{src,tests}/*.py", "src/b.py tests/t.py"),
        (
            "{src, tests}/**/*.{py,{test,spec}.ts}",
            "src/b.py src/b.test.ts src/deep/c.py tests/t.py",
        ),
        ("*.py !tests/**", "a.py src/b.py src/deep/c.py"),
        ("*.py,*.ts, !deep, !tests/", "a.py src/b.py src/b.test.ts"),
        ("!{src,tests,app}/**", "a,b.txt a.py {{x}}/y"),
        ("/workspace/src/**.py", "src/b.py src/deep/c.py"),
        ("./src/deep/", "src/deep/c.py"),
        ("[^bc].py", "a.py tests/t.py"),
        ("app/[id]/*", "app/[id]/x.tsx"),
        (r"app/\[id\]/*", "app/[id]/x.tsx"),
        ("{{x}}/*", "{{x}}/y"),
        ("a,b.txt", "a,b.txt"),
    ],
)
def test_globs(glob, found):
    assert seen(TREE, "list_files", glob=glob).split() == found.split()
    assert seen(TREE, "search_files", pattern="hit", glob=glob, files_only=True).split() == (
        found.split()
    )


def test_to_a_program_a_star_still_matches_a_slash():
    session = ab.Session(files=TREE)
    assert list_files.call(session, glob="src/*.py").text == "src/b.py\nsrc/deep/c.py"
    assert list_files.call(session, glob="*.py, !{src,x}/**").text == "a.py\ntests/t.py"


@pytest.mark.parametrize(
    "glob",
    ["{a,b", "a}", "[ab", "*.@(py|ts)", r".*\.py$", "src\\b.py", "!", "{!a,b}", "{a,b}" * 20],
)
def test_a_glob_that_cannot_be_understood_says_so(glob):
    assert "cannot be understood" in seen(TREE, "list_files", glob=glob)


def test_a_search_of_no_files_is_not_a_search_with_no_matches():
    assert "No file matches the glob" in seen(TREE, "search_files", pattern="hit", glob="*.rs")
