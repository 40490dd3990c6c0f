"""The four questions, asked of one run by a process that lacks its workflow."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from support import audited

import anabranch as ab
from anabranch import audit
from anabranch.stores import care

ASK = """
import sys, anabranch as ab
from anabranch import audit
run = ab.load_run("release", store=sys.argv[1])
for answer in audit.why(run), audit.blame(run, "calc.py"), audit.recalled(run), audit.dropped(run):
    print(answer.to_json())
assert "support" not in sys.modules
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    store = tmp_path_factory.mktemp("audit") / "store"
    return store, *audited.release(store)


@pytest.fixture(scope="module")
def run(made):
    return made[1]


@pytest.fixture(scope="module")
def answers(made):
    store = made[0]
    done = subprocess.run([sys.executable, "-c", ASK, store], capture_output=True, cwd=store.parent)
    assert done.returncode == 0, done.stderr
    names = ["why", "blame", "recalled", "dropped"]
    return dict(zip(names, map(json.loads, done.stdout.splitlines()), strict=True))


def test_why(answers, run):
    why = answers["why"]
    assert why["result"] == run.result.id
    assert [(step["kind"], step["by"], step["branch"]) for step in why["path"]] == [
        ("recall", "Release", "main"),
        ("agent", "triage", "main"),
        ("agent", "careful", "careful[1]"),
        ("agent", "writer", "writer[2]"),
        ("merge", "", "main"),
        ("agent", "reviewer", "main"),
        ("summary", "compress", "main"),
        ("decision", "router", "main"),
        ("agent", "shipper", "main"),
        ("approval", "ada", "main"),
        ("agent", "shipper", "main"),
        ("commit", "Release", "main"),
    ]
    steps = {step["kind"]: step for step in why["path"]}
    assert steps["decision"]["text"] == "chose ship from ship, rework"
    assert steps["decision"]["reason"] == "The review found no fault."
    assert steps["approval"]["text"] == 'approved publish({"version": "1.1"})'
    assert why["path"][3]["tools"] == ["write_file", "write_file"]
    (lost,) = why["discarded"]
    assert (lost["branch"], lost["text"]) == ("sloppy[0]", "Hard-coded it.")
    assert lost["usage"]["cost"] == why["discarded_usage"]["cost"] == pytest.approx(0.02)


def test_blame(answers):
    first, second = answers["blame"]["lines"]
    assert (first["text"], first["author"], first["tool"]) == ("def total(xs):", "user", None)
    assert second["text"] == "    return sum(xs)"
    assert (second["author"], second["tool"], second["branch"]) == (
        "careful",
        "shell",
        "careful[1]",
    )
    assert json.loads(second["arguments"]) == {"command": "sed -i 's/ - 1//' calc.py"}


def test_recalled(answers):
    def origins(event):
        return [(f["text"], f["run"], [s["text"] for s in f["sources"]]) for f in event["facts"]]

    recall, commit = answers["recalled"]["events"]
    assert (recall["action"], recall["scope"], commit["action"]) == ("recall", "team", "commit")
    assert origins(recall) == [("Fix total with sed.", "lesson", ["Fix total with sed."])]
    assert origins(commit) == [("Version 1.1 was released.", "release", ["Version 1.1 is out."])]


def test_dropped(answers, run):
    masked, summarised = answers["dropped"]["omissions"]
    assert (masked["how"], masked["by"]) == ("masked", "reviewer")
    (log,) = masked["chunks"]
    assert all(line in log["text"] for line in audited.LOG.splitlines())
    assert "one short" not in audit.request(run, masked["calls"][0]).to_json()
    assert summarised["summary"] == "total() was fixed and documented."
    assert log in summarised["chunks"]
    assert "Removed the - 1." in [chunk["text"] for chunk in summarised["chunks"]]
    assert log["id"] not in [chunk.id for chunk in run.result.chunks]


def test_a_packed_run_answers_too(made, run, tmp_path):
    care.pack("release", tmp_path / "run.pack", store=made[0])
    care.unpack(tmp_path / "run.pack", store=tmp_path / "other")
    copy = ab.load_run("release", store=tmp_path / "other")
    for ask in audit.why, audit.dropped, audit.timeline, audit.lineage:
        assert ask(copy) == ask(run)
    assert audit.blame(copy, "README") == audit.blame(run, "README")
    (fact,) = audit.recalled(copy).events[0].facts
    assert (fact.text, fact.run, fact.sources) == ("Fix total with sed.", "lesson", ())


def test_every_request_is_rebuilt_as_it_was_sent(made, run):
    def essence(request):
        said = [(m.role, m.text, [(c.id, c.arguments) for c in m.calls]) for m in request.messages]
        return request.instructions, said, len(request.tools), json.dumps(request.output)

    calls = [call for call in audit.timeline(run).calls if call.kind == "model"]
    rebuilt = [audit.request(run, call.id) for call in calls]
    assert all(request.verified for request in rebuilt)
    assert sorted(map(essence, rebuilt)) == sorted(map(essence, made[2].requests))
    assert audit.request(run, calls[3].node[:11]) == rebuilt[3]


def test_spending_adds_up(run):
    spending = audit.spending(run)
    for shares in spending.agents, spending.branches:
        assert sum(share.usage.tokens for share in shares) == run.usage.tokens
    branches = {share.name: share for share in spending.branches}
    assert branches.keys() == {"main", "sloppy[0]", "careful[1]", "writer[2]"}
    assert (branches["writer[2]"].calls, branches["writer[2]"].usage.requests) == (4, 2)
    assert "Release.router" in str(spending)


def test_the_lineage_has_each_session_once(run):
    graph = audit.lineage(run)
    nodes = [json.loads(line) for line in graph.to_jsonl().splitlines()]
    seen = set()
    for node in nodes:
        assert node["id"] not in seen and seen >= set(node["parents"])
        seen.add(node["id"])
    assert {n["id"] for n in nodes if n["role"] == "kept"} == {s.id for s in run.result.lineage()}
    assert {n["branch"] for n in nodes if n["role"] == "discarded"} == {"sloppy[0]"}
    asides = [n["name"] for n in nodes if (n["role"], n["op"]) == ("aside", "answer")]
    assert asides == ["router:selector", "memory"]
    assert sum(node["name"] == "read_file" for node in nodes) == 2
    assert graph.to_mermaid().count("> n") == sum(len(node["parents"]) for node in nodes)


def test_text_forms(run):
    assert "chose ship from ship, rework: The review found no fault." in str(audit.why(run))
    assert "careful on careful[1]: shell(" in str(audit.blame(run, "calc.py"))
    assert "from run lesson" in str(audit.recalled(run))
    assert str(audit.dropped(run)).count("line 19: total() is one short") == 1


def test_blame_on_a_discarded_branch(run):
    (line,) = audit.blame(run, "calc.py", node=audit.why(run).discarded[0].node).lines
    assert (line.text, line.author) == ("total = 0", "sloppy")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda run: audit.why(run.id), "load_run"),
        (lambda run: audit.blame(run, "nothing.py"), "The run changed: .*calc.py"),
        (lambda run: audit.blame(run, None), "path is text"),
        (lambda run: audit.blame(run, "calc.py", node="s2-zzzzzz"), "no Session"),
        (lambda run: audit.blame(run, "calc.py", node=[]), "no Session"),
        (lambda run: audit.request(run, run.result.id), "no model call"),
        (lambda run: audit.request(run, 7), "no model call"),
    ],
)
def test_bad_questions(run, ask, message):
    with pytest.raises(ab.UsageError, match=message):
        ask(run)


def test_hostile_text_stays_text(default_store):
    run = audited.hostile(default_store)
    call = next(call for call in audit.timeline(run).calls if call.kind == "model")
    asks = audit.why, audit.recalled, audit.dropped, audit.timeline, audit.spending, audit.lineage
    reports = [
        *(ask(run) for ask in asks),
        audit.blame(run, "<i>.txt"),
        audit.request(run, call.id),
    ]
    for report in reports:
        assert "\\x1b[2J" in str(report)
        assert str(report).replace("\n", "").isprintable() and report.to_json().isprintable()
        assert not any(line.startswith("%%") for line in str(report).splitlines())

    for line in audit.lineage(run).to_mermaid().splitlines():
        label = line.partition('["')[2].rpartition('"]')[0]
        assert not set(label) & set('"<>[]{}()%`|\\&') and label.isprintable()

    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(run._repr_html_() + run.pending[0].session._repr_html_())
    assert tags == {"div", "b", "span", "table", "tr", "td"}
    assert "<script>" in "".join(texts) and "<i>.txt" in texts and "\x1b" not in "".join(texts)
