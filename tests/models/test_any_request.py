"""No session, tool schema or attachment stops a run, at servers that refuse what real ones do."""

import json
import random
import re

import pytest
from support import wire_rules
from support.provider import Say
from support.refusals import CORRUPT, attachments_of, strict

import anabranch as ab
from anabranch.models import Message, Request, ToolSpec

FAMILIES = [
    "azure:gpt-5.6-sol",
    "openai:gpt-5.4",
    "anthropic:claude-haiku-4-5",
    "anthropic:claude-opus-5-5",
    "google:gemini-3.7-flash",
    "deepseek:deepseek-chat",
    "mistral:mistral-large",
    "ollama:llama3",
    "xai:grok-4",
    "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
    "bedrock:us.amazon.nova-2-lite-v1:0",
    "bedrock:meta.llama3-3-70b-instruct-v1:0",
    "vertex:gemini-3.7-flash",
    "vertex:claude-opus-5-5",
    "vertex:meta/llama-4-maverick-maas",
]
GOOD = ab.File(b"\x89PNG picture", name="good.png")
FILES = [
    GOOD,
    ab.File(b"\xff\xd8\xff photo"),
    ab.File(b"%PDF paper", name="Q3 report (final).v2.pdf"),
    ab.File("Grüße".encode("utf-16"), name="note.txt"),
    ab.File(b"", name="empty.txt"),
    ab.File(b"", name="empty.png"),
    ab.File(CORRUPT),
    ab.File(b"%PDF corrupt", name="locked.pdf"),
    ab.File(b"\xff\xd8\xff photo", media_type="image/png"),
    ab.File(b"BM\0", name="scan.bmp"),
    ab.File(b"RIFF\0\0\0\0WAVE", name="call.wav"),
    ab.File(b"PK\0", name="sheet.xlsx"),
]
LEAVES = [
    *({"type": kind} for kind in ("string", "integer", "array", "object", "decimal", ["null"])),
    {"const": 1},
    {"$ref": "#/$defs/Part"},
    {"$ref": "https://example.org/part.json"},
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "number", "exclusiveMinimum": True},
    {"type": "string", "required": True},
    {"properties": [], "allOf": {"a": 1}, "anyOf": 3, "required": [{}]},
    {},
]


def random_schema(chance, depth=0):
    kind = chance.choice(
        ["properties"] * 3 + ["anyOf", "oneOf", "allOf"] + [None] * (1 + depth * 6)
    )
    if kind is None:
        schema = dict(chance.choice(LEAVES))
    elif kind == "properties":
        names = chance.sample(["a", "b", "type", "filter[name]", "größe"], chance.randint(0, 2))
        schema = {"type": "object", kind: {n: random_schema(chance, depth + 1) for n in names}}
    else:
        schema = {kind: [random_schema(chance, depth + 1) for _ in range(chance.randint(0, 2))]}
    if not depth:
        schema["$defs"] = {"Part": {"properties": {"next": {"$ref": "#/$defs/Part"}}}}
    return schema


def fetch(number: int) -> ab.File:
    """Fetches a file."""
    if number >= len(FILES):
        raise LookupError("There is no such file.")
    return FILES[number]


class Work:
    """Random things to do to a Session, with a model that makes random calls."""

    def __init__(self, provider, spec, seed):
        self.chance = chance = random.Random(f"{spec} {seed}")
        self.accepted = []
        provider.answer = strict(spec.partition(":")[2], self.answer)
        self.model = provider.model(spec, retries=0, reasoning=chance.choice([None, "high"]))
        self.offered = [ToolSpec(f"t{i}", "", random_schema(chance)) for i in range(4)]

    def answer(self, request):
        chance = self.chance
        self.accepted.append(request)
        calls = [("fetch", json.dumps({"number": number})) for number in range(len(FILES) + 3)]
        calls += [("fetch", "{"), ("no such.tool", "{}")]
        calls += [(name, "{}") for name in re.findall(r"transfer_to_\w+", request.raw.decode())] * 3
        calls = chance.choices(calls, k=chance.choice([0, 0, 1, 2, 3]))
        # Servers of Chat Completions each have their own field for reasoning.
        thought = chance.choice(["", f"{len(self.accepted):06}"]) if request.api != "chat" else ""
        return Say(chance.choice(["Well.", "é\0"] + [" \n"] * bool(calls)), calls, thought)

    def offer_more(self, call, proceed):
        """Schemas as an MCP server may bring them, which Python's types cannot give."""
        if call.kind == "model" and call.request.tools:
            call = call.replace(tools=(*call.request.tools, *self.offered))
        return proceed(call)

    async def speak(self, session):
        def agent(tools, **options):
            return ab.Agent("Work.", self.model, tools=tools, max_steps=3, **options)

        team = ab.Team({"a": agent([fetch]), "b": agent([fetch])})
        flow = self.chance.choice([team, agent([fetch], name="a"), agent([], name="a")])
        try:
            return await flow.wrap(self.offer_more).acall(session)
        except ab.StepLimit as error:
            return error.session

    async def step(self, sessions):
        chance = self.chance
        session, other = sessions[-1], chance.choice(sessions)
        match chance.randrange(8):
            case 0:
                return session.say("Look.", *chance.choices(FILES, k=chance.randint(1, 4)))
            case 1:
                return session.merge(other.say("Aside."), chunks=chance.choice(["all", "answers"]))
            case 2:
                nodes = [node for node in session.lineage() if node.chunks]
                return chance.choice([node for node in nodes if node.chunks[-1].calls] or [other])
            case 3:
                return ab.Session.from_messages(
                    session.to_messages()[chance.randrange(2) :]
                    or [{"role": "user", "content": ""}]
                )
        return await self.speak(session)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("spec", FAMILIES)
async def test_any_work_is_taken_by_each_family_of_models(provider, spec, seed):
    work, sessions = Work(provider, spec, seed), [ab.Session("Start.")]
    for _ in range(12):
        sessions.append(await work.step(sessions))
    await work.speak(sessions[-1])
    assert work.accepted
    for request in work.accepted:
        wire_rules.check(request, types=not spec.startswith("mistral:"))


@pytest.mark.parametrize("spec", FAMILIES)
async def test_many_faults_at_once_still_get_an_answer(provider, spec):
    chance = random.Random(spec)
    provider.answer = strict(spec.partition(":")[2])
    tools = tuple(ToolSpec(f"t{i}", "Does.", random_schema(chance)) for i in range(40))
    request = Request("", [Message("user", "Look.", (*FILES, *FILES))], tools)
    model = provider.model(spec)
    await model.complete(request)
    provider.requests.clear()
    assert (await model.complete(request)).text == "Fine." and len(provider.requests) == 1


@pytest.mark.parametrize(
    ("files", "kept"),
    [
        ([ab.File(b"%%PDF %d" % number) for number in range(9)], 5),
        ([ab.File(b"\x89PNG %d" % number) for number in range(30)], 20),
        ([ab.File(b"\x89PNG" + bytes(4_000_000)), *[FILES[1]] * 2, *[GOOD] * 7], 9),
    ],
)
async def test_past_bedrocks_limits_the_latest_files_that_fit_are_sent(provider, files, kept):
    provider.answer = strict("claude")
    await provider.model("converse").complete(Request("", [Message("user", "", tuple(files))]))
    assert [data for _, data in attachments_of(provider.last)] == [f.data for f in files[-kept:]]
