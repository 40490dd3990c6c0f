"""The workflow that the service's tests serve. The prompt's first word says what it does."""

import os

import anabranch as ab


def enter(line):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{line}\n")
    return line


@ab.tool
def book(label: str) -> str:
    """Book something."""
    return enter(f"booked {label}")


@ab.tool(approve=True)
def pay(amount: int) -> str:
    """Pay something."""
    return enter(f"paid {amount}")


class Desk(ab.Workflow):
    def __init__(self):
        self.clerk = ab.Agent("Help.", tools=[book, pay])

    def forward(self, session):
        word = session.text.partition(" ")[0]
        if word == "fail":
            raise ValueError("no such luck")
        if word == "exit":
            raise SystemExit(7)
        if word == "ask":
            return ab.ask(session, "How many?", output=int)
        if word == "both":
            return session.merge(*self.clerk.map([session.say("pay 1"), session.say("pay 2")]))
        if word == "token":
            return session.say(str(os.environ.get("ANABRANCH_TOKEN")))
        return self.clerk(session).write("seen.txt", " ".join(sorted(session.files)))


other = Desk()
