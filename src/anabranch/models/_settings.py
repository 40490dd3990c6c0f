"""Checking a Model's settings, and telling apart those that are secret or change no answer."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from anabranch._secrets import hide
from anabranch.errors import UsageError

DELIVERY = frozenset({"cache", "headers", "limit", "retries", "stream", "timeout"})
"""Settings about how a request travels. Changing one does not invalidate a recorded answer."""
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_PUBLIC_HEADERS = re.compile(
    r"anthropic-(beta|version)|openai-(beta|organization|project)|http-referer|x-title|user-agent",
    re.IGNORECASE,
)
_CREDENTIAL = re.compile(r"auth|key|token|secret|cookie|pass|sig|cred|code", re.IGNORECASE)
_CREDENTIAL_FIELD = re.compile(
    r"authorization|(.*[_-])?(api[_-]?key|secret|password|(access|auth\w*|bearer)[_-]?token)",
    re.IGNORECASE,
)


def _whole(least: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and value >= least


def _headers(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str)
        and isinstance(text, str)
        and re.fullmatch(r"[\w-]+", name, re.ASCII)
        and text.isprintable()
        for name, text in value.items()
    )


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "api": (lambda value: value in ("chat", "responses"), '"chat" or "responses"'),
    "cache": (lambda value: isinstance(value, bool), "True or False"),
    "extra_body": (lambda value: isinstance(value, Mapping), "a mapping"),
    "headers": (_headers, "a mapping of header names to one line of text each"),
    "limit": (_whole(1), "a whole number above 0"),
    "max_tokens": (_whole(1), "a whole number above 0"),
    "reasoning": (
        lambda value: value in EFFORTS or isinstance(value, Mapping),
        f"one of {', '.join(EFFORTS)}, or the provider's own object",
    ),
    "retries": (_whole(0), "a whole number, 0 or more"),
    "stream": (lambda value: isinstance(value, bool), "True or False"),
    "timeout": (lambda value: type(value) in (int, float) and 0 < value < math.inf, "seconds"),
}


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A private copy of the settings as JSON values, in a fixed order, without those of None."""
    copy = {}
    for name, value in sorted(settings.items()):
        if value is None:
            continue
        if name in _RULES and not _RULES[name][0](value):
            raise UsageError(f"The model setting {name} must be {_RULES[name][1]}.")
        try:
            plain = dict(value) if isinstance(value, Mapping) else value
            copy[name] = json.loads(json.dumps(plain, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"The model setting {name} must be a JSON value: {error}.") from None
    for name, text in copy.get("headers", {}).items():
        if _CREDENTIAL.search(name):
            hide(text)
            hide(text.rpartition(" ")[2])
    return copy


def _public(value: Any) -> Any:
    """Hides and leaves out the credentials in a body, such as the token of a hosted tool."""
    if isinstance(value, list):
        return [_public(item) for item in value]
    if not isinstance(value, dict):
        return value
    public = {}
    for name, item in value.items():
        if isinstance(item, str) and _CREDENTIAL_FIELD.fullmatch(name):
            hide(item.rpartition(" ")[2])
        else:
            public[name] = _public(item)
    return public


def of_answer(settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_public({name: item for name, item in settings.items() if name not in DELIVERY}))


def of_record(settings: Mapping[str, Any]) -> dict[str, Any]:
    record = dict(_public(dict(settings)))
    headers = record.pop("headers", {})
    if public := {name: text for name, text in headers.items() if _PUBLIC_HEADERS.fullmatch(name)}:
        record["headers"] = public
    return record


def check_url(url: str, source: str) -> None:
    """Refuses what is not a web address, and hides the credentials of one that is."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, TypeError, AttributeError):
        valid = False
    if not valid:
        # The value is left out: it may be a key that was put in the wrong place.
        raise UsageError(f"{source} must be a URL such as http://localhost:8000/v1.")
    hide(unquote(parts.password or parts.username or ""))
    for name, value in parse_qsl(parts.query):
        if _CREDENTIAL.search(name):
            hide(value)


def public_url(url: str) -> str:
    """The URL without user, password and any query that might be a credential."""
    parts = urlsplit(url)
    query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] == "api-version"])
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query, fragment="").geturl()
