"""What differs from model to model, as one table of data.

The table will age, and a gateway can hide a model behind any name. So it is only where a back end
starts from: `_lessons.py` changes a profile when the server refuses what it led to.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from anabranch._session.attachment import File
from anabranch.models._endpoint import Endpoint
from anabranch.models._settings import EFFORTS


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What one model takes at one endpoint. The defaults are for a model that we do not know."""

    levels: tuple[str, ...] = EFFORTS
    """Its levels of reasoning. With none, it is sent no such setting."""
    spelling: tuple[tuple[str, str], ...] = ()
    """The levels that it has under another name."""
    budgeted: bool = False
    """Whether it takes reasoning as a number of tokens."""
    thinking_off: str = "disabled"
    summaries: bool = True
    level_beside_tools: Literal["any", "unset", "none"] = "any"
    """In Chat Completions, which level may go with function tools."""
    most_tokens: int | None = None
    """The highest output limit that it accepts."""
    limit_field: str = "max_tokens"
    """What Chat Completions calls that limit."""
    references: bool = True
    """Whether it follows a `$ref` in a tool's schema."""
    streams: bool = True
    cache_points: bool = False
    """Whether it takes Bedrock's cache marks."""
    images_in_results: bool = False
    """Whether, at Bedrock, a tool's result may hold an image."""
    unseen: frozenset[str] = frozenset()
    """The starts of the media types that it cannot be shown."""
    refused_settings: frozenset[str] = frozenset()
    refused_schemas: frozenset[str] = frozenset()
    """By the tools' names."""
    refused_files: frozenset[File] = frozenset()

    def nearest(self, level: str | None) -> str | None:
        """The model's level that is nearest to this one, and of two the higher."""
        if level is None or level in self.levels:
            return level
        wanted = EFFORTS.index(level)
        # Whoever asks for some reasoning is not given none.
        others = [other for other in reversed(EFFORTS[1:]) if other in self.levels]
        return min(others, key=lambda other: abs(EFFORTS.index(other) - wanted), default=None)


def _levels(lowest: str, highest: str, but: str = "") -> dict[str, Any]:
    span = EFFORTS[EFFORTS.index(lowest) : EFFORTS.index(highest) + 1]
    return {"levels": tuple(level for level in span if level != but)}


_ANY = ".*"
_OPENAI = "openai|azure|"
_UNDATED = r"($|[-@:](\d{8}|latest|v\d))"

# The vendor (whole), the name (anywhere in it), and what holds. Every row that matches applies, so
# a later row overrides an earlier one.
_TABLE: list[tuple[str, str, dict[str, Any]]] = [
    ("openai|azure", r"^(?!.*tral)", {"limit_field": "max_completion_tokens"}),
    ("", r"(^|/)(gpt-[5-9]|o\d)", {"limit_field": "max_completion_tokens"}),
    (_OPENAI, r"(^|/)gpt-(3|4|5-chat)", {"levels": ()}),
    (_OPENAI, r"(^|/)o\d", _levels("low", "high")),
    (_OPENAI, r"gpt-5(-mini|-nano)?($|-\d)", _levels("minimal", "high")),
    (_OPENAI, r"gpt-5\.1", _levels("none", "high", but="minimal")),
    (_OPENAI, r"gpt-5\.[2-5]", _levels("none", "xhigh", but="minimal")),
    (_OPENAI, r"gpt-(5\.6|6)", _levels("none", "max", but="minimal")),
    (_OPENAI, r"gpt-5(\.1)?-codex(?!-max)", _levels("low", "high")),
    (_OPENAI, r"gpt-5-pro", _levels("high", "high")),
    (_OPENAI, r"gpt-5\.[2-5]-pro", _levels("medium", "xhigh")),
    (_OPENAI, r"gpt-5\.[1-3]-chat", _levels("medium", "medium")),
    (_OPENAI, r"gpt-6(\.\d)?-astra|gpt-6\.\d-sol", _levels("low", "max")),
    (_OPENAI, r"gpt-5\.[45]", {"level_beside_tools": "unset"}),
    (_OPENAI, r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)", {"level_beside_tools": "none"}),
    ("groq", r"gpt-oss", _levels("low", "high")),
    ("groq", r"qwen3", {"levels": ("none", "medium"), "spelling": (("medium", "default"),)}),
    ("anthropic", _ANY, _levels("none", "max", but="minimal")),
    ("anthropic", r"claude-\w+-4[-.]6", {"levels": ("none", "low", "medium", "high", "max")}),
    ("anthropic", r"claude-(fable|mythos|opus-5[-.]5)", _levels("low", "max")),
    ("anthropic", r"claude-sonnet-5[-.]5", {"thinking_off": "between_tools"}),
    (
        "anthropic",
        rf"claude-(3|4([-.][015])?-[a-z]|[a-z]+-4([-.][015])?{_UNDATED})",
        {"levels": EFFORTS, "budgeted": True},
    ),
    ("anthropic", r"claude-\w+-4[-.]5", {"most_tokens": 64_000}),
    ("google", _ANY, _levels("minimal", "high")),
    ("google", r"gemini-[12]\.", {"levels": EFFORTS, "budgeted": True}),
    ("google", r"gemini-2\.5-pro", _levels("minimal", "max")),
    ("google", r"gemini-(3\.1-pro|3\.[78]-flash|4)", _levels("low", "high")),
    ("google", r"gemini-3-pro", _levels("low", "high", but="medium")),
    ("google", r"gemini-4-(hydrogen|neon)", _levels("low", "xhigh")),
    ("google", r"gemma-4|gemini-3\.1-flash(-lite)?-image", {"levels": ("minimal", "high")}),
    (
        "deepseek",
        r"deepseek-(chat|reasoner)",
        {"unseen": frozenset({"image/", "audio/", "application/pdf"})},
    ),
    ("anthropic", r"claude-(?!v2|instant)", {"images_in_results": True}),
    ("anthropic", r"claude-(?!v2|instant|3-(?!7|5-haiku))", {"cache_points": True}),
    ("bedrock", _ANY, {"levels": ()}),
    ("bedrock", r"nova", {"cache_points": True, "images_in_results": True, "references": False}),
    ("bedrock", r"nova-2", _levels("none", "high", but="minimal")),
    ("bedrock", r"gpt-oss", _levels("low", "high")),
    ("bedrock", r"qwen3", {"levels": ("low", "high")}),
    ("ollama", _ANY, {"references": False, "unseen": frozenset({"application/pdf"})}),
]


def profile_of(endpoint: Endpoint) -> Profile:
    profile = Profile()
    for vendor, name, facts in _TABLE:
        if re.fullmatch(vendor, endpoint.vendor) and re.search(name, endpoint.name.lower()):
            profile = replace(profile, **facts)
    return profile
