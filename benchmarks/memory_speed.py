"""Search and commit times of the embedded memory as it grows to 100,000 facts in one scope.

Facts are seeded sentences over a Zipf vocabulary. Embedding them all would take minutes, so the
bulk gets random vectors of MiniLM's size. Everything that is timed uses the real model.
"""

import itertools
import random
import tempfile
import time
from statistics import median, quantiles

import numpy as np

import anabranch as ab
from anabranch.memory import Fact, _minilm
from anabranch.memory._sqlite import SqliteMemory

chance = random.Random(0)
SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
WORDS = ["".join(chance.choices(SYLLABLES, k=3)) for _ in range(20_000)]
WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


class RandomVectors:
    name, floor = _minilm.MiniLM.name, _minilm.MiniLM.floor
    generator = np.random.default_rng(0)

    def embed(self, texts):
        vectors = self.generator.standard_normal((len(texts), 384))
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).tolist()


def sentence(words):
    return " ".join(chance.choices(WORDS, cum_weights=WEIGHTS, k=words))


def milliseconds(action, inputs):
    times = []
    for one in inputs:
        start = time.perf_counter()
        action(one)
        times.append(1000 * (time.perf_counter() - start))
    return f"{median(times):5.1f} ms (p95 {quantiles(times, n=20)[-1]:5.1f})"


def main():
    with tempfile.TemporaryDirectory() as folder:
        bulk = SqliteMemory(folder)
        bulk._embedder = RandomVectors()
        hybrid = ab.Memory(folder, scope="big", embeddings="local", extract=False)
        words = ab.Memory(folder, scope="big", embeddings=False)
        size = 0
        for target in 1_000, 10_000, 100_000:
            for start in range(size, target, 1000):
                facts = [Fact(f"{n:016x}", sentence(12)) for n in range(start, start + 1000)]
                bulk.add("big", facts)
            size = target
            queries = [sentence(6) for _ in range(100)]
            turns = [ab.Session(sentence(12)) for _ in queries]
            hybrid.search("warm up")
            print(
                f"{size:>7,} facts:",
                f"hybrid search {milliseconds(hybrid.search, queries)},",
                f"words only {milliseconds(words.search, queries)},",
                f"commit {milliseconds(hybrid.commit, turns)}",
            )
        start = time.perf_counter()
        hybrid.forget(f"{0:016x}")
        print(f"forget, which rewrites the file: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
