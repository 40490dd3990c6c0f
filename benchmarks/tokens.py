"""Input tokens and cache-priced cost with a view, against sending everything.

A scripted model does the same work either way, so this measures tokens, not answer quality.
Tokens are counted with SmolLM2's tokenizer. A prefix of at least 1,024 tokens that an earlier
request began with costs 0.1 of the base price, and the rest 1.25, as on Anthropic.
"""

import hashlib
import random
import sysconfig
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import anabranch as ab
from anabranch.testing import ScriptedModel, call
from anabranch.tools import coding

VIEW = ab.View(max_tokens=32_000, others="answers")
READ, WRITE, SMALLEST_CACHED = 0.1, 1.25, 1024

library = Path(sysconfig.get_path("stdlib"))
FILES = {
    f"{package}/{path.name}": path.read_text()
    for package in ("asyncio", "email", "json", "logging", "unittest")
    for path in sorted((library / package).glob("*.py"))
    if path.stat().st_size > 4000
}
tokenizer = Tokenizer.from_file(
    hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
)


@cache
def count(text):
    return len(tokenizer.encode(text).ids) + 4


def work(seed, steps):
    """Reads, searches and edits, in the proportions 6 : 2 : 2."""
    chance = random.Random(seed)
    for step in range(steps):
        path = chance.choice(sorted(FILES))
        lines = FILES[path].splitlines()
        line = chance.choice([line for line in lines if "def " in line and lines.count(line) == 1])
        if step % 5 in (0, 2, 3):
            yield call("read_file", path=path)
        elif step % 5 == 1:
            yield call("search_files", pattern=line.split("def ")[1].split("(")[0] + r"\(")
        else:
            yield call("edit_file", path=path, old=line, new=f"{line}  # checked in step {step}")


def script(seed, steps):
    calls = work(seed, steps)
    return ScriptedModel(lambda request: next(calls, f"Report {seed}: " + "I checked it. " * 50))


def measure(agents, steps, view):
    models = [script(seed, steps) for seed in range(agents)]
    team = [
        ab.Agent("Review the code.", model, name=f"a{n}", tools=coding, view=view, max_steps=200)
        for n, model in enumerate(models)
    ]
    ab.Sequential(*team)(ab.Session("Review this library.", files=FILES))
    tokens, cost, seen = 0, 0.0, set()
    for request in (request for model in models for request in model.requests):
        parts = [f"{request.instructions}{request.tools}"]
        parts += [f"{m.role}{m.text}{m.calls or ''}" for m in request.messages]
        prefix, total, cached = hashlib.sha256(), 0, 0
        for part in parts:
            prefix.update(part.encode())
            total += count(part)
            if prefix.digest() in seen and total >= SMALLEST_CACHED:
                cached = total
            seen.add(prefix.digest())
        tokens += total
        cost += cached * READ + (total - cached) * WRITE
    return tokens, cost


print(f"{VIEW}\n")
print(
    "| Workload | Tokens, everything | Tokens, view | Share | Cost, share |\n|---|---|---|---|---|"
)
for name, agents, steps in (("Coding run, 100 steps", 1, 100), ("Team of 20, 5 steps each", 20, 5)):
    (all_tokens, all_cost), (tokens, cost) = (measure(agents, steps, view) for view in (None, VIEW))
    shares = f"{tokens / all_tokens:.0%} | {cost / all_cost:.0%}"
    print(f"| {name} | {all_tokens:,} | {tokens:,} | {shares} |")
