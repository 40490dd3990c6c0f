import asyncio
import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from support.provider import Raw, Say, provider  # noqa: F401

import anabranch as ab
from anabranch import otel
from anabranch.testing import ScriptedModel, call

TASK = ab.Session("PRIVATE task")


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("test")

    def named(self, name=""):
        return [s for s in self.exporter.get_finished_spans() if s.name.startswith(name)]

    def paths(self):
        spans = {span.context.span_id: span for span in self.named()}

        def path(span):
            return f"{path(spans[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, spans.values()))


@pytest.fixture
def traces():
    traces = Traces()
    otel.instrument(traces.provider)
    yield traces
    otel.uninstrument()


def test_a_run_is_one_tree_inside_the_callers_span(traces):
    def look(up: str) -> str:
        with traces.tracer.start_as_current_span("query"):
            return "found"

    def reply(request):
        return "Done." if request.messages[-1].role == "tool" else [call("look", up="a")] * 2

    class Team(ab.Workflow):
        scout = ab.Agent("Look.", tools=[look])

        def forward(self, session):
            return ab.parallel(session, [self.scout] * 2)[0]

    with traces.tracer.start_as_current_span("request") as outer:
        run = ab.run(Team(), TASK, model=ScriptedModel(reply, name="m"))
        assert trace.get_current_span() is outer
    team = "request > run Team > invoke_workflow Team"
    scout = f"{team} > invoke_agent Team.scout"
    below = [
        f"{scout} > {name}" for name in ("chat m", "execute_tool look", "execute_tool look > query")
    ]
    assert traces.paths() == sorted(
        ["request", "request > run Team", team, *[scout] * 2, *below * 4]
    )
    counted = [span.attributes.get("gen_ai.usage.input_tokens", 0) for span in traces.named()]
    assert sum(counted) == run.usage.input_tokens
    chats = [span.attributes for span in traces.named("chat")]
    assert {chat["anabranch.branch"] for chat in chats} == {"scout[0]", "scout[1]"}
    assert {chat["gen_ai.conversation.id"] for chat in chats} == {run.id}


async def test_bare_calls_at_once_keep_their_own_spans(traces):
    agents = [ab.Agent("Go.", ScriptedModel("a", name=str(n)), name="same") for n in range(3)]
    await asyncio.gather(*(agent.acall(TASK) for agent in agents))
    await ab.Agent("Go.", ScriptedModel("a", name="3"), name="same").acall(TASK)
    assert not trace.get_current_span().is_recording()
    assert traces.paths()[4:] == [f"invoke_agent same > chat {n}" for n in range(4)]
    assert len({span.context.trace_id for span in traces.named("chat")}) == 4


@pytest.mark.parametrize("content", [False, True])
def test_content_only_when_asked(traces, provider, content):  # noqa: F811
    def look(up: str) -> str:
        if up == "PRIVATE bad":
            raise ValueError("PRIVATE error")
        return "PRIVATE result"

    calls = [("look", json.dumps({"up": f"PRIVATE {word}"})) for word in ("good", "bad")]
    provider.script = [
        Say('{"reason": "PRIVATE reason", "choice": "scout"}'),
        Raw({"error": {"message": "PRIVATE overload"}}, 503),
        Say(calls=calls),
        Say("PRIVATE answer", thought="PRIVATE thought"),
    ]
    otel.instrument(traces.provider, content=content)
    options = {"scout": ab.Agent("PRIVATE job", tools=[look]), "other": ab.Agent("Other.")}
    ab.run(ab.Selector(options), TASK, model=provider.model("gemini" if content else "chat"))
    chats, tools = traces.named("chat"), traces.named("execute_tool")
    assert ("PRIVATE" in "".join(span.to_json() for span in traces.named())) == content
    assert len(chats) == 3 and [event.name for event in chats[1].events] == ["anabranch.retry"]
    assert chats[2].attributes["gen_ai.provider.name"] == ("gcp.gemini" if content else "openai")
    assert chats[2].kind is trace.SpanKind.CLIENT
    assert {tool.attributes.get("error.type") for tool in tools} == {None, "ValueError"}
    assert (
        traces.named("invoke_agent Selector")[-1].events[0].attributes["anabranch.name"] == "scout"
    )
    used = {key for span in traces.named() for key in span.attributes if key.startswith("gen_ai")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    if content:
        (message,) = json.loads(chats[2].attributes["gen_ai.output.messages"])
        assert [part["content"] for part in message["parts"]] == [
            "PRIVATE thought",
            "PRIVATE answer",
        ]
        assert "PRIVATE result" in [
            tool.attributes.get("gen_ai.tool.call.result") for tool in tools
        ]


def test_a_pause_is_no_error_and_a_resume_counts_nothing_twice(traces):
    pay = ab.tool(lambda: "Paid.", name="pay", approve=True)
    agent = ab.Agent("Pay.", ScriptedModel([call("pay")] * 2, "Done."), name="payer", tools=[pay])
    run = ab.run(agent, TASK)
    assert [span.attributes["anabranch.unfinished"] for span in traces.named("execute")] == [
        True
    ] * 2
    for item in run.pending:
        run.approve(item.id)
    ab.run(agent, id=run.id)
    assert [span.attributes["anabranch.status"] for span in traces.named("run")] == [
        "paused",
        "done",
    ]
    assert len(traces.named("chat")) == 2 and all(span.status.is_ok for span in traces.named())


async def test_what_follows_a_tool_that_raised_is_not_below_it(traces):
    @ab.tool
    async def broken() -> str:
        raise ab.SandboxError("No sandbox.")

    @ab.workflow
    async def flow(session):
        with pytest.raises(ab.SandboxError):
            await broken.acall(session)
        return await ab.Agent("Go.", ScriptedModel(ab.ModelError("Down.")), name="a").acall(session)

    with pytest.raises(ab.ModelError):
        await flow.acall(TASK)
    assert "invoke_workflow flow > invoke_agent flow.a > chat scripted" in traces.paths()
    assert [span.status.is_ok for span in traces.named()] == [True, False, False, False]


def test_uninstrument(traces):
    otel.uninstrument()
    ab.Agent("Go.", ScriptedModel("a"))(TASK)
    assert traces.named() == []


def test_the_missing_extra_is_named():
    script = "import sys; sys.modules.update(opentelemetry=None); import anabranch.otel"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "[otel]" in done.stderr


def test_a_checked_answer_is_in_its_span_only_if_it_passed():
    traces = Traces()
    otel.instrument(traces.provider, content=True)
    model = ScriptedModel("Card 4111", "Card on file", piece=3)
    try:
        ab.Agent("x", model, validate=lambda text: "4111" not in text)(TASK)
    finally:
        otel.uninstrument()
    rejected, passed = (span.attributes for span in traces.named("chat"))
    assert "gen_ai.output.messages" not in rejected and rejected["gen_ai.usage.output_tokens"]
    assert "Card on file" in passed["gen_ai.output.messages"]


def test_a_chat_span_says_what_the_reply_said_of_itself(traces, provider):  # noqa: F811
    def look(up: str) -> str:
        return "found"

    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    use = {"type": "tool_use", "name": "look", "input": {"up": "a"}}
    usage = {"input_tokens": 5, "cache_creation_input_tokens": 70}
    reply = {
        "id": "msg_1",
        "model": "claude-dated",
        "content": [search, found, use],
        "usage": usage,
    }
    provider.script = [Raw(reply)]
    otel.instrument(traces.provider, content=True)
    ab.run(ab.Agent("Look.", tools=[look]), TASK, model=provider.model("messages"))
    first, second = (span.attributes for span in traces.named("chat"))
    assert (first["gen_ai.response.model"], first["gen_ai.response.id"]) == (
        "claude-dated",
        "msg_1",
    )
    assert first[gen_ai_attributes.GEN_AI_USAGE_CACHE_CREATION_INPUT_TOKENS] == 70
    [message] = json.loads(first["gen_ai.output.messages"])
    assert message["finish_reason"] == "tool_call" and message["parts"][-1]["name"] == "look"
    assert second["gen_ai.response.finish_reasons"] == ("stop",)
    [hosted] = traces.named("execute_tool web_search")
    assert hosted.parent.span_id == traces.named("chat")[0].context.span_id
