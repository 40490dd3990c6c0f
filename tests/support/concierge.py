"""A team, instructions and deps, state, a final tool, middleware and an inner budget, together."""

from dataclasses import dataclass, field

import anabranch as ab
from anabranch.testing import ScriptedModel, call

ada = "Ada"
LIMIT = 1
"""A booking with more quotes than this needs approval."""


@dataclass
class Trip:
    items: list[str] = field(default_factory=list)


@ab.tool(final=True, approve=lambda quotes: int(quotes[0]) > LIMIT)
def book(ctx: ab.ToolContext[str], card: str, quotes: str) -> str:
    """Book the trip."""
    ctx.progress("Booking.")
    ctx.set(Trip([card, *ctx.get(Trip).items]))
    return f"{ctx.deps} booked {card} for {quotes}."


def reply(request):
    tools = [tool.name for tool in request.tools]
    if "book" in tools:
        return call("book", card="4111", quotes=request.messages[-1].text[-6:])
    return call("transfer_to_bookings") if tools else "A quote."


def redact(call, proceed):
    return proceed(call.map_text(lambda text: text.replace("4111", "[card]")))


model = ScriptedModel(reply)


class Quote(ab.Workflow):
    def __init__(self):
        self.agent = ab.Agent("Quote.", model)

    def forward(self, session):
        return self.agent(session).set(Trip(["quote"]))


class Desk(ab.Workflow):
    def __init__(self):
        self.quote = Quote()
        bookings = ab.Agent(lambda session: f"Book for {ab.deps()}.", model, tools=[book])
        self.team = ab.Team({"triage": ab.Agent("Route.", model), "bookings": bookings})

    def forward(self, session):
        with ab.budget(requests=2):
            quotes = self.quote.map([session] * 3, errors="collect", limit=1)
        done = [one for one in quotes if isinstance(one, ab.Session)]
        quoted = session.merge(*done).say(f"{len(done)} of 3")
        (booked,) = ab.parallel(quoted, [self.team])  # on a cluster, a task of its own
        return booked


desk = Desk().wrap(redact)
