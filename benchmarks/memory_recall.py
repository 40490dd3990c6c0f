"""Evidence recall of memory search on LoCoMo conversations.

    ANABRANCH_TEST_DATA=FOLDER python benchmarks/memory_recall.py [FILE]

One `add` of "speaker: text" per turn, then `search(question, k=10)`, over categories 1 to 4.
LoCoMo is by Maharana and others (Snap Research), under CC BY-NC 4.0, and is not included.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean

import anabranch as ab


def recalls(sample, memory):
    """For each question, the share of its evidence that is among the ten facts found."""
    turns = {}
    for session in sample["conversation"].values():
        for turn in session if isinstance(session, list) else ():
            fact = memory.add(f"{turn['speaker']}: {turn['text']}")
            turns.setdefault(fact.id, set()).add(turn["dia_id"])
    for question in sample["qa"]:
        if question["category"] <= 4 and (evidence := set(question["evidence"])):
            found = memory.search(question["question"], k=10)
            seen = {turn for fact in found for turn in turns[fact.id]}
            yield len(evidence & seen) / len(evidence)


def main():
    default = Path(os.environ.get("ANABRANCH_TEST_DATA", ".")) / "locomo-five.json"
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else default
    if not path.exists():
        sys.exit("Set ANABRANCH_TEST_DATA to a folder that holds locomo-five.json.")
    for label, embeddings in ("words only", False), ("hybrid", "local"):
        with tempfile.TemporaryDirectory() as folder:
            memory = ab.Memory(folder, scope="locomo", embeddings=embeddings)
            samples = json.loads(path.read_text())
            scores = [list(recalls(one, memory.scoped(one["sample_id"]))) for one in samples]
        pooled = [score for some in scores for score in some]
        each = ", ".join(f"{mean(some):.1%}" for some in scores)
        print(f"{label}: recall@10 {mean(pooled):.1%} of {len(pooled)} questions ({each})")


if __name__ == "__main__":
    main()
