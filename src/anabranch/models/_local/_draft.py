"""One reply while it is written: sampling, its grammar, and when it ends."""

from __future__ import annotations

import codecs
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from anabranch.errors import ModelError, Truncated
from anabranch.models._local._marks import CALL
from anabranch.models._local._settings import Settings
from anabranch.models._local._vocabulary import Vocabulary

_CANDIDATES = 50


class PromptJob:
    """Work for the engine. This plain kind ends once it has the `logits` that follow its prompt.

    The network has seen the first `fed` of `tokens`, and `cached` of those came from the cache.
    """

    logits: NDArray[np.float32]

    def __init__(self, prompt: list[int], cancelled: Callable[[], bool]) -> None:
        self.tokens = list(prompt)
        self.fed = 0
        self.cached = 0
        self.error: ModelError | None = None
        self._done = False
        self._cancelled = cancelled

    @property
    def ended(self) -> bool:
        return self._done or self._cancelled()

    def fail(self, error: ModelError) -> None:
        self.error = error
        self._done = True

    def advance(self, logits: NDArray[np.float32]) -> None:
        self.logits = logits
        self._done = True


class ReplyJob(PromptJob):
    """A job that goes on until it has a reply."""

    def __init__(
        self,
        prompt: list[int],
        limit: int,
        vocabulary: Vocabulary,
        settings: Settings,
        *,
        grammar: str | None,
        typed: bool,
        on_text: Callable[[str], None],
        cancelled: Callable[[], bool],
    ) -> None:
        super().__init__(prompt, cancelled)
        self.text = ""
        self.written = 0
        self._limit = limit
        self._vocabulary = vocabulary
        self._settings = settings
        self._typed = typed
        self._on_text = on_text
        self._sent = 0
        self._random = np.random.default_rng(settings.seed)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        stops = (settings.stop,) if isinstance(settings.stop, str) else settings.stop
        self._stops = () if typed else stops
        self._matcher = LLMatcher(vocabulary.guide, grammar, log_level=0) if grammar else None

    def advance(self, logits: NDArray[np.float32]) -> None:
        """Picks the next token, and adds whatever the grammar then leaves no choice about."""
        new = [self._pick(logits)]
        matcher = self._matcher
        finished = new[0] == self._vocabulary.end
        if matcher and not finished:
            matcher.consume_token(new[0])
            new += matcher.compute_ff_tokens()[: self._limit - self.written - 1]
            matcher.consume_tokens(new[1:])
            finished = matcher.is_stopped()
        if matcher and matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            return self.fail(ModelError(f"The embedded model cannot follow this schema: {cause}"))
        self.tokens += new
        self.written += len(new)
        data = self._vocabulary.guide.decode_bytes([t for t in new if t != self._vocabulary.end])
        self.text += self._decoder.decode(data, finished)
        stops = () if self.text.startswith(CALL) else self._stops
        if found := [at for stop in stops if (at := self.text.find(stop)) >= 0]:
            self.text = self.text[: min(found)]
            finished = True
        self._send(finished)
        if not finished and self.written >= self._limit:
            return self.fail(
                Truncated(
                    f"The embedded model's reply was cut off after {self._limit:,} tokens. "
                    'Raise the limit with ab.Model("local", max_tokens=...), or ask for less.'
                )
            )
        self._done = finished
        return None

    def _pick(self, logits: NDArray[np.float32]) -> int:
        logits[self._vocabulary.control] = -np.inf
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            logits[allowed[: len(logits)] == 0] = -np.inf
            if self._must_close():
                for token in self._vocabulary.closers:
                    if allowed[token]:
                        return token
        best = np.argpartition(logits, -_CANDIDATES)[-_CANDIDATES:]
        best = best[np.argsort(-logits[best])]
        if self._settings.temperature == 0 or logits[best[0]] == -np.inf:
            return int(best[0])
        odds = np.exp((logits[best].astype(float) - logits[best[0]]) / self._settings.temperature)
        total = np.cumsum(odds)
        nucleus = total[np.searchsorted(total, self._settings.top_p * total[-1])]
        return int(best[np.searchsorted(total, self._random.random() * nucleus)])

    def _must_close(self) -> bool:
        """Whether a typed answer has to wind up its strings and lists to fit in the limit.

        A tool call never does: running half a command is worse than `Truncated`.
        """
        reserve = max(self._limit // 4, min(self._limit // 2, 32))
        return self._typed and self.text[:1] == "{" and self.written >= self._limit - reserve

    def _send(self, finished: bool) -> None:
        """Streams the text that can no longer turn out to be a tool call or a stop string."""
        if self._matcher and CALL.startswith(self.text[: len(CALL)]):
            return
        held = 0 if finished else max(map(len, self._stops), default=1) - 1
        if (end := len(self.text) - held) > self._sent:
            self._on_text(self.text[self._sent : end])
            self._sent = end
