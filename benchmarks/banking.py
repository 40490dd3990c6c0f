"""What optimising gains on the embedded model, on nine intents of Banking77.

    ANABRANCH_TEST_DATA=FOLDER python benchmarks/banking.py METHOD... [--items N] [--seeds 0 1 2]

Each method sees only the training part, and is scored on the test part. `tfidf` needs scikit-learn.
`benchmarks/peers/dspy_banking.py` is DSPy on the same model.
Banking77 is by Casanueva and others (PolyAI), under CC BY 4.0, and is not included.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Literal

import anabranch as ab

INSTRUCTIONS = "Say what the bank's customer is asking about."
REQUESTS = 120
MODEL = ab.Model("local", threads=1)


def load():
    """The two parts as (text, intent). The test part is shuffled, so that any start is a sample."""
    path = Path(os.environ.get("ANABRANCH_TEST_DATA", ".")) / "banking77-nine.json"
    if not path.exists():
        sys.exit("Set ANABRANCH_TEST_DATA to a folder that holds banking77-nine.json.")
    data = json.loads(path.read_text())
    train, test = ([(x["text"], x["intent"]) for x in data[part]] for part in ("train", "test"))
    random.Random(0).shuffle(test)
    return train, test


def intents_of(train):
    return Literal[tuple(sorted({intent for _, intent in train}))]


def agent(train, examples=()):
    return ab.Agent(INSTRUCTIONS, MODEL, output=intents_of(train), examples=examples)


replies = {}


def once(call, proceed):
    """The model does not sample a choice, so a request that two seeds share is made once."""
    key = call.request.instructions, *[message.text for message in call.request.messages]
    if key not in replies:
        replies[key] = proceed(call)
    return replies[key]


def classifier(flow):
    flow = flow.wrap(once)
    return lambda text: flow(ab.Session(text)).output


def none(train, seed):
    return classifier(agent(train))


def one_each(train, seed):
    by_intent = {intent: text for text, intent in random.Random(seed).sample(train, len(train))}
    return classifier(agent(train, [(text, intent) for intent, text in by_intent.items()]))


def nearest(train, seed):
    return classifier(agent(train, ab.Examples(random.Random(seed).sample(train, 180), k=4)))


def tfidf(train, seed):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*zip(*train, strict=True))
    return lambda text: model.predict([text])[0]


def optimized(train, seed):
    from anabranch.evals import Case
    from anabranch.optim import optimize

    cases = [Case(text, intent) for text, intent in train]
    with tempfile.TemporaryDirectory() as store:
        tuned = optimize(
            agent(train),
            cases,
            lambda result, case: result.output == case.expected,
            budget=ab.Budget(requests=REQUESTS),
            model=MODEL,
            seed=seed,
            store=store,
        )
    print(tuned, flush=True)
    return classifier(tuned.flow)


def main(methods):
    by_name = {method.__name__: method for method in methods}
    parser = argparse.ArgumentParser()
    parser.add_argument("methods", nargs="+", choices=by_name)
    parser.add_argument("--items", type=int, default=360)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    train, test = load()
    say = partial(print, flush=True)
    for name in args.methods:
        for seed in args.seeds:
            started = time.process_time()
            classify = by_name[name](train, seed)
            right = 0
            for done, (text, intent) in enumerate(test[: args.items], 1):
                right += classify(text) == intent
                if done % 60 == 0 or done == args.items:
                    seconds = time.process_time() - started
                    say(f"{name}, seed {seed}: {right / done:.1%} of {done}, {seconds:.0f} CPU s")


if __name__ == "__main__":
    main([none, one_each, nearest, tfidf, optimized])
