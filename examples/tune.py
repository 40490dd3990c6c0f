"""Evaluate an agent, optimise it and compare the two: python examples/tune.py

It needs no key. The requests and their labels were written by a model.
"""

import json
import sys
from pathlib import Path
from typing import Literal

import anabranch as ab
from anabranch.evals import Case, Score, evaluate
from anabranch.optim import optimize

# A building's crews go by their names, and only past requests say who does what.
REQUESTS = {
    "Ortiz": [
        "The kitchen tap keeps dripping.",
        "Water is leaking under the sink.",
        "The toilet will not flush.",
        "My shower drain is blocked.",
        "A pipe has burst in the bathroom.",
        "The bath takes an hour to drain.",
        "No water comes out of the taps.",
        "The toilet is overflowing.",
        "The shower head is leaking water.",
        "The kitchen sink is clogged again.",
        "Brown water runs from the bathroom tap.",
        "A pipe drips behind the toilet.",
        "The water pressure in the shower is very low.",
        "The drain in the basin smells.",
    ],
    "Novak": [
        "The hall light keeps flickering.",
        "A socket in the bedroom gives off sparks.",
        "The power has gone out in my flat.",
        "The fuse blows when I plug in the kettle.",
        "The ceiling lamp will not turn on.",
        "A light switch is buzzing.",
        "There is a bare wire by the socket.",
        "The circuit breaker trips every night.",
        "None of the plugs in the lounge has power.",
        "The lights on the stairs are out.",
        "I got an electric shock from the switch.",
        "The fuse box is humming.",
        "Light bulbs burn out within days.",
        "An electrical outlet is hanging off the wall.",
    ],
    "Singh": [
        "I have lost the key to my flat.",
        "The front door will not lock.",
        "My key snapped in the lock.",
        "I am locked out.",
        "The door handle has come off.",
        "I need a spare key for the gate.",
        "The lock on my letterbox is jammed.",
        "Please change the locks, my keys were stolen.",
        "The back door is stuck shut.",
        "My key no longer turns.",
        "The bolt on the door does not slide.",
        "The key fob does not open the main door.",
        "The padlock on the shed will not open.",
        "The latch of the balcony door is broken.",
    ],
}
TRAIN = [Case(text, crew) for crew, texts in REQUESTS.items() for text in texts[:10]]
TEST = [Case(text, crew) for crew, texts in REQUESTS.items() for text in texts[10:]]

dispatcher = ab.Agent(
    "Say which crew takes this repair request.", output=Literal["Ortiz", "Novak", "Singh"]
)


def score(result: ab.Session, case: Case) -> Score:
    return Score(result.output == case.expected, f"It is a job for {case.expected}.")


def main() -> None:
    before = evaluate(dispatcher, TEST, score)
    print(f"Before: {before.mean:.0%} of {len(TEST)} requests go to the right crew.\n")

    # Rewriting is slow on the embedded model. With a stronger `teacher`, leave `only` out.
    tuned = optimize(dispatcher, TRAIN, score, only=["examples"], budget=ab.Budget(requests=60))
    print(tuned)

    after = evaluate(tuned.flow, TEST, score)
    print(f"\nAfter: {after.mean:.0%}. {after.compare(before)}")
    Path("dispatcher.json").write_text(json.dumps(tuned.flow.parameters(), indent=2))
    command = f"anabranch run {sys.argv[0]}:dispatcher 'My tap leaks.' --parameters dispatcher.json"
    print(f"To use it: {command}")


if __name__ == "__main__":
    try:
        main()
    except ab.Error as error:
        sys.exit(str(error))
