"""Three protocols against a real llama-server. Its model is tiny, so wording is not asserted."""

from typing import Literal

import pydantic
import pytest
from support.llama_server import KEY

import anabranch as ab

PROTOCOLS = {
    "chat": ("openai:smollm2", {}),
    "responses": ("openai:smollm2", {"api": "responses"}),
    "messages": ("anthropic:smollm2", {}),
}


@pytest.fixture(params=PROTOCOLS)
def connect(request, llama_server):
    spec, settings = PROTOCOLS[request.param]
    usual = {"base_url": llama_server, "api_key": KEY, "temperature": 0, "max_tokens": 100}
    return lambda **changes: ab.Model(spec, **usual | settings | changes)


@pytest.mark.parametrize(
    ("connect", "streamed"),
    [("chat", True), ("responses", True), ("messages", True), ("chat", False)],
    indirect=["connect"],
)
def test_a_tool_loop(connect, streamed):
    cities, events = [], []

    def get_weather(city: str) -> str:
        """Gives the weather in a city."""
        cities.append(city)
        return "It is sunny."

    agent = ab.Agent("", connect(stream=streamed), tools=[get_weather], max_steps=4)
    question = ab.Session("What is the weather in Paris? Use the tool.")
    run = ab.run(agent, question, on_event=events.append)
    kinds = [chunk.kind for chunk in run.result.chunks]
    assert cities and kinds[1:3] == ["tool_call", "tool_result"] and kinds[-1] == "answer"
    pieces = [event.text for event in events if event.type == "text"]
    assert run.result.text and "".join(pieces).endswith(run.result.text)
    assert (len(pieces) > 1) == streamed
    assert run.usage.input_tokens > run.usage.cached_tokens > 0 and run.usage.output_tokens > 0
    assert ab.replay(agent, run.id).result == run.result


def test_faults_have_their_types(connect):
    story = ab.Session("Tell a long story.")
    with pytest.raises(ab.ModelError, match="API key is missing or wrong"):
        ab.Agent("", connect(api_key="wrong"))(story)
    with pytest.raises(ab.ContextOverflow):
        ab.Agent("", connect())(ab.Session("word " * 3000))
    with pytest.raises(ab.Truncated):
        ab.Agent("", connect(max_tokens=3))(story)


def test_typed_output_is_constrained(llama_server):
    class Mood(pydantic.BaseModel):
        mood: Literal["happy", "sad"]

    model = ab.Model("openai:smollm2", base_url=llama_server, api_key=KEY, temperature=0)
    answer = ab.Agent("Name the mood.", model, output=Mood, retries=0)(ab.Session("I won!"))
    assert isinstance(answer.output, Mood)
