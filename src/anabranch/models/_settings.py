"""Checking a Model's settings, and telling apart those that are secret or change no answer."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from anabranch._secrets import Secret, hide_in_headers, public_headers, without_credentials
from anabranch.errors import UsageError

DELIVERY = frozenset({"cache", "headers", "limit", "retries", "stream", "timeout"})
"""Settings about how a request travels. Changing one does not invalidate a recorded answer."""
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def _whole(least: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and value >= least


def _headers(value: Any) -> bool:
    return isinstance(value, Mapping) and all(_is_header(*pair) for pair in value.items())


def _is_header(name: object, text: object) -> bool:
    is_name = isinstance(name, str) and re.fullmatch(r"[\w-]+", name, re.ASCII) is not None
    is_text = isinstance(text, str) and text.isprintable()
    return is_name and (is_text or isinstance(text, Secret))


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "api": (lambda value: value in ("chat", "responses"), '"chat" or "responses"'),
    "cache": (lambda value: isinstance(value, bool), "True or False"),
    "extra_body": (lambda value: isinstance(value, Mapping), "a mapping"),
    "headers": (_headers, "a mapping of header names to one line of text or an ab.Secret each"),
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
        if name in _RULES:
            is_valid, expected = _RULES[name]
            if not is_valid(value):
                raise UsageError(f"The model setting {name} must be {expected}.")
        if name == "headers":
            copy[name] = dict(value)
            continue
        try:
            plain = dict(value) if isinstance(value, Mapping) else value
            copy[name] = json.loads(json.dumps(plain, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"The model setting {name} must be a JSON value: {error}.") from None
    hide_in_headers(_plain_headers(copy))
    return copy


def _plain_headers(settings: Mapping[str, Any]) -> dict[str, str]:
    headers = settings.get("headers", {})
    return {name: value for name, value in headers.items() if isinstance(value, str)}


def header_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    """By header, the environment variable that its value is read from."""
    secrets = [pair for pair in settings.get("headers", {}).items() if isinstance(pair[1], Secret)]
    return {name: secret.variable for name, secret in secrets if secret.variable}


def headers_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """The user's headers as they are to be sent now."""
    headers = {}
    for name, value in settings.get("headers", {}).items():
        text = value.reveal().strip() if isinstance(value, Secret) else value
        if not text.isprintable():
            raise UsageError(f"The secret for the header {name} must be one line of text.")
        headers[name.lower()] = text
    hide_in_headers(headers)
    return headers


def of_answer(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that can change an answer, without credentials."""
    bearing = {name: value for name, value in settings.items() if name not in DELIVERY}
    return dict(without_credentials(bearing))


def of_record(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a run may record."""
    record = dict(without_credentials({**settings, "headers": _plain_headers(settings)}))
    if headers := public_headers(record.pop("headers", {})):
        record["headers"] = headers
    return record
