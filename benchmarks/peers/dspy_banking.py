"""DSPy on the task, the model and the budget of `benchmarks/banking.py`.

    ANABRANCH_TEST_DATA=FOLDER python benchmarks/peers/dspy_banking.py search knn [--items N]

Run it in an environment of its own, with `dspy==3.5.1` and this project's `local` extra. DSPy's
requests go to the same engine as ours, and are decoded the same way: greedily, under the schema.
"""

import asyncio
import os
import random
import sys
from pathlib import Path

os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", DO_NOT_TRACK="1")
sys.path.insert(0, str(Path(__file__).parents[1]))

import banking
import dspy
import numpy as np
from anabranch.memory._minilm import shared
from anabranch.models import Message, Request
from dspy import lm15


class Embedded:
    def __init__(self, train):
        intent = {"type": "string", "enum": sorted({intent for _, intent in train})}
        self.schema = {"type": "object", "properties": {"intent": intent}, "required": ["intent"]}
        self.requests = 0

    def complete(self, request):
        self.requests += 1
        turns = [Message(m.role, "".join(part.text for part in m.parts)) for m in request.messages]
        reply = asyncio.run(banking.MODEL.complete(Request(request.system, turns, (), self.schema)))
        message = lm15.Message.assistant([lm15.TextPart(reply.text)])
        return lm15.Response(None, "local", message, "stop", lm15.Usage())


def prepare(train, seed):
    class Sort(dspy.Signature):
        text: str = dspy.InputField()
        intent: banking.intents_of(train) = dspy.OutputField()

    engine = Embedded(train)
    dspy.configure_cache(enable_disk_cache=False)
    dspy.configure(lm=dspy.BaseLM("local", engine=engine), adapter=dspy.JSONAdapter())
    shuffled = random.Random(seed).sample(train, len(train))
    examples = [dspy.Example(text=t, intent=i).with_inputs("text") for t, i in shuffled]
    return dspy.Predict(Sort.with_instructions(banking.INSTRUCTIONS)), examples, engine


def search(train, seed):
    """Four candidates on 24 held-out items, and their bootstrapping, come to about the budget."""
    program, examples, engine = prepare(train, seed)
    optimizer = dspy.BootstrapFewShotWithRandomSearch(
        lambda example, result, trace=None: result.intent == example.intent,
        num_candidate_programs=1,
        num_threads=1,
    )
    tuned = optimizer.compile(program, trainset=examples[24:], valset=examples[:24])
    print(f"It made {engine.requests} requests of {banking.REQUESTS}.", flush=True)
    return lambda text: tuned(text=text).intent


def knn(train, seed):
    """The four nearest of the whole training part, by our embedding model. It tunes nothing."""
    program, examples, _ = prepare(train, seed)
    embedder = dspy.Embedder(lambda texts: np.array(shared().embed(texts)), caching=False)
    optimizer = dspy.KNNFewShot(4, examples, embedder, max_bootstrapped_demos=0)
    tuned = optimizer.compile(program)
    return lambda text: tuned(text=text).intent


if __name__ == "__main__":
    banking.main([search, knn])
