import csv
import itertools
import json
import os
import subprocess
import sys
from typing import Literal

import pytest
from support import TOOLS, need

import anabranch as ab
from anabranch.evals import Case, Score, evaluate, load_cases
from anabranch.search import BestOf
from anabranch.testing import ScriptedModel, call

WANTED = [Case("Où, donc?", "here"), Case('Say "hi";\nnow', "007")]
ROWS = '"Où, donc?",here\n"Say ""hi"";\nnow",007\n'
OBJECTS = [{"input": case.input, "expected": case.expected} for case in WANTED]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"input,expected\n{ROWS}", "utf-8"),
        (f"Input , EXPECTED\n{ROWS}".replace("\n", "\r\n"), "utf-8-sig"),
        (f"Input\n\nSaved in May, by Ada\n,\ninput,expected,,\n\n{ROWS},,\n\n", "utf-8"),
        ('sep=;\nexpected;input;note\nhere;Où, donc?;x\n 007 ; "Say ""hi"";\nnow" \n', "utf-8"),
        ('input\texpected\nOù, donc?\there\ninput\texpected\n"Say ""hi"";\nnow"\t007', "utf-16"),
        ("\n\n".join(map(json.dumps, OBJECTS)), "utf-8-sig"),
        (json.dumps(OBJECTS, indent=2).replace("input", "Input"), "utf-8"),
    ],
)
def test_a_file_gives_the_same_cases_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "cases.txt").write_bytes(text.encode(encoding))
    assert load_cases(path) == WANTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"question;answer\na;b\n", "no 'input', only: 'question', 'answer'.*input="),
        (b"input,label\na,b\n", "no 'expected', only: 'input', 'label'.*expected="),
        (b"input,expected\na,b\nc, d,e\n", "line 3: there are 3 cells under 2 columns"),
        (b'input,expected\n"a,b\nc,d\n', "line 2: a cell starts with a quote"),
        (b'input,expected\na,"\n', "line 2: a cell starts with a quote"),
        (b"input,expected\na,b\n,c\n", "line 3: 'input' is empty"),
        (b"input,expected\na,b\nSaved in May\n", "line 3: 'Saved in May' has no ','"),
        (b"Name,input\nAnn,a\nAnn,a\nAnn,b\n", "line 4: 'Ann' is already the name"),
        (b"input,input\na,b\n", "two columns named 'input'"),
        (b"input,expected\nO\xf9,b\n", "line 2.*Save it as UTF-8"),
        (b'{"input": "a"}\n{"input": \'b\'}\n', "line 2: this is not JSON"),
        (b'{"input": "a", "files": "gone"}', "names a folder"),
        (b"input,expected\n", "has no cases"),
        (b"", "has no cases"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, data, message):
    (path := tmp_path / "cases.txt").write_bytes(data)
    with pytest.raises(ab.UsageError, match=message):
        load_cases(path)


def test_several_columns_make_one_input_and_an_empty_cell_expects_nothing(tmp_path):
    (path := tmp_path / "cases.csv").write_text("name;Sum;expected\nAnn;3,50;Meals\nAnn;;\n")
    assert load_cases(path, input=["Name", "Sum"]) == [
        Case("Name: Ann\nSum: 3,50", "Meals"),
        Case("Name: Ann", None),
    ]
    with pytest.raises(ab.UsageError, match="no 'Total', only"):
        load_cases(path, input=["Name", "Total"])
    with pytest.raises(ab.UsageError, match="names of columns"):
        load_cases(path, input=[])


@pytest.mark.parametrize(
    ("output", "reply", "shown"),
    [
        (Literal["Meals", "Travel"], '{"value": "Meals"}', "Meals"),
        (list[int], '{"value": [1, 2]}', "[1, 2]"),
        (str, '{"value": "Meals"}', '{"value": "Meals"}'),
    ],
)
def test_a_table_shows_a_typed_answer_as_its_value(tmp_path, output, reply, shown):
    agent = ab.Agent("Book it.", ScriptedModel(reply), output=output)
    report = evaluate(agent, [Case("Taxi", "Travel")], lambda result, case: 0)
    assert str(report).endswith(f"  {shown}")
    report.export(tmp_path / "rows.csv")
    with open(tmp_path / "rows.csv", encoding="utf-8-sig", newline="") as file:
        assert next(csv.DictReader(file))["output"] == shown


def test_json_gives_a_case_all_its_parts(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/a.txt").write_text("a")
    first = {"q": "Go.", "a": {"n": 1}, "name": 7, "files": "repo", "approve": True, "answers": [2]}
    second = {"q": [{"role": "user", "content": "Hi."}], "a": None}
    (path := tmp_path / "cases.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second)}")
    one, two = load_cases(path, input="q", expected="a")
    assert (one.expected, one.name, one.approve, one.answers) == ({"n": 1}, "7", True, [2])
    assert (dict(one.session.files), two.input.text) == ({"a.txt": b"a"}, "Hi.")


def test_text_stays_text_in_a_table(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2", "\t+x", 'plain, "é"\nmore']
    report = evaluate(lambda s: s, [Case(t, t) for t in texts], lambda r, c: Score(-1, r.text))
    assert report.export(tmp_path / "rows.csv") == 5
    with open(tmp_path / "rows.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for column in ("input", "expected", "output", "feedback"):
        assert [row[column] for row in rows] == [*(f"'{text}" for text in texts[:4]), texts[4]]
    assert rows[0]["score"] == "-1.0"
    with pytest.raises(ab.UsageError, match="Cannot write"):
        report.export(tmp_path / "no/rows.csv")
    with pytest.raises(ab.UsageError, match=r"End it in \.csv"):
        report.export(tmp_path / "rows.XLSX")


@ab.tool(repeatable=True)
def look(what: str) -> str:
    """Looks."""
    return f"A {what}."


def lines_of(report, path, format, **options):
    written = report.export(path, format=format, **options)
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert len(lines) == written
    return lines


def test_messages_are_each_call_as_sent_with_its_accepted_reply(tmp_path):
    def redact(call, proceed):
        return proceed(call.map_text(lambda text: text.replace("1234", "####")))

    agent = ab.Agent("Help.", tools=[look], validate=lambda t: t != "bad", examples=[("a", "b")])
    model = ScriptedModel(call("look", what="cat"), "bad", "good")
    picture = ab.File(b"\x89PNG\r\n\x1a\n", name="a.png")
    cases = [Case(ab.Session("Card 1234.", picture))]
    report = evaluate(agent.wrap(redact), cases, lambda r, c: 1, model=model)
    first, last = lines_of(report, tmp_path / "m.jsonl", "messages")
    assert first["tools"][0]["function"]["description"] == "Looks."
    assert first["messages"] == last["messages"][:5]
    system, *sent, reply = last["messages"]
    assert (system["content"], reply) == ("Help.", {"role": "assistant", "content": "good"})
    text, image = sent[2]["content"]
    assert text["text"] == "Card ####." and image["image_url"]["url"].startswith("data:image/png")
    real = model.requests[-1].messages
    assert [(m["role"], m["content"]) for m in sent[4:]] == [(m.role, m.text) for m in real[4:]]
    assert sent[3]["tool_calls"][0]["id"] == sent[4]["tool_call_id"] == real[4].call.id
    assert lines_of(report, tmp_path / "m.jsonl", "messages", min_score=2) == []


def test_preferences_pair_the_replies_to_one_request(tmp_path):
    model = ScriptedModel("2", "9", "5", "4", "4", "4")
    cases = [Case("a"), Case("b")]
    report = evaluate(
        ab.Agent("Guess."), cases, lambda r, c: int(r.text), repeats=3, limit=1, model=model
    )
    [pair] = lines_of(report, tmp_path / "p.jsonl", "preferences")
    assert [message["content"] for message in pair["input"]["messages"]] == ["Guess.", "a"]
    assert pair["preferred_output"] == [{"role": "assistant", "content": "9"}]
    assert pair["non_preferred_output"] == [{"role": "assistant", "content": "2"}]


def test_trajectories_pass_harbors_validator(tmp_path):
    need((TOOLS / "atif/harbor").exists(), "atif")
    numbers = itertools.count()

    def reply(request):
        if request.instructions == "Lead." and request.messages[-1].role != "tool":
            return [call("look", what="cat"), call("helper", task="Help."), call("look", what=1)]
        return str(next(numbers))

    lead = ab.Agent("Lead.", name="lead", tools=[look, ab.Agent("Assist.", name="helper")])

    def flow(session):
        assert session.text != "Fail."
        return look.call(BestOf(lead, lambda s: int(s.text), n=2)(session), what="dog")

    cases = [Case("Go."), Case("Fail."), Case(ab.Session())]
    report = evaluate(flow, cases, lambda r, c: 1, model=ScriptedModel(reply), id="../e")
    assert report.export(tmp_path / "out", format="atif") == 3
    for path in (tmp_path / "out").iterdir():
        command = [sys.executable, "-m", "harbor.utils.trajectory_validator", path]
        settings = os.environ | {"PYTHONPATH": str(TOOLS / "atif")}
        checked = subprocess.run(command, env=settings, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout + checked.stderr
    written = [json.loads(path.read_text()) for path in (tmp_path / "out").iterdir()]
    [steps] = [one["steps"] for one in written if one["session_id"] == report.rows[0].run.id]
    observed = [
        (len(s["tool_calls"]), len(s["observation"]["results"])) for s in steps if "tool_calls" in s
    ]
    assert sorted(observed) == [(1, 1), (3, 3), (3, 3)]
    assert sum("metrics" in step for step in steps) == report.rows[0].usage.requests
    assert {step["extra"]["role"] for step in steps} == {"kept", "discarded"}
