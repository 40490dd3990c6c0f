"""A workflow that knows nothing of the cluster that it runs on.

`make cluster` starts one with two workers for it, and prints the store and the address. Then:

    ANABRANCH_STORE=postgresql://... python examples/cluster.py HOST:PORT
"""

import sys

import anabranch as ab
from anabranch.temporal import Temporal


class Survey(ab.Workflow):
    """Look at a subject from several sides at once, then sum up."""

    def __init__(self) -> None:
        sides = ("history", "economics", "engineering", "culture")
        self.experts = {side: ab.Agent(f"Give one fact about its {side}.") for side in sides}
        self.editor = ab.Agent("Sum up these facts in two sentences.")

    def forward(self, session: ab.Session) -> ab.Session:
        return self.editor(session.merge(*ab.parallel(session, self.experts.values())))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    run = ab.run(Survey(), ab.Session("Bicycles"), engine=Temporal(sys.argv[1]))
    print(run.result.text, run.usage, sep="\n")
