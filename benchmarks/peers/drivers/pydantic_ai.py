"""Pydantic AI. A durable run uses DBOS on SQLite; forks and chats use a ConversationStore."""

import asyncio
from collections.abc import AsyncIterable

from pydantic_ai import Agent, ModelMessage, ModelRequest, ModelResponse, TextPart, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchkit import API_KEY, LOOP_PROMPT, SYSTEM_PROMPT, Job


def model(job: Job) -> OpenAIChatModel:
    return OpenAIChatModel(job.model, provider=OpenAIProvider(job.base_url, API_KEY))


def history(job: Job) -> list[ModelMessage]:
    return [
        ModelRequest.user_text_prompt(message["content"])
        if message["role"] == "user"
        else ModelResponse([TextPart(message["content"])])
        for message in job.history()
    ]


async def loop(job: Job) -> str:
    async def lookup(step: int) -> str:
        """Look up one step."""
        return job.lookup(step)

    async def read(_: object, events: AsyncIterable[object]) -> None:
        async for _ in events:
            pass

    async def run() -> str:
        limits, handler = UsageLimits(request_limit=None), read if job.stream else None
        result = await agent.run(LOOP_PROMPT, usage_limits=limits, event_stream_handler=handler)
        return result.output

    if not job.data_dir:
        agent = Agent(model(job), instructions=SYSTEM_PROMPT, tools=[lookup])
        with job.timed():
            return await run()

    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    database = f"sqlite:///{job.data_dir}/dbos.db"
    DBOS(config={"name": "bench", "system_database_url": database, "enable_otlp": False})
    agent = Agent(
        model(job),
        name="bench",
        instructions=SYSTEM_PROMPT,
        tools=[DBOS.step()(lookup)],
        capabilities=[DBOSDurability()],
    )
    workflow = DBOS.workflow()(run)
    DBOS.launch()
    with job.timed():
        answer = await workflow()
    DBOS.destroy()
    return answer


async def fanout(job: Job) -> list[str]:
    agent, shared = Agent(model(job), instructions=SYSTEM_PROMPT), history(job)
    with job.timed():
        runs = (agent.run(prompt, message_history=shared) for prompt in job.prompts())
        return [result.output for result in await asyncio.gather(*runs)]


async def fork(job: Job) -> list[list[str]]:
    from pydantic_ai.conversation import Conversation
    from pydantic_ai.conversation_store import ConversationStore, InMemoryConversationStore
    from pydantic_ai_harness.conversation_store import SqliteConversationStore

    store: ConversationStore = InMemoryConversationStore()
    if job.data_dir:
        store = SqliteConversationStore(database=job.data_dir / "conversations.db")
    await store.save(Conversation(messages=history(job), conversation_id="base"))
    with job.timed():
        for prompt in job.prompts():
            conversation = await store.fork("base", new_conversation_id=prompt)
            conversation.messages.append(ModelRequest.user_text_prompt(prompt))
            await store.save(conversation)
    forks = [await store.load(f"task {i}") for i in job.sample]
    return [[message.parts[0].content for message in fork.messages] for fork in forks]


async def chat(job: Job) -> list[str]:
    from pydantic_ai.conversation import Conversation
    from pydantic_ai_harness.conversation_store import SqliteConversationStore

    agent, answers = Agent(model(job), instructions=SYSTEM_PROMPT), []
    store = SqliteConversationStore(database=job.data_dir / "conversations.db")
    with job.timed():
        for thread, prompt in job.messages():
            earlier = await store.load(thread) or Conversation(messages=[], conversation_id=thread)
            result = await agent.run(prompt, conversation=earlier)
            await store.save(result)
            answers.append(result.output)
    return answers
