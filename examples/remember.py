"""An assistant that remembers what it was told, from one process to the next.

    python examples/remember.py "My dog is called Biscuit."
    python examples/remember.py "What is the name of my pet?"

On the embedded model it stores what you say as it is. Set ANABRANCH_MODEL to a larger one, and it
extracts facts and notices corrections. `anabranch memory` shows what it knows.
"""

import sys

import anabranch as ab


class Remember(ab.Workflow):
    """Answer with the help of what the user said in earlier runs."""

    def __init__(self) -> None:
        self.memory = ab.Memory(scope="user/me")
        self.assistant = ab.Agent("Answer in one sentence.")

    def forward(self, session: ab.Session) -> ab.Session:
        # `ab.Agent(..., memory=memory)` does all this, with the facts after the question.
        # A model this small answers whatever it read last, so here the facts go first.
        informed = self.memory.recall(ab.Session(), query=session.text).say(session.text)
        return self.memory.commit(self.assistant(informed))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    result = ab.run(Remember(), ab.Session(" ".join(sys.argv[1:]))).result
    for chunk in result.chunks:
        if chunk.kind == "memory":
            print(f"Recalled:\n{chunk.text}", file=sys.stderr)
    print(result.text)
