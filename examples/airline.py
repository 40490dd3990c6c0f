"""An airline's support desk: three agents, guardrails, and a refund that waits for approval.

    export ANABRANCH_MODEL=openai:gpt-5
    anabranch chat examples/airline.py:desk --deps examples/airline.py:ada
    anabranch serve examples/airline.py:desk --authenticate examples/airline.py:sign_in

A client of the server signs in with the header `Authorization: Bearer ada-demo`, or `bob-demo`.
"""

import re
from dataclasses import dataclass, replace

import anabranch as ab
from anabranch.web import User

CARD = re.compile(r"\d(?:[ -]?\d){12,18}")


@dataclass(frozen=True)
class Booking:
    flight: str
    seat: str
    fare: int
    refunded: bool = False


@dataclass(frozen=True)
class Customer:
    name: str
    tier: str
    booking: Booking


ada = Customer("Ada", "gold", Booking("AB123", "23C", 420))
CUSTOMERS = {"ada": ada, "bob": Customer("Bob", "basic", Booking("AB987", "31B", 180))}


def customer(user: str) -> Customer:
    """For `--deps-for`, where no request brings the deps: after a restart, or on a worker."""
    return CUSTOMERS[user]


def sign_in(request) -> User | None:
    """Stands in for your own sign-in: a session cookie, a JWT, an API key."""
    token = re.fullmatch(r"Bearer (ada|bob)-demo", request.headers.get("authorization", ""))
    return User(token[1], deps=customer(token[1])) if token else None


def briefed(job: str):
    def instructions(session: ab.Session) -> str:
        who = ab.deps(Customer)
        return (
            f"You work at an airline's support desk. {job} Be brief. "
            f"The customer is {who.name}, a {who.tier} member, "
            f"with this booking: {session.get(Booking) or who.booking}."
        )

    return instructions


def change_seat(ctx: ab.ToolContext[Customer], seat: str) -> str:
    """Move the customer to a seat, such as 12A."""
    booking = ctx.get(Booking) or ctx.deps.booking
    ctx.set(replace(booking, seat=seat))
    return f"The seat on {booking.flight} is now {seat}."


@ab.tool(approve=True)
def refund(ctx: ab.ToolContext[Customer], amount: int) -> str:
    """Pay back some or all of the fare, in dollars."""
    booking = ctx.get(Booking) or ctx.deps.booking
    if booking.refunded or not 0 < amount <= booking.fare:
        raise ab.ToolError(f"A booking is refunded once, by at most ${booking.fare}.")
    with open("refunds.txt", "a") as ledger:
        ledger.write(f"{ctx.deps.name} {amount}\n")
    ctx.set(replace(booking, refunded=True))
    return f"Refunded ${amount}."


def no_card_numbers(answer: str) -> str | None:
    return "Never repeat a card number." if CARD.search(answer) else None


def clerk(job: str, *tools) -> ab.Agent:
    return ab.Agent(briefed(job), description=job, tools=tools, validate=no_card_numbers)


@ab.step
def customer_name() -> str:
    return ab.deps(Customer).name


class Desk(ab.Workflow):
    """Help an airline's customer with seats and refunds."""

    def __init__(self) -> None:
        self.guard = ab.Selector()
        self.memory = ab.Memory(scope="customers", embeddings=False)
        self.team = ab.Team(
            {
                "triage": clerk("Find out what is needed."),
                "seats": clerk("Change seats.", change_seat),
                "refunds": clerk("Give refunds.", refund),
            }
        )

    def forward(self, session: ab.Session) -> ab.Session:
        if self.guard.decide(session, "Is the last message unrelated to air travel?"):
            return session.say("I can only help with your flights.", author="desk")
        memory = self.memory.scoped(customer_name())
        return memory.commit(self.team(memory.recall(session)))


desk = Desk()
