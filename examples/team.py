"""A hundred agents in ten panels weigh an idea: python examples/team.py [IDEA]

Set ANABRANCH_MODEL to a hosted model, or be patient with the embedded one.
"""

import sys

import anabranch as ab
from anabranch.progress import Progress

PEOPLE = [
    "nurse",
    "farmer",
    "student",
    "driver",
    "teacher",
    "cook",
    "parent",
    "banker",
    "artist",
    "judge",
]
TOPICS = ["cost", "safety", "time", "health", "privacy", "jobs", "fairness", "nature", "law", "fun"]


class Panel(ab.Workflow):
    """Ten people speak on one topic, and a chair sums up."""

    def __init__(self, topic: str) -> None:
        self.name = topic
        self.members = {
            who: ab.Agent(f"You are a {who}. In one sentence, say what this means for {topic}.")
            for who in PEOPLE
        }
        self.chair = ab.Agent(f"Sum up what the panel said about {topic}, in one sentence.")

    def forward(self, session: ab.Session) -> ab.Session:
        views = ab.parallel(session, self.members.values(), errors="collect")
        return self.chair(session.merge(*(view for view in views if isinstance(view, ab.Session))))


class Team(ab.Workflow):
    """Every panel sits at once, and an editor reads only the chairs' conclusions."""

    def __init__(self) -> None:
        self.panels = [Panel(topic) for topic in TOPICS]
        self.editor = ab.Agent("Give a verdict on the idea, in three sentences.")

    def forward(self, session: ab.Session) -> ab.Session:
        return self.editor(session.merge(*ab.parallel(session, self.panels), chunks="answers"))


if __name__ == "__main__":
    idea = " ".join(sys.argv[1:]) or "Close the town centre to cars."
    with Progress() as progress:
        run = ab.run(Team(), ab.Session(idea), budget=ab.Budget(requests=150), on_event=progress)
    print(run.result.text, run.usage, f"See every branch: anabranch ui (run {run.id})", sep="\n")
