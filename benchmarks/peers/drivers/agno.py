"""Agno. Durable means SqliteDb with a checkpoint after each batch of tool calls."""

import asyncio
from typing import Any

from agno.agent import Agent
from agno.models.message import Message
from agno.models.openai import OpenAIChat
from agno.run.agent import RunOutput
from agno.run.base import RunStatus

from benchkit import API_KEY, LOOP_PROMPT, SYSTEM_PROMPT, Job


def make_agent(job: Job, **options: Any) -> Agent:
    model = OpenAIChat(id=job.model, base_url=job.base_url, api_key=API_KEY)
    return Agent(id="bench", model=model, system_message=SYSTEM_PROMPT, telemetry=False, **options)


def database(job: Job) -> Any:
    if job.data_dir:
        from agno.db.sqlite import SqliteDb

        return SqliteDb(db_file=str(job.data_dir / "agno.db"))
    from agno.db.in_memory import InMemoryDb

    return InMemoryDb()


def loop(job: Job) -> str:
    def lookup(step: int) -> str:
        """Look up one step."""
        return job.lookup(step)

    durability = {"db": database(job), "checkpoint": "tool-batch"} if job.data_dir else {}
    agent = make_agent(job, tools=[lookup], **durability)
    with job.timed():
        if job.stream:
            events = agent.run(LOOP_PROMPT, stream=True)
            answer = "".join(e.content or "" for e in events if e.event == "RunContent")
        else:
            answer = agent.run(LOOP_PROMPT).content
    if agent.db:
        agent.db.close()
    return str(answer)


async def fanout(job: Job) -> list[str]:
    agent, history = make_agent(job), [Message(**message) for message in job.history()]
    with job.timed():
        runs = (agent.arun([*history, Message(role="user", content=p)]) for p in job.prompts())
        return [result.content for result in await asyncio.gather(*runs)]


def fork(job: Job) -> list[list[str]]:
    from agno.session import AgentSession

    db = database(job)
    agent = make_agent(job, db=db)

    def append(session_id: str, index: int, messages: list[dict[str, str]]) -> None:
        """Agno keeps messages in runs, so without a model call the run is stored directly."""
        run = RunOutput(
            run_id=f"{session_id}/{index}",
            agent_id=agent.id,
            session_id=session_id,
            messages=[Message(**message) for message in messages],
            status=RunStatus.completed,
        )
        db.upsert_run(run, session_id=session_id, run_index=index)

    db.upsert_session(AgentSession(session_id="base", agent_id=agent.id, created_at=1))
    append("base", 0, job.history())
    forks = []
    with job.timed():
        for prompt in job.prompts():
            forks.append(agent.fork_session(source_session_id="base"))
            append(forks[-1], 1, [{"role": "user", "content": prompt}])
    sample = [[m.content for m in agent.get_chat_history(forks[i])] for i in job.sample]
    db.close()
    return sample


def chat(job: Job) -> list[str]:
    history = {"add_history_to_context": True, "num_history_runs": job.turns}
    agent = make_agent(job, db=database(job), store_history_messages=False, **history)
    with job.timed():
        answers = [agent.run(prompt, session_id=name).content for name, prompt in job.messages()]
    agent.db.close()
    return answers
