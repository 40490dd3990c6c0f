"""Route support tickets to the right desk: python examples/tickets.py ["TICKET" ...]"""

import sys

import anabranch as ab

TICKETS = [
    "I was charged twice for my subscription this month.",
    "The app crashes whenever I open the settings.",
    "My parcel was due on Monday and has not been delivered.",
]


def desk(name: str, topics: str) -> ab.Agent:
    instructions = f"You work in {name} support. Reply to the customer in one short sentence."
    return ab.Agent(instructions, name=name, description=topics)


class Support(ab.Workflow):
    """Pass a ticket from desk to desk until it has been answered."""

    def __init__(self) -> None:
        self.router = ab.Selector(
            [
                desk("billing", "Charges, invoices, payments and refunds."),
                desk("technical", "Errors, crashes and bugs in the app."),
                desk("shipping", "Parcels, deliveries and tracking."),
            ]
        )

    def forward(self, session: ab.Session) -> ab.Session:
        while step := self.router.choose(session):
            session = step(session)
        return session


if __name__ == "__main__":
    for ticket in sys.argv[1:] or TICKETS:
        try:
            # The model decides when the loop ends, so a budget stands behind it.
            run = ab.run(Support(), ab.Session(ticket), budget=ab.Budget(requests=10))
        except ab.Error as error:
            sys.exit(str(error))
        for chunk in run.result.chunks:
            print(f"{chunk.author:>9}: {chunk.text}")
        print(f"Its decisions: anabranch why {run.id}\n")
