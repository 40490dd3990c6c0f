"""What a call cost, from the price list that ships in genai-prices. Nothing is downloaded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anabranch._bridge import in_thread
from anabranch._session.usage import Usage

if TYPE_CHECKING:
    from anabranch.models._endpoint import Endpoint

# Behind a gateway, these names still mean the maker's models. Any other may be self-hosted.
_FAMILIES = {
    "openai": r"gpt-(?!oss)|o\d|chatgpt|codex",
    "anthropic": r"claude",
    "google": r"(models/)?gemini",
}


class Price:
    """The price of one model. The list is slow to import, so only a likely name loads it."""

    def __init__(self, spec: str, endpoint: Endpoint | None) -> None:
        prefix, _, name = spec.partition(":")
        self._name = name.removeprefix("models/")
        self._free = False
        self._loaded = False
        self._sellers: list[dict[str, str]] = []
        if endpoint is None:
            if name and prefix != "local":
                self._sellers.append({"provider_id": prefix})
        elif endpoint.vendor in ("ollama", "vllm"):
            self._free = endpoint.loopback and not name.endswith("cloud")
        else:
            if endpoint.base.startswith("https:") and not endpoint.loopback:
                self._sellers.append({"provider_api_url": endpoint.base})
            if re.match(_FAMILIES.get(prefix, ""), name):
                self._sellers.append({"provider_id": prefix})

    async def add(self, usage: Usage, billed: Mapping[str, int] | None) -> Usage:
        if usage.cost is not None:
            return usage
        if self._free:
            return replace(usage, cost=0.0)
        if not self._sellers or not usage.tokens:
            return usage
        if not self._loaded:
            await in_thread(self._load)
        return replace(usage, cost=self._cost(self._sellers, usage, billed or {}))

    def _load(self) -> None:
        trial = Usage(1, 1, 0, 1)
        self._sellers = [s for s in self._sellers if self._cost([s], trial, {}) is not None]
        self._loaded = True

    def _cost(
        self, sellers: list[dict[str, str]], usage: Usage, billed: Mapping[str, int]
    ) -> float | None:
        import genai_prices

        if not sellers:
            return None
        try:
            counts = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                cache_read_tokens=usage.cached_tokens,
                output_tokens=usage.output_tokens,
                **billed,
            )
            price = genai_prices.calc_price(counts, self._name, **sellers[0])  # type: ignore[call-overload]
        except (LookupError, ValueError, ArithmeticError):
            return None  # an unknown model, or counts that contradict each other
        return float(price.total_price)
