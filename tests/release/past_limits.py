"""Gives every limit far too much, under a cap on memory and time, and prints what came of each."""

import json
import resource
import sys
from functools import reduce
from pathlib import Path

import anabranch as ab
from anabranch.models import ToolCall
from anabranch.testing import ScriptedModel
from anabranch.tools import read_file, shell
from anabranch.tools.mcp import MCP

EMPTY, DEEP_JSON = ab.Session(), "[" * 100_000 + "]" * 100_000
DEEP = reduce(lambda inner, _: [inner], range(100_000), [])
memory = ab.Memory(scope="ada", embeddings=False)


def sparse(folder, count, size):
    Path(folder).mkdir()
    for number in range(count):
        with open(f"{folder}/{number}", "wb") as file:
            file.truncate(size)
    return folder


def text_file(name, text):
    Path(name).write_text(text)
    return name


@ab.step
def take(value: object) -> None:
    pass


@ab.step
def give() -> list[object]:
    return DEEP


@ab.tool
def nest() -> list[object]:
    """Returns too much nesting."""
    return DEEP


@ab.tool
def swallow(value: list[object]) -> str:
    """Takes anything."""
    return "Swallowed."


@ab.workflow
def endless(session):
    return endless(session)


def as_a_model_calls(tool, made):
    result = ab.Agent("Go.", ScriptedModel(made, "Done."), tools=[tool])(ab.Session("Go."))
    raise ab.ToolError(result.chunks[-2].text)


def answering(value):
    run = ab.run(ab.workflow(lambda session: ab.ask(session, "Well?", output=list)), EMPTY)
    run.answer(run.pending[0].id, value)


def looping():
    Path("loop").mkdir()
    Path("loop/link").symlink_to("link")
    return ab.Session(files="loop")


def imported(*content):
    return ab.Session.from_messages([{"role": "assistant", "content": list(content)}])


CASES = {
    "file in a folder": lambda: ab.Session(files=sparse("one", 1, 1 << 34)),
    "file from Python": lambda: EMPTY.write("a", bytes(101 << 20)),
    "bytes in a folder": lambda: ab.Session(files=sparse("many", 30, 99 << 20)),
    "number of files": lambda: ab.Session(files={str(n): b"" for n in range(200_001)}),
    "path depth": lambda: EMPTY.write("a/" * 1_000_000 + "a", ""),
    "path depth in a tool": lambda: read_file.call(EMPTY, path="a/" * 1_000_000 + "a"),
    "links": lambda: read_file.call(looping(), path="link"),
    "stored object": lambda: ab.save_session(ab.Session("a" * (257 << 20))),
    "name length": lambda: EMPTY.write("a" * 1_000_000, ""),
    "attachment": lambda: ab.File(sparse("attached", 1, 1 << 34) + "/0"),
    "attachment in a message": lambda: imported(
        {"type": "image_url", "image_url": "data:image/png;base64," + "A" * (80 << 20)}
    ),
    "nested message": lambda: imported({"type": "tool_use", "id": "", "name": "a", "input": DEEP}),
    "text file": lambda: MCP.from_file(sparse("settings", 1, 1 << 34) + "/0"),
    "nested settings file": lambda: MCP.from_file(text_file("mcp.json", DEEP_JSON)),
    "nested model setting": lambda: ab.Model("openai:any", extra_body={"a": DEEP}),
    "nested sandbox setting": lambda: ab.Sandbox("local", a=DEEP),
    "command": lambda: shell.call(EMPTY, command="x" * 10_000_000),
    "variable": lambda: shell.call(EMPTY.to(ab.Sandbox(env={"A": "a" * 200_000})), command=":"),
    "nested calls": lambda: endless(EMPTY),
    "nested step argument": lambda: take(DEEP),
    "nested step result": lambda: give(),
    "nested tool argument": lambda: swallow.call(EMPTY, value=DEEP),
    "nested tool result": lambda: nest.call(EMPTY),
    "nested argument from a model": lambda: as_a_model_calls(
        swallow, ToolCall("swallow", f'{{"value": {DEEP_JSON}}}')
    ),
    "nested answer from a model": lambda: ab.Agent(
        "Go.", ScriptedModel(DEEP_JSON), output=list, retries=0
    )(EMPTY),
    "nested answer from a person": lambda: answering(DEEP),
    "run id": lambda: ab.run(endless, EMPTY, id="a" * 201),
    "fact": lambda: memory.add("a " * 10_000_000),
    "query": lambda: memory.search("a " * 10_000_000),
    "scope": lambda: memory.scoped("a" * 501),
    "facts in a search": lambda: memory.search("a", k=1001),
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (1536 << 20, 1536 << 20))  # with the threads' stacks
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    outcomes = {}
    for name, case in CASES.items():
        print(name, file=sys.stderr)
        try:
            case()
            outcomes[name] = False, "It was accepted."
        except Exception as error:
            outcomes[name] = isinstance(error, ab.Error), f"{type(error).__name__}: {error}"
    print(json.dumps(outcomes))
