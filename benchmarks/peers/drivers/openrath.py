"""OpenRath. Durable means its JSONL session files, which are flushed but not fsynced."""

from collections.abc import Mapping
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from rath.flow import Agent
from rath.flow.tool import FlowToolCall
from rath.llm import Provider
from rath.session import (
    ChunkTable,
    Session,
    SessionWriter,
    assistant_turn_chunk,
    load_session,
    run_session_loop,
    user_text_chunk,
)

from benchkit import API_KEY, LOOP_PROMPT, SYSTEM_PROMPT, Job


class Lookup(FlowToolCall):
    name = "lookup"
    description = "Look up one step."
    parameters = {
        "type": "object",
        "properties": {"step": {"type": "integer"}},
        "required": ["step"],
    }

    def __init__(self, job: Job) -> None:
        self.job = job

    def __call__(self, session: Session, arguments: Mapping[str, Any]) -> str:
        return self.job.lookup(arguments["step"])


def provider(job: Job) -> Provider:
    return Provider(base_url=job.base_url, api_key=API_KEY, model=job.model)


def history(job: Job) -> Session:
    rows = tuple(
        user_text_chunk(message["content"])
        if message["role"] == "user"
        else assistant_turn_chunk(tool_calls=None, content=message["content"])
        for message in job.history()
    )
    return Session(ChunkTable(rows=rows))


def branch(base: Session, prompt: str) -> Session:
    return base.fork().merge(Session.from_user_message(prompt))


def loop(job: Job) -> str | None:
    # flow.Agent can neither persist nor go past 64 tool rounds, so this calls what it wraps.
    with job.timed():
        return run_session_loop(
            Session.from_user_message(LOOP_PROMPT),
            Session.from_agent_prompt(SYSTEM_PROMPT),
            agent_provider=provider(job),
            tools=[Lookup(job)],
            on_event=(lambda delta: None) if job.stream else None,
            max_tool_rounds=job.size + 1,
            persist_path=job.data_dir / "session.jsonl" if job.data_dir else None,
        ).text()


def fanout(job: Job) -> list[str | None]:
    agent, base = Agent(SYSTEM_PROMPT, provider(job)), history(job)
    with job.timed():
        # Each call returns a lazy session at once; reading it waits for the answer.
        sessions = [agent(branch(base, prompt)) for prompt in job.prompts()]
        return [session.text() for session in sessions]


def fork(job: Job) -> list[list[str]]:
    base = history(job)

    def save(session: Session) -> Session:
        if job.data_dir:
            with SessionWriter(session, path=job.data_dir / f"{session.id}.jsonl") as writer:
                for index, row in enumerate(session.chunk_table.rows):
                    writer.write_chunk(index, row)
        return session

    def read(session: Session) -> list[str]:
        table = session.chunk_table
        if job.data_dir:
            table = load_session(session.id, path=job.data_dir / f"{session.id}.jsonl").chunk_table
        return [row.payload["content"] for row in table.rows]

    save(base)
    with job.timed():
        forks = [save(branch(base, prompt)) for prompt in job.prompts()]
    return [read(forks[i]) for i in job.sample]


def chat(job: Job) -> list[str | None]:
    system, model, answers = Session.from_agent_prompt(SYSTEM_PROMPT), provider(job), []
    with job.timed():
        for thread, prompt in job.messages():
            path, asked = job.data_dir / f"{thread}.jsonl", Session.from_user_message(prompt)
            if path.exists():
                earlier = load_session(uuid5(NAMESPACE_URL, thread), path=path).chunk_table
                asked = Session(ChunkTable(rows=(*earlier.rows, *asked.chunk_table.rows)))
            done = run_session_loop(asked, system, agent_provider=model, persist_path=path)
            answers.append(done.text())
    return answers
