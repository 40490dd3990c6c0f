"""The `mcpServers` JSON file that editors and desktop clients keep."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from anabranch._text_input import read_file
from anabranch.errors import UsageError
from anabranch.tools._mcp_server import Server

# Editors allow comments and trailing commas. Strings come first, so that theirs are left alone.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|/\*(?s:.*?)(?:\*/|\Z))")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[\]}}])")
_TRANSPORTS = {"stdio": False, "sse": True, "http": False, "streamablehttp": False}
_KINDS = {str: "text", list: "a list", dict: "an object", bool: "true or false"}


def read_settings(path: str | os.PathLike[str]) -> list[Server]:
    """The servers that are not switched off."""
    text = read_file(path)
    where = os.fspath(path)
    try:
        settings = _parse(text)
        listed = settings.get("mcpServers", settings.get("servers"))
        if not isinstance(listed, dict):
            raise UsageError('it needs an object "mcpServers", which holds each server by name')
        servers = []
        for name, entry in listed.items():
            where = f"{os.fspath(path)}, server {name!r}"
            if not isinstance(entry, dict):
                raise UsageError('a server is an object with a "command" or a "url"')
            is_off = _field(entry, bool, "disabled") or _field(entry, bool, "enabled") is False
            if not is_off:
                servers.append(_server(name, entry))
    except UsageError as error:
        raise UsageError(f"{where}: {str(error).rstrip('.')}.") from None
    return servers


def _parse(text: str) -> dict[str, Any]:
    for pattern in (_COMMENT, _LAST_COMMA):
        # Blanked rather than cut, so that an error's line and column are those of the file.
        text = pattern.sub(lambda m: re.sub(".", " ", m[1]) if m[1] else m[0], text)
    try:
        # A number is only ever passed on as text, and 3.10 is not 3.1.
        settings = json.loads(text, object_pairs_hook=_unique, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise UsageError(f"this is not JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise UsageError("it is nested too deeply") from None
    return settings if isinstance(settings, dict) else {}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise UsageError(f"{key!r} is given twice, with different values. Remove one")
    return found


def _field(entry: dict[str, Any], kind: type, *spellings: str) -> Any:
    for key in spellings:
        if (value := entry.get(key)) is not None:
            if not isinstance(value, kind):
                raise UsageError(f'"{key}" must be {_KINDS[kind]}')
            return value
    return None


def _text(value: object) -> str:
    if not isinstance(value, str | bool):
        raise UsageError("its arguments, variables, headers and tool names must be text")
    return value if isinstance(value, str) else json.dumps(value)


def _texts(entry: dict[str, Any], key: str) -> dict[str, str]:
    given = _field(entry, dict, key) or {}
    return {name: _text(value) for name, value in given.items() if value is not None}


def _server(name: str, entry: dict[str, Any]) -> Server:
    command = (_field(entry, str, "command") or "").strip()
    url = (_field(entry, str, "url", "serverUrl", "httpUrl") or "").strip()
    if bool(command) == bool(url):
        raise UsageError('it needs either a "command" or a "url"')
    transport = re.sub("[-_ ]", "", _field(entry, str, "type", "transport") or "").lower()
    fits = transport in _TRANSPORTS and (transport == "stdio") == bool(command)
    if transport and not fits:
        raise UsageError('"type" is "stdio" for a command, and "http" or "sse" for a URL')
    if entry.get("envFile"):
        raise UsageError('"envFile" is not read. Put its variables in "env", as ${NAME}')
    included = _field(entry, list, "includeTools")
    return Server(
        name,
        (command, *map(_text, _field(entry, list, "args") or ())) if command else (),
        url,
        _texts(entry, "env") if command else {},
        _texts(entry, "headers") if url else {},
        (_field(entry, str, "cwd") or None) if command else None,
        sse=_TRANSPORTS.get(transport),
        expands=True,
        included=None if included is None else frozenset(map(_text, included)),
        excluded=frozenset(map(_text, _field(entry, list, "excludeTools", "disabledTools") or ())),
    )
