"""OpenAI Agents SDK. Durable means SQLiteSession; forks are AdvancedSQLiteSession branches."""

import asyncio

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

from benchkit import API_KEY, LOOP_PROMPT, SYSTEM_PROMPT, Job

set_tracing_disabled(True)


def model(job: Job) -> OpenAIChatCompletionsModel:
    return OpenAIChatCompletionsModel(
        job.model, AsyncOpenAI(base_url=job.base_url, api_key=API_KEY)
    )


async def loop(job: Job) -> str:
    @function_tool
    async def lookup(step: int) -> str:
        """Look up one step."""
        return job.lookup(step)

    agent = Agent("bench", instructions=SYSTEM_PROMPT, model=model(job), tools=[lookup])
    session = SQLiteSession("bench", job.data_dir / "session.db") if job.data_dir else None
    with job.timed():
        if job.stream:
            events = Runner.run_streamed(agent, LOOP_PROMPT, max_turns=job.size + 1).stream_events()
            raw = [event.data async for event in events if event.type == "raw_response_event"]
            return "".join(e.delta for e in raw if e.type == "response.output_text.delta")
        result = await Runner.run(agent, LOOP_PROMPT, max_turns=job.size + 1, session=session)
    if session:
        session.close()
    return str(result.final_output)


async def fanout(job: Job) -> list[str]:
    agent, history = Agent("bench", instructions=SYSTEM_PROMPT, model=model(job)), job.history()
    with job.timed():
        runs = (
            Runner.run(agent, [*history, {"role": "user", "content": p}]) for p in job.prompts()
        )
        return [result.final_output for result in await asyncio.gather(*runs)]


async def fork(job: Job) -> list[list[str]]:
    from agents.extensions.memory import AdvancedSQLiteSession

    path = job.data_dir / "session.db" if job.data_dir else ":memory:"
    session = AdvancedSQLiteSession(session_id="bench", db_path=path, create_tables=True)
    # A branch keeps what comes before a user turn, so one more turn marks the end of the history.
    await session.add_items([*job.history(), {"role": "user", "content": "branch point"}])
    turn = job.history_size // 2 + 1
    with job.timed():
        for prompt in job.prompts():
            await session.switch_to_branch("main")
            await session.create_branch_from_turn(turn, prompt)
            await session.add_items([{"role": "user", "content": prompt}])
    forks = [await session.get_items(branch_id=f"task {i}") for i in job.sample]
    session.close()
    return [[item["content"] for item in items] for items in forks]


async def chat(job: Job) -> list[str]:
    agent, answers = Agent("bench", instructions=SYSTEM_PROMPT, model=model(job)), []
    # A session holds connections and no messages. One object serves every thread, since an
    # object for each turn would open the database again each time.
    session = SQLiteSession("", job.data_dir / "session.db")
    with job.timed():
        for thread, prompt in job.messages():
            session.session_id = thread
            answers.append((await Runner.run(agent, prompt, session=session)).final_output)
    session.close()
    return answers
