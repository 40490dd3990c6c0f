import asyncio
import io
import json
import subprocess
import sys
import threading

import pytest
from support import free_port
from support.cli import COMMAND, HOSTILE, SPELLED, harmless, shell  # noqa: F401
from support.provider import Raw, Say
from support.windows import WINDOWS, ctrl_c, interruptible, needs_sh, terminate

import anabranch as ab

CHAIN = """
    import anabranch as ab

    class Chain(ab.Workflow):
        first = ab.Agent("First.")
        second = ab.Agent("Second.")

        def forward(self, session):
            print("a stray print")
            return self.second(self.first(session).say("Go on."))

    solo = ab.Agent("Answer.", name="solo")
"""
MAIL = """
    import anabranch as ab

    @ab.tool
    def send(text: str) -> str:
        with open("sent", "a") as file:
            file.write(text + "\\n")
        return "Sent."

    def flow(session):
        return send.call(session, text=session.text).write("note.txt", session.text)
"""


@pytest.fixture
def sh(shell):  # noqa: F811
    shell.write("chain.py", CHAIN)
    shell.write("mail.py", MAIL)
    return shell


def test_the_result_goes_to_stdout_and_progress_to_stderr(sh):
    done = sh.child("run", "chain.py:solo", "--id", "a", "Hello")
    assert (done.code, done.out) == (0, "Heard: Hello\n")
    assert "solo: done, 110 tokens" in done.err and "Run a is done: 1 request" in done.err


def test_json_is_all_that_is_printed(sh):
    report = sh("run", "chain.py:Chain", "Hello", "--json").json
    assert report["status"] == "done" and report["usage"]["requests"] == 2
    assert report["result"]["text"] == report["result"]["output"] == "Heard: Go on."
    assert report["source"] == f"{sh.folder / 'chain.py'}:Chain"
    assert report["result"]["id"] == ab.load_run(report["id"]).result.id


def test_events_are_lines_of_json(sh):
    done = sh("run", "chain.py:Chain", HOSTILE, "--events")
    events = [json.loads(line) for line in done.out.splitlines()]
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"], events[-1]["name"]) == (
        ("run_start", "run_end", "done")
    )
    said = [e["text"] for e in events if (e["type"], e["agent"]) == ("text", "Chain.first")]
    assert "".join(said) == f"Heard: {HOSTILE}" and harmless(done.out)


def test_escapes_in_a_result_or_an_error_stay_text(sh):
    assert sh("run", "chain.py:solo", HOSTILE).out == f"Heard: {SPELLED}\n"
    sh.model.script = [Raw({"error": {"message": HOSTILE}}, 400)]
    failed = sh("run", "chain.py:solo", "Hi")
    assert failed.code == 1 and harmless(failed.err) and "[bold red]x[/]" in failed.err


def test_replay_from_another_folder_calls_nothing(sh):
    first = sh("run", "chain:Chain", "Hello", "--id", "a", "--json").json
    again = sh.child("replay", "a", "--json", cwd="/")
    assert again.json["result"] == first["result"] and len(sh.model.requests) == 2
    sh.write("chain.py", CHAIN.replace("Second.", "Second, briefly."))
    diverged = sh.child("replay", "a")
    assert diverged.code == 1 and "+ instructions: Second, briefly." in diverged.err


def test_rerun_computes_what_changed_and_says_what_it_saved(sh):
    sh("run", "chain.py:Chain", "Hello", "--id", "a")
    sh.write("chain.py", CHAIN.replace("Second.", "Second, briefly."))
    done = sh.child("rerun", "a", "--id", "b")
    assert "reused 1 model call of a, which saved 110 tokens" in done.err
    assert len(sh.model.requests) == 3
    assert sh("show", "b", "--json").json["reused"]["input_tokens"] == 100
    other = sh("rerun", "a", "--model", "openai:other", "--json").json
    assert (other["reused"]["requests"], sh.model.last["model"]) == (0, "other")
    sh("rerun", "b", "--id", "a").refused(2, "already a run a")


def test_rerun_keeps_whichever_of_prompt_and_files_is_not_given(sh):
    sh.write("one/a.txt", "1")
    sh.write("two/b.txt", "2")
    sh("run", "chain.py:solo", "--files", "one", "Hello", "--id", "a")
    sh("rerun", "a", "Bye", "--id", "b")
    sh("rerun", "a", "--files", "two", "--id", "c")
    assert ab.load_run("b").input == ab.Session("Bye", files="one")
    assert ab.load_run("c").input == ab.Session("Hello", files="two")


def test_rerun_repeats_an_unsafe_tool_only_if_told(sh):
    sh("run", "mail.py:flow", "one", "--id", "a")
    assert sh("rerun", "a").code == 0
    sh("rerun", "a", "two").refused(1, "--redo send")
    assert sh("rerun", "a", "two", "--redo", "send").code == 0
    assert (sh.folder / "sent").read_text() == "one\ntwo\n"


def test_the_same_id_resumes_and_another_input_is_refused(sh):
    for prompt in (["Hello"], ["Hello"], []):
        assert sh("run", "chain.py:solo", *prompt, "--id", "a").out == "Heard: Hello\n"
    sh("run", "chain.py:solo", "Bye", "--id", "a").refused(2, "another input")
    assert len(sh.model.requests) == 1


def test_raising_one_limit_keeps_the_others(sh):
    limits = "--budget", "requests=1", "--budget", "tokens=1e2"
    spent = sh("run", "chain.py:Chain", "Hi", "--id", "a b", "--store", "s", "--json", *limits)
    assert (spent.code, spent.json["status"]) == (1, "failed")
    id = '"a b"' if WINDOWS else "'a b'"
    assert f"anabranch resume {id} --store {sh.folder / 's'}" in spent.err
    assert "tokens=100" in sh("resume", "a b", "--store", "s", "--budget", "requests=9").err
    assert sh("resume", "a b", "--store", "s", "--budget", "tokens=none").code == 0
    assert len(sh.model.requests) == 2


@pytest.mark.parametrize("limit", ["tokens", "toks=1", "tokens=1.5", "cost=-1", "seconds=nan"])
def test_a_wrong_budget(sh, limit):
    sh("run", "chain.py:solo", "--budget", limit).refused(2, "--budget")


@pytest.mark.parametrize("stop", ["int", "term", "cancel"])
def test_stopping_a_live_run(sh, stop):
    reached = threading.Event()

    async def hang():
        reached.set()
        await asyncio.sleep(100)

    sh.model.script = [Say("One."), hang()]
    command = [*COMMAND, "run", "chain.py:Chain", "Hi", "--id", "a"]
    with interruptible(command, stderr=subprocess.PIPE, text=True) as child:
        assert reached.wait(60)
        if stop == "cancel":
            assert sh("cancel", "a").code == 0
        else:
            (ctrl_c if stop == "int" else terminate)(child)
        err = child.communicate(timeout=60)[1]
    assert "Traceback" not in err
    if stop == "cancel":
        assert (child.returncode, sh("resume", "a").code) == (1, 1) and "cancelled" in err
        return
    assert (child.returncode, ab.load_run("a").status) == (130, "interrupted")
    assert "anabranch resume a" in err
    assert sh("resume", "a").code == 0 and len(sh.model.requests) == 3
    sh("cancel", "a").refused(1, "already done")


def test_a_reader_that_leaves_causes_no_traceback(sh):
    command = [*COMMAND, "run", "chain.py:solo", "Hi", "--events", "--id", "a"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)
    assert sh("resume", "a").out == "Heard: Hi\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_from_a_file_or_stdin(sh, monkeypatch, encoding, newline):
    data = "  Grüße\nzwei\n\n".replace("\n", newline).encode(encoding)
    (sh.folder / "p.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    for how in (["--prompt-file", "p.txt"], ["-"]):
        assert sh("run", "chain.py:solo", *how).out == "Heard:   Grüße\nzwei\n"


@pytest.mark.parametrize(
    "data, words",
    [("a\nGrüße".encode("cp1252"), "line 2"), ("a".encode("utf-16-le"), "NUL"), (b" \n", "empty")],
)
def test_an_unreadable_prompt_is_not_guessed_at(sh, data, words):
    (sh.folder / "p.txt").write_bytes(data)
    sh("run", "chain.py:solo", "--prompt-file", "p.txt").refused(2, words)


def test_a_prompt_may_start_with_a_dash(sh):
    assert sh("run", "--id", "a", "--", "chain.py:solo", "--help").out == "Heard: --help\n"
    assert sh("run", "chain.py:solo", "--id", "b", "--", "--help").out == "Heard: --help\n"


def test_wrong_input_starts_no_run(sh):
    sh("run", "chain.py:solo", "--files", "nowhere").refused(2, "nowhere")
    sh("run", "chain.py:solo", "--files", "").refused(2, "--files")
    sh("run", "chain.py:solo", "--prompt-file", "nowhere").refused(2, "nowhere")
    sh("run", "chain.py:solo", "a", "--prompt-file", "chain.py").refused(2, "not both")
    sh("run", "chain.py:solo", "a", "--model", "nope:x").refused(2, "'nope'", "anthropic")
    sh("run", "chain.py:solo", "a", "--sandbox", "nope").refused(2, "'nope'", "local")
    sh("resume", "nothing").refused(2, "no run 'nothing'")
    sh("frobnicate").refused(2, "invalid choice")
    assert sh("runs", "--json").json == [] and sh().code == 2


def test_a_provider_that_cannot_be_used(sh, monkeypatch):
    sh.model.script = [Raw({"error": {"message": "The model `m` does not exist"}}, 404)]
    sh("run", "chain.py:solo", "Hi").refused(1, "does not exist", "anabranch resume")
    monkeypatch.setenv("OPENAI_BASE_URL", url := f"http://127.0.0.1:{free_port()}")
    sh("run", "chain.py:solo", "Hi").refused(1, url.removeprefix("http://"))
    sh("run", "chain.py:solo", "Hi", "--model", "anthropic:claude").refused(1, "ANTHROPIC_API_KEY")


@pytest.mark.parametrize(
    "args, extra", [(["run", "chain.py:solo", "Hi", "--model", "local"], "local"), (["ui"], "web")]
)
def test_a_missing_extra(sh, args, extra):
    absent = (
        "onnxruntime huggingface_hub numpy tokenizers llguidance onnx fastapi uvicorn starlette"
    )
    script = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
    script += "from anabranch._cli import main; sys.exit(main())"
    sh.child(*args, command=[sys.executable, "-c", script]).refused(1, f'"{extra}" extra')


def test_help_imports_nothing_heavy(sh):
    done = sh.child("--help", command=[sys.executable, "-X", "importtime", "-m", "anabranch"])
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert "argparse" in imported and "rerun" in done.out
    assert not imported & {"rich", "pydantic", "aiohttp", "fastapi", "mcp", "sqlite3"}


@needs_sh
def test_flags_place_the_commands_and_a_rerun_keeps_those_not_named(shell, monkeypatch):  # noqa: F811
    shell.write(
        "flow.py",
        """
        from anabranch.tools import shell

        def flow(session):
            return shell.call(session, command="cat ~/made; echo $PASSED ${PATH%%:*}")
        """,
    )
    tools = shell.write("tools/program", "").parent
    monkeypatch.setenv("PASSED", "on")
    flags = ("--setup", "echo installed >~/made", "--path", "tools", "--inherit", "PASSED")
    ended = shell("run", "flow.py:flow", "--id", "first", "--network", *flags)
    assert f"installed\non {tools}" in ended.out, ended
    assert shell("rerun", "first", "--id", "second", "--no-network", "--redo", "shell").code == 0
    kept = {"setup": flags[1], "path": [tools], "inherit": ["PASSED"]}
    assert ab.load_run("first").result.sandbox == ab.Sandbox(network=True, **kept)
    assert ab.load_run("second").result.sandbox == ab.Sandbox(**kept)
    shell("run", "flow.py:flow", "--setup", "").refused(2, "setup is one shell command")
