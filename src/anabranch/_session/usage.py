"""What model calls spent."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from anabranch._text import count


class Usage(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Requests, tokens and cost in US dollars. `cost` is None where a price is unknown.

    `input_tokens` includes `cached_tokens`, and `output_tokens` includes reasoning.
    `dict(usage)` gives plain data.
    """

    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0

    @property
    def tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
            cost,
        )

    def __iter__(self) -> Iterator[tuple[str, float | None]]:
        # Pairs, as a Pydantic model gives, which is also what FastAPI tries on an unknown object.
        return iter(msgspec.structs.asdict(self).items())

    def __str__(self) -> str:
        cached = f" ({self.cached_tokens:,} cached)" if self.cached_tokens else ""
        cost = "cost unknown" if self.cost is None else f"${self.cost:,.4f}"
        return (
            f"{count(self.requests, 'request')}, "
            f"{self.input_tokens:,} tokens in{cached}, {self.output_tokens:,} out, {cost}"
        )


NOTHING = Usage()
