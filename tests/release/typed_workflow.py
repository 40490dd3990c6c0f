"""A user's program. `test_typing.py` checks its types, with no `Any` allowed, and then runs it."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import assert_type

import anabranch as ab
from anabranch import audit
from anabranch.sandboxes import CommandResult
from anabranch.testing import ScriptedModel
from anabranch.tools import coding, read_file, shell


@dataclass
class Rating:
    stars: int


@dataclass
class Shop:
    prices: dict[str, float]


@ab.tool(repeatable=True)
def price(ctx: ab.ToolContext[Shop], item: str) -> float:
    """Look up a price."""
    assert_type(ctx.deps, Shop)
    assert_type(ctx.workspace.read("menu.txt"), bytes)
    assert_type(ctx.idempotency_key, str)
    return ctx.deps.prices[item]


@ab.tool
async def stock(item: str) -> list[int]:
    """Count what is left."""
    return [len(item)]


def dear(amount: int) -> bool:
    return amount > 100


@ab.tool(approve=dear, timeout=5, version=2)
async def refund(amount: int) -> str:
    """Refund an order."""
    return f"Refunded {amount}."


@ab.step
def opening_hour(day: str) -> int:
    return len(day)


@ab.step
async def closing_hour(day: str) -> int:
    return len(day) + 12


def in_range(rating: Rating) -> str | None:
    return None if 1 <= rating.stars <= 5 else "Give 1 to 5 stars."


async def has_a_menu(rating: Rating, session: ab.Session[Rating]) -> bool:
    return "menu.txt" in session.files


rater = ScriptedModel(lambda request: Rating(4))
critic = ab.Agent("Rate it.", rater, output=Rating, validate=in_range)
writer = ab.Agent("Write.", tools=[price, stock, opening_hour, critic.as_tool(), *coding])
assert_type(critic, ab.Agent[Rating])
assert_type(writer, ab.Agent[str])
assert_type(ab.Agent("Rate it.", output=Rating, validate=has_a_menu), ab.Agent[Rating])
assert_type(
    ab.Agent("List.", output=list[Rating], view=ab.View(max_tokens=99)), ab.Agent[list[Rating]]
)


class Review(ab.Workflow[Rating]):
    """Write, then rate."""

    def __init__(self) -> None:
        self.chain = ab.Sequential(writer, ab.Compressor(), critic)

    def forward(self, session: ab.Session) -> ab.Session[Rating]:
        assert_type(self.chain, ab.Sequential[Rating])
        assert_type(price.call(session, item="tea").output, float)
        assert_type(stock.call(session, item="tea").output, list[int])
        assert_type(read_file.call(session, path="menu.txt").output, str)
        assert_type(opening_hour("monday"), int)
        assert_type((ab.now(), ab.random()), tuple[datetime, float])
        assert_type(ab.parallel(session, [critic] * 2), list[ab.Session[Rating]])
        assert_type(ab.parallel(session, [critic, writer])[0].text, str)
        for result in critic.map([session], limit=2, errors="collect"):
            assert_type(result, ab.Session[Rating] | ab.Failure)
        with ab.timeout(60):
            first = ab.race(session, [critic, critic], accept=lambda one: one.output.stars > 3)
        assert_type(first.fork("best").write("a", "b").detach().output, Rating)
        return self.chain(session)


class AsyncReview(ab.Workflow[Rating]):
    async def forward(self, session: ab.Session) -> ab.Session[Rating]:
        assert_type((await price.acall(session, item="tea")).output, float)
        assert_type(await closing_hour("monday"), int)
        assert_type(await ab.aparallel(session, [critic]), list[ab.Session[Rating]])
        assert_type(await critic.amap([session]), list[ab.Session[Rating]])
        assert_type(await ab.arace(session, [critic]), ab.Session[Rating])
        text, rated = await asyncio.gather(writer.acall(session), critic.acall(session))
        assert_type(text.output, str)
        await ab.asleep(0)
        return rated


class Desk(ab.Workflow):
    def __init__(self) -> None:
        chooser = ScriptedModel({"choice": "critic"}, {"choice": "none"}, {"answer": True})
        self.router = ab.Selector({"critic": critic, "review": Review()}, chooser)
        self.memory = ab.Memory(scope="desk", embeddings=False)

    def forward(self, session: ab.Session, rounds: int = 1) -> ab.Session:
        assert_type(self.router, ab.Selector[Rating])
        session = self.memory.recall(session)
        while step := self.router.choose(session):
            assert_type(step(session).output, Rating)
        assert_type(self.router.decide(session, "Is money owed?"), bool)
        asked = ab.ask(session, "How much?", output=int)
        assert_type(asked.output, int)
        return refund.call(asked, amount=asked.output)


class AsyncDesk(ab.Workflow):
    async def forward(self, session: ab.Session) -> ab.Session:
        assert_type((await ab.aask(session, "Who is it?")).output, str)
        return session


@ab.workflow
def rate(session: ab.Session) -> ab.Session[Rating]:
    return critic(session)


@ab.workflow
async def arate(session: ab.Session) -> ab.Session[Rating]:
    return await critic.acall(session)


class Repair(ab.Workflow):
    """Fix failing tests."""

    def __init__(self) -> None:
        self.coder = ab.Agent("Make the tests pass.", tools=coding)
        self.reporter = ab.Agent("Say what was changed, and why.")

    def forward(self, session: ab.Session) -> ab.Session:
        for attempt in ab.parallel(session, [self.coder] * 8):
            tested = shell.call(attempt, command="python -m unittest")
            assert_type(tested.output, CommandResult)
            if tested.output.exit_code == 0:
                return self.reporter(tested)
        return session.say("No attempt passed.", author="repair")


def repair() -> None:
    task = ab.Session("The tests fail.", files="./project")
    run = ab.run(Repair(), task, model="anthropic:claude-sonnet-4-5")
    print(run.result.text, run.result.files.diff(task.files), run.usage)
    run.result.files.export("./project")
    assert ab.replay(Repair(), run.id).result == run.result


def reading(run: ab.Run[Rating]) -> None:
    loaded = ab.load_session(ab.save_session(run.result))
    assert_type(loaded, ab.Session[object])
    assert_type(loaded.output_as(Rating), Rating)
    assert_type(ab.load_run(run.id).result.output, object)
    assert_type([one.usage.cost for one in ab.list_runs()], list[float | None])
    assert_type([(chunk.author, chunk.text) for chunk in loaded.chunks], list[tuple[str, str]])
    assert_type([line.author for line in loaded.blame("menu.txt")], list[str])
    assert_type(ab.Session.from_messages(loaded.to_messages()), ab.Session[object])
    assert_type(audit.why(run).to_json(), str)
    assert_type(list(Review().named_children().values()), list[ab.Workflow[object]])
    files: Mapping[str, bytes] = loaded.files
    assert list(files) == ["menu.txt"]


async def asynchronously(task: ab.Session) -> None:
    run = await ab.arun(AsyncReview(), task, model=model, deps=shop)
    assert_type((await ab.areplay(AsyncReview(), run.id)).result.output, Rating)
    async with ab.stream(arate, task) as events:
        async for event in events:
            assert_type(event.usage, ab.Usage | None)
    assert_type(events.run.result.output, Rating)
    paused = await ab.arun(AsyncDesk(), task)
    await paused.aanswer(paused.pending[0].id, "Ada")


model, shop = ScriptedModel(lambda request: "Fine."), Shop({"tea": 2.5})
task = ab.Session("Tea.", files={"menu.txt": "tea\n"})
assert_type(task, ab.Session[object])
assert_type(rate(task).output, Rating)

run = ab.run(Review(), task, model=model, deps=shop, budget=ab.Budget(requests=50))
assert_type(run, ab.Run[Rating])
assert_type(ab.replay(Review(), run.id).result.output, Rating)
reading(run)
with ab.stream(critic, task) as events:
    assert_type([event.text for event in events], list[str])
assert_type(events.run.result.output, Rating)

memory = ab.Memory(scope="desk", embeddings=False)
memory.add("Ada drinks tea")
assert_type([(f.text, f.score) for f in memory.search("tea", k=1)], list[tuple[str, float | None]])

desk = ab.run(Desk(), task, model=model, on_event=lambda event: event.seq)
assert_type(desk, ab.Run[object])
for item in desk.pending:
    print(item.kind, item.question, item.args, item.schema, item.session.id[:2])
    desk.answer(item.id, 5)
try:
    print(ab.run(Desk(), id=desk.id, model=model).result.output)
except ab.Error as error:
    assert_type(error.session, ab.Session[object] | None)
    raise
asyncio.run(asynchronously(task))
