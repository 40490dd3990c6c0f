"""Checking a web address, without importing an HTTP client."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from anabranch._secrets import hide_in_url
from anabranch.errors import UsageError


def is_web_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except (ValueError, TypeError, AttributeError):
        return False


def check_url(url: str, source: str) -> None:
    """Refuses what is not a web address, and hides the credentials of one that is."""
    if not is_web_url(url):
        # The value is left out: it may be a key that was put in the wrong place.
        raise UsageError(f"{source} must be a URL such as http://localhost:8000/v1.")
    hide_in_url(url)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
