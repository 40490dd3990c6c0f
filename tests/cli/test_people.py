import random
import sys

import pytest
from support.cli import HOSTILE, Terminal, harmless, shell  # noqa: F401

import anabranch as ab
from anabranch._cli.settling import parse_answer

FLOWS = """
    import os
    import anabranch as ab
    from anabranch.tools import shell

    @ab.tool(approve=True)
    def pay(to: str, amount: int) -> str:
        return f"Paid {to} {amount}."

    def paying(session):
        try:
            return pay.call(session, to=session.text, amount=5)
        except ab.ToolError as error:
            return error.session

    def twice(session):
        results = ab.parallel(session, [paying] * 2)
        return session.say(" ".join(result.text for result in results))

    def asking(session):
        name = ab.ask(session, "Your code?").output
        number = ab.ask(session, "How many?", output=int).output
        return session.say(repr((name, number)))

    @ab.tool
    def launch() -> str:
        if not os.path.exists("launched"):
            open("launched", "w").close()
            os._exit(9)
        return "Launched again."

    def crashing(session):
        return launch.call(session)

    def command(session):
        return session.say(shell.call(session, command="echo ran").output.stdout.strip())
"""


@pytest.fixture
def sh(shell):  # noqa: F811
    shell.write("people.py", FLOWS)
    return shell


def test_a_paused_run_says_how_to_go_on(sh):
    paused = sh.child("run", "people.py:paying", HOSTILE, "--id", "a")
    (item,) = ab.load_run("a").pending
    assert (paused.code, paused.out) == (3, "") and harmless(paused.err)
    assert f"anabranch approve a {item.id}" in paused.err and '"amount": 5' in paused.err
    assert sh("resume", "a", "--json").json["pending"][0]["args"] == {"to": HOSTILE, "amount": 5}
    assert sh("replay", "a").code == 3
    sh("approve", "a", "--args", "[1]").refused(2, "JSON object")
    sh("answer", "a", "yes").refused(2, "approve or reject")
    assert sh("approve", "a", "--args", '{"to": "Bo"}', "--by", "Ada").code == 0
    sh("approve", "a").refused(2, "waits for nobody", "anabranch resume a")
    assert sh("resume", "a").out.endswith("Paid Bo 5.\n")
    assert "Ada" in sh("why", "a").out


@pytest.mark.parametrize(("id", "advice"), [("desk-1", "The service desk"), ("a", "resume a")])
def test_nobody_is_told_to_resume_what_a_service_goes_on_with(sh, id, advice):
    sh("run", "people.py:paying", "Bo", "--id", id, "--tag", "service=desk")
    assert advice in sh("approve", id).err


def test_one_of_several_items_must_be_named(sh):
    first, second = sh("run", "people.py:twice", "Al", "--id", "a", "--json").json["pending"]
    sh("approve", "a").refused(2, first["id"], second["id"])
    sh("approve", "a", "nope").refused(2, first["id"])
    left = sh("reject", "a", "--reason", "Too much.", first["id"], "--json").json["pending"]
    assert left == [second] and sh("approve", "a", "--all").code == 0
    assert sh("resume", "a").out == "A person rejected this call. Too much. Paid Al 5.\n"


def test_answers_take_the_type_that_was_asked_for(sh):
    sh("run", "people.py:asking", "--id", "a")
    sh("answer", "a", "007")
    (item,) = sh("resume", "a", "--json").json["pending"]
    sh("answer", "a", "many").refused(2, "integer")
    sh("answer", "a", item["id"]).refused(2, "Give the answer")
    sh("answer", "a", item["id"], "-3")
    assert sh("resume", "a").out == "('007', -3)\n"


@pytest.mark.parametrize(
    "text, schema, value",
    [
        ("42", {"type": "string"}, "42"),
        ('"a"', {"type": "string"}, '"a"'),
        ("Yes", {"type": "boolean"}, True),
        ("False", {"type": "boolean"}, False),
        ("no", {"enum": ["yes", "no"]}, "no"),
        ("1", {"enum": ["1", "2"], "type": "string"}, "1"),
        ("42", {"anyOf": [{"type": "string"}, {"type": "null"}]}, "42"),
        ('{"a": 1}', {"type": "object"}, {"a": 1}),
        ("NaN", None, "NaN"),
    ],
)
def test_what_typed_text_means(text, schema, value):
    assert repr(parse_answer(text, schema)) == repr(value)


def test_any_text_is_an_answer_or_a_clear_error():
    chance = random.Random(1)
    pieces = [*'[]{}",:-1.e \\\0', "null", "true", "[" * 5000, "9" * 5000, "\ud800"]
    for _ in range(500):
        text = "".join(chance.choices(pieces, k=chance.randrange(5)))
        assert parse_answer(text, {"type": "string"}) == text
        try:
            assert type(parse_answer(text, {"type": "integer"})) is int
        except ab.UsageError as error:
            assert len(str(error)) < 200


def test_a_terminal_asks_for_approvals(sh):
    with Terminal("run", "people.py:twice", HOSTILE) as terminal:
        terminal.expect("Allow it?", "what\n")
        terminal.expect("Allow it?", "e\n")
        terminal.expect("JSON object", '{"amount": "lots"}\n')
        terminal.expect("amount: Input should be a valid integer")
        terminal.expect("Allow it?", "e\n")
        terminal.expect("JSON object", '{"to": "Bo"}\n')
        terminal.expect("Allow it?", "no\n")
        terminal.expect("Reason", "Once is enough.\n")
        assert terminal.wait() == 0
    assert "Paid Bo 5. A person rejected this call. Once is enough." in terminal.text
    assert b"\x1b]0" not in terminal.raw and b"\x1b[2J" not in terminal.raw


def test_a_terminal_asks_questions_and_can_leave_them_for_later(sh):
    with Terminal("run", "people.py:asking", "--id", "a") as terminal:
        terminal.expect("Answer", "007\n")
        terminal.expect("Answer", "many\n")
        terminal.expect("Answer", "\n")
        assert terminal.wait() == 3
    for keys, code in [("\x04", 3), ("\x03", 130)]:
        with Terminal("resume", "a") as terminal:
            terminal.expect("Answer", keys)
            assert (terminal.wait(), ab.load_run("a").status) == (code, "paused")
        assert "Traceback" not in terminal.text
    sh("answer", "a", "3")
    assert sh("resume", "a").out == "('007', 3)\n"


def test_an_unknown_outcome_takes_a_word_about_that_call(sh):
    assert sh.child("run", "people.py:crashing", "--id", "a").code == 9
    assert "is unknown" in sh("resume", "a").err
    sh("approve", "a", "--all").refused(2, "unknown")
    with Terminal("resume", "a") as terminal:
        terminal.expect("Run it again?", "s\n")
        terminal.expect("Its result", "It went up.\n")
        assert terminal.wait() == 0
    assert ab.load_run("a").result.text == "It went up."


@pytest.mark.parametrize("keys, code, words", [("y\n", 0, "ran\n"), ("\n", 1, "absent")])
def test_a_terminal_offers_to_run_unconfined(sh, keys, code, words):
    script = (
        "import sys, anabranch.sandboxes._local.backend as local, anabranch._cli as cli\n"
        "for mechanism in local._CONFINING: mechanism.problem = lambda: 'absent'\n"
        "sys.exit(cli.main())"
    )
    command = [sys.executable, "-c", script]
    with Terminal("run", "people.py:command", "--id", "a", command=command) as terminal:
        terminal.expect("Use local:unconfined", keys)
        assert terminal.wait() == code and words in terminal.text, terminal.text
    assert ab.load_run("a").input.sandbox == ("local" if code else "local:unconfined")
