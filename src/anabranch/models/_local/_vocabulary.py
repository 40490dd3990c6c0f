"""Between text and tokens."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from llguidance import LLTokenizer
from tokenizers import Tokenizer


class Vocabulary:
    """A ChatML tokenizer. Only `prompt` writes control tokens, so no text can forge a turn."""

    def __init__(self, path: Path, size: int) -> None:
        definition = path.read_text("utf-8")
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        ids: dict[str, int] = self._tokenizer.get_vocab()
        self._start = ids["<|im_start|>"]
        self.end = ids["<|im_end|>"]
        self.guide = LLTokenizer(definition, n_vocab=size, eos_token=self.end)
        added = self._tokenizer.get_added_tokens_decoder()
        self.control = [i for i, token in added.items() if token.special and i != self.end]
        self.closers = [ids[mark] for mark in '"}],']
        """What ends a JSON value, innermost first."""

    def prompt(self, turns: Iterable[tuple[str, str]]) -> list[int]:
        """The tokens of (role, text) turns, and the opening of the assistant's next one."""
        tokens = []
        newline = self.encode("\n")
        for role, text in turns:
            tokens += [self._start, *self.encode(f"{role}\n{text}"), self.end, *newline]
        return [*tokens, self._start, *self.encode("assistant\n")]

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # the tokenizer refuses lone surrogates
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
