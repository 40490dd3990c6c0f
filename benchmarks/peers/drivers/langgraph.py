"""LangGraph, through LangChain's create_agent. Durable means SqliteSaver.

The default variant keeps the stock message state, which each checkpoint stores whole. The
"delta" variant uses the beta DeltaChannel, which stores changes only. The other beta channel,
TranscriptChannel, is not supported by SqliteSaver and forked more slowly in memory.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypedDict

from langchain.agents import AgentState, create_agent
from langchain_core.messages import convert_to_messages
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import _messages_delta_reducer
from langgraph.types import Send

from benchkit import API_KEY, LOOP_PROMPT, SYSTEM_PROMPT, Job

THREAD = {"configurable": {"thread_id": "bench"}}


class DeltaState(AgentState):
    messages: Annotated[list[Any], DeltaChannel(_messages_delta_reducer)]


class FanoutState(TypedDict):
    answers: Annotated[list[str], operator.add]


def model(job: Job) -> ChatOpenAI:
    return ChatOpenAI(model=job.model, base_url=job.base_url, api_key=API_KEY)


@contextmanager
def sqlite_saver(job: Job) -> Iterator[Any]:
    """The SQLite checkpointer, or None when the job stays in memory."""
    if not job.data_dir:
        yield None
        return
    from langgraph.checkpoint.sqlite import SqliteSaver

    with SqliteSaver.from_conn_string(str(job.data_dir / "checkpoints.db")) as saver:
        saver.setup()
        yield saver


def loop(job: Job) -> str:
    def lookup(step: int) -> str:
        """Look up one step."""
        return job.lookup(step)

    with sqlite_saver(job) as saver:
        agent = create_agent(
            model(job),
            [lookup],
            system_prompt=SYSTEM_PROMPT,
            state_schema=DeltaState if job.variant == "delta" else None,
            checkpointer=saver,
        )
        with job.timed():
            task = {"messages": [("user", LOOP_PROMPT)]}
            if job.stream:
                chunks = agent.stream(task, THREAD, stream_mode="messages")
                return "".join(m.content for m, _ in chunks if m.type == "AIMessageChunk")
            state = agent.invoke(task, THREAD)
    return str(state["messages"][-1].content)


async def fanout(job: Job) -> list[str]:
    agent = create_agent(model(job), system_prompt=SYSTEM_PROMPT)
    history = convert_to_messages(job.history())

    def spread(_: FanoutState) -> list[Send]:
        return [Send("ask", {"messages": [*history, ("user", p)]}) for p in job.prompts()]

    async def ask(state: dict[str, Any]) -> FanoutState:
        return {"answers": [(await agent.ainvoke(state))["messages"][-1].content]}

    graph = StateGraph(FanoutState).add_node(ask).add_conditional_edges(START, spread).compile()
    with job.timed():
        return list((await graph.ainvoke({"answers": []}))["answers"])


def fork(job: Job) -> list[list[str]]:
    delta = job.variant == "delta"
    builder = StateGraph(DeltaState if delta else MessagesState)
    builder.add_node("chat", lambda _: {}).add_edge(START, "chat")
    with sqlite_saver(job) as saver:
        graph = builder.compile(checkpointer=saver or InMemorySaver())
        graph.invoke({"messages": convert_to_messages(job.history())}, THREAD)
        base = graph.get_state(THREAD).config

        def branch(prompt: str) -> Any:
            """Continue a past checkpoint ("time travel") in the way that costs this state least."""
            update = {"messages": [("user", prompt)]}
            if not delta:
                return graph.update_state(base, update)
            graph.invoke(update, base)  # update_state would store a full snapshot.
            return graph.checkpointer.get_tuple(THREAD).config

        with job.timed():
            forks = [branch(prompt) for prompt in job.prompts()]
        states = [graph.get_state(forks[i]).values for i in job.sample]
    return [[message.content for message in state["messages"]] for state in states]


def chat(job: Job) -> list[str]:
    answers = []
    with sqlite_saver(job) as saver:
        agent = create_agent(
            model(job),
            system_prompt=SYSTEM_PROMPT,
            state_schema=DeltaState if job.variant == "delta" else None,
            checkpointer=saver,
        )
        with job.timed():
            for thread, prompt in job.messages():
                config = {"configurable": {"thread_id": thread}}
                # One checkpoint a turn, which its manual gives as the fastest.
                state = agent.invoke({"messages": [("user", prompt)]}, config, durability="exit")
                answers.append(state["messages"][-1].content)
    return answers
