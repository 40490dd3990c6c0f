"""The time to the first page of runs, among 20,000 and among 200,000.

Usage: python benchmarks/listing.py [STORE]

STORE must be empty. The runs have real states, inputs and cards, but are written straight to the
store, with no journal. A prompt is 20 words, some common and some rare. Each figure is the median
of 15 calls for a page of 50, by the clock.
"""

import random
import statistics
import sys
import tempfile
import time

import anabranch as ab
from anabranch._run import record
from anabranch._run.listing import find_runs
from anabranch._session.session import node_of
from anabranch.stores import Batch, open_store
from anabranch.stores._cards import searchable
from anabranch.stores._protocol import Card
from anabranch.stores._transfer import commit

SIZES = (20_000, 200_000)
QUERIES = {
    "newest": {},
    "from the middle": {"before": "run-10000"},
    "a user's tag": {"tags": {"user": "u7"}},
    "a tag that all have": {"tags": {"app": "desk"}},
    "done": {"status": "done"},
    "failed, 1 in 500": {"status": "failed"},
    "running, none": {"status": "running"},
    "common tag, failed": {"tags": {"app": "desk"}, "status": "failed"},
    "a rare word": {"search": "w3001x"},
    "a common word": {"search": "w1x"},
    "both words": {"search": "w1x w3001x"},
    "no such word": {"search": "absent"},
}


def add_run(store, number, chance, **more_tags):
    prompt = " ".join(f"w{int(20_000 ** chance.random())}x" for _ in range(20))
    session = ab.Session(prompt)
    id = f"run-{number}"
    tags = {"app": "desk", "user": f"u{number % 400}", **more_tags}
    state = record.State(input=session.id, format=record.FORMAT, flow="Desk", tags=tags)
    status = "done" if number % 500 else "failed"
    card = Card(tags, None, searchable(id, state.flow, prompt))
    batch = Batch(run=id, state=(status, record.encode(state)), card=card)
    commit(store, batch, [node_of(session)])


def milliseconds(store, query):
    times = []
    for _ in range(15):
        began = time.perf_counter()
        find_runs(store, limit=50, **query)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def main(location):
    store = open_store(location)
    if ab.list_runs(store=store, limit=1):
        sys.exit(f"{store.url} has runs. Give an empty store.")
    chance = random.Random(0)
    written = 0
    for size in SIZES:
        for number in range(written, size):
            add_run(store, number, chance)
        written = size
        print(f"Among {size:,} runs:")
        for name, query in QUERIES.items():
            print(f"  {name:<22}{milliseconds(store, query):6.1f} ms", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else folder)
