"""Writes many replies at once on one network, computing each shared prefix once.

On a CPU, one more row in a batch costs far less than one more pass, and reading a prompt is most
of a short reply's time. Forks bring many requests at once that begin alike. So each step feeds
one token of every active job, and a job that arrives copies the cached states of the longest
prefix that it shares with an active or a recently finished one.
"""

from __future__ import annotations

import atexit
import threading
from collections import deque
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anabranch.errors import ModelError
from anabranch.models._local._draft import PromptJob
from anabranch.models._local._network import ROWS, Network
from anabranch.models._local._vocabulary import Vocabulary

_CHUNK = 64  # prompt tokens read between two looks at cancellation
_KEPT_BYTES = 512 << 20  # of finished conversations, for later requests that begin alike
_BATCH_BYTES = 2 << 30  # long conversations take turns rather than fill the memory


class LocalEngine:
    """There is no worker thread: whichever caller holds the lock advances every reply."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self.network = Network(folder, threads)
        self.vocabulary = Vocabulary(folder / "tokenizer.json", self.network.vocabulary)
        self._lock = threading.Lock()
        self._waiting: deque[PromptJob] = deque()
        self._active: list[PromptJob] = []  # in the order of the cache's rows
        self._kept: deque[tuple[list[int], NDArray[np.float32]]] = deque()
        self._closed = False
        atexit.register(self._close)

    def run(self, job: PromptJob) -> None:
        """Blocks until the job has ended."""
        self._waiting.append(job)
        while not job.ended and not self._closed:
            with self._lock:
                try:
                    if not job.ended and not self._closed:
                        self._step()
                except Exception as error:  # onnxruntime's errors have no common base
                    for lost in self._active:
                        lost.fail(ModelError(f"The embedded model failed: {error}"))
                    self._active.clear()
        if not job.ended:  # half a reply must not be recorded as a whole one
            job.fail(ModelError("The embedded model was stopped, because Python is exiting."))

    def _close(self) -> None:
        # A daemon thread that is inside onnxruntime when Python exits aborts the process.
        self._closed = True
        with self._lock:
            pass

    def _step(self) -> None:
        self._retire()
        # One at a time, after the others' prompts are read, so that the newcomer can copy them.
        while self._waiting and not self._reading() and self._has_room(self._waiting[0]):
            if not (job := self._waiting.popleft()).ended:
                self._admit(job)
        if job_in_prompt := self._reading():
            self._read(job_in_prompt)
        elif active := self._active:
            tokens = [job.tokens[-1:] for job in active]
            logits = self.network.feed(0, tokens, [job.fed for job in active])
            for job, row in zip(active, logits, strict=True):
                job.fed += 1
                job.advance(row)
        self._retire()

    def _reading(self) -> PromptJob | None:
        """A job with a prompt, or text forced by its grammar, still to be read."""
        return next((job for job in self._active if job.fed < len(job.tokens) - 1), None)

    def _read(self, job: PromptJob) -> None:
        chunk = job.tokens[job.fed : -1][:_CHUNK]
        self.network.feed(self._active.index(job), [chunk], [job.fed])
        job.fed += len(chunk)

    def _has_room(self, job: PromptJob) -> bool:
        layers, rows, heads, positions, width = self.network.cache.shape
        rows = max(rows, len(self._active) + 1)
        positions = max(positions, len(job.tokens))
        fits = 4 * layers * rows * heads * positions * width <= _BATCH_BYTES
        return not self._active or (len(self._active) < ROWS and fits)

    def _admit(self, job: PromptJob) -> None:
        row = len(self._active)
        self._active.append(job)
        self.network.reserve(row + 1, len(job.tokens))
        cache = self.network.cache
        known = [(other.tokens[: other.fed], cache[:, i]) for i, other in enumerate(self._active)]
        wanted = job.tokens[:-1]  # the last token is always fed, for its logits
        tokens, states = max([*known, *self._kept], key=lambda pair: _shared(pair[0], wanted))
        count = _shared(tokens, wanted)
        job.fed = count
        job.cached = count
        cache[:, row, :, :count] = states[:, :, :count]

    def _retire(self) -> None:
        cache = self.network.cache
        for row in reversed(range(len(self._active))):
            if (job := self._active[row]).ended:
                self._keep(job.tokens[: job.fed], cache[:, row, :, : job.fed].copy())
                # A batch is a run of neighbouring rows, so the last one fills the gap.
                if (last := self._active.pop()) is not job:
                    self._active[row] = last
                    cache[:, row, :, : last.fed] = cache[:, len(self._active), :, : last.fed]
        if not self._active:
            self.network.release()

    def _keep(self, tokens: list[int], states: NDArray[np.float32]) -> None:
        self._kept = deque(pair for pair in self._kept if pair[0] != tokens[: len(pair[0])])
        self._kept.append((tokens, states))
        while len(self._kept) > 1 and sum(pair[1].nbytes for pair in self._kept) > _KEPT_BYTES:
            self._kept.popleft()


def _shared(first: list[int], second: list[int]) -> int:
    """The length of the common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
