"""The providers that a spec's prefix can name."""

from __future__ import annotations

import os
from typing import NamedTuple

from anabranch._secrets import hide_variable

RECOMMENDED = "anthropic:claude-sonnet-5-5"
"""The model that messages and the manual suggest. A test holds it to its maker's list."""


class Preset(NamedTuple):
    """A provider's protocol and address, and the variables that hold its URL and its key."""

    api: str
    url: str
    urls: tuple[str, ...]
    keys: tuple[str, ...]
    others: tuple[str, ...] = ()
    """Further variables that say where requests go, or in whose name."""


def _usual(api: str, url: str, name: str) -> Preset:
    return Preset(api, url, (f"{name}_BASE_URL",), (f"{name}_API_KEY",))


PRESETS = {
    "openai": _usual("responses", "https://api.openai.com/v1", "OPENAI"),
    "anthropic": Preset(
        "messages",
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL",),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ),
    "google": Preset(
        "gemini",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_GEMINI_BASE_URL", "GEMINI_BASE_URL", "GOOGLE_BASE_URL"),
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ),
    "azure": Preset("responses", "", ("AZURE_OPENAI_ENDPOINT",), ("AZURE_OPENAI_API_KEY",)),
    "ollama": Preset(
        "chat", "http://localhost:11434/v1", ("OLLAMA_BASE_URL", "OLLAMA_HOST"), ("OLLAMA_API_KEY",)
    ),
    "vllm": _usual("chat", "http://localhost:8000/v1", "VLLM"),
    "openrouter": _usual("chat", "https://openrouter.ai/api/v1", "OPENROUTER"),
    "deepseek": _usual("chat", "https://api.deepseek.com", "DEEPSEEK"),
    "groq": _usual("chat", "https://api.groq.com/openai/v1", "GROQ"),
    "mistral": _usual("chat", "https://api.mistral.ai/v1", "MISTRAL"),
    "xai": _usual("chat", "https://api.x.ai/v1", "XAI"),
    # `_clouds.py` works out these addresses, and Vertex AI's protocol.
    "bedrock": Preset(
        "converse",
        "",
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",),
        ("AWS_BEARER_TOKEN_BEDROCK",),
        ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_ACCESS_KEY_ID"),
    ),
    "vertex": Preset(
        "gemini",
        "",
        ("GOOGLE_VERTEX_BASE_URL",),
        (),
        (
            *("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"),
            *("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION", "GOOGLE_APPLICATION_CREDENTIALS"),
        ),
    ),
}


def environment(prefix: str) -> list[str | None]:
    """The variables that a back end for this prefix is built from."""
    preset = PRESETS.get(prefix)
    names = preset.urls + preset.keys + preset.others if preset else ()
    return [os.environ.get(name) for name in names]


def hide_keys() -> None:
    """Hides every provider's key, also the unused ones: a tool may print the environment."""
    for preset in PRESETS.values():
        for name in preset.keys:
            hide_variable(name)
