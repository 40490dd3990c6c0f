"""The `mcpServers` JSON file that editors and desktop clients keep."""

from __future__ import annotations

import json
import logging
import os
import re
from difflib import get_close_matches
from typing import Any

from anabranch._text import folded
from anabranch._text_input import read_file
from anabranch.errors import UsageError
from anabranch.tools._mcp_server import Server

# Editors allow comments and trailing commas. Strings come first, so that theirs are left alone.
_STRING = r'"(?>[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|/\*(?s:.*?)(?:\*/|\Z))")
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[\]}}])")
_TRANSPORTS = {"stdio": False, "sse": True, "http": False, "streamablehttp": False}
_KINDS = {str: "text", list: "a list", dict: "an object", bool: "true or false"}

# Each client has its own words. Keys are compared without case, `_` or `-`.
_OFF = ("disabled", "disable", "isdisabled")
_ON = ("enabled", "enable", "isenabled", "active", "isactive")
_INCLUDE = ("includetools", "includedtools", "enabledtools", "allowedtools", "allowtools", "tools")
_EXCLUDE = (
    *("excludetools", "excludedtools", "disabledtools", "disabletools", "disallowedtools"),
    *("blockedtools", "deniedtools", "denytools"),
)
_SERVERS_OFF = ("disabledservers", "disabledmcpservers", "disabledmcpjsonservers")
_SWITCHES = (*_OFF, *_ON, *_INCLUDE, *_EXCLUDE)
_READ = frozenset(
    {"command", "args", "env", "envfile", "cwd", "url", "serverurl", "httpurl", "headers"}
    | {"type", "transport", *_SWITCHES}
)
_HARMLESS = frozenset({"name", "description", "comment", "autoapprove", "alwaysallow", "trust"})
_RESTRICTS = re.compile("disab|exclu|block|deny|denied|filter|(allow|white)list")


def read_settings(path: str | os.PathLike[str]) -> list[Server]:
    """The servers that are not switched off."""
    text = read_file(path)
    where = os.fspath(path)
    try:
        settings = _parse(text)
        listed = next((value for _, value in _spelt(settings, "mcpservers", "servers")), None)
        if not isinstance(listed, dict):
            raise UsageError('it needs an object "mcpServers", which holds each server by name')
        gemini = next((v for _, v in _spelt(settings, "mcp") if isinstance(v, dict)), {})
        off = set().union(*_lists(settings, *_SERVERS_OFF), *_lists(gemini, "excluded"))
        off.update(*(listed.keys() - allowed for allowed in _lists(gemini, "allowed")))
        servers = []
        for name, entry in listed.items():
            where = f"{os.fspath(path)}, server {name!r}"
            if not isinstance(entry, dict):
                raise UsageError('a server is an object with a "command" or a "url"')
            if name not in off and _is_on(entry):
                _check_keys(entry, where)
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


def _spelt(entry: dict[str, Any], *names: str) -> list[tuple[str, Any]]:
    """The keys that are one of these names in any spelling, with their values."""
    given = [(key, value) for key, value in entry.items() if value is not None]
    return [(key, value) for name in names for key, value in given if folded(key) == folded(name)]


def _fields(entry: dict[str, Any], kind: type, *names: str) -> list[Any]:
    found = _spelt(entry, *names)
    for key, value in found:
        if not isinstance(value, kind):
            raise UsageError(f'"{key}" must be {_KINDS[kind]}')
    return [value for _, value in found]


def _field(entry: dict[str, Any], kind: type, *names: str) -> Any:
    """The value of the first of these names that is there."""
    for name in names:
        if values := _fields(entry, kind, name):
            return _unique([(name, value) for value in values])[name]
    return None


def _lists(entry: dict[str, Any], *names: str) -> list[frozenset[str]]:
    return [frozenset(map(_text, one)) for one in _fields(entry, list, *names)]


def _is_on(entry: dict[str, Any]) -> bool:
    return all(_fields(entry, bool, *_ON)) and not any(_fields(entry, bool, *_OFF))


def _asks_for_oauth(key: str, value: object) -> bool:
    if folded(key) == "auth":
        return isinstance(value, str) and folded(value) == "oauth"
    return folded(key) == "oauth" and value in (True, {}, {"enabled": True})


def _check_keys(entry: dict[str, Any], where: str) -> None:
    """A key that was meant to switch something off must not be passed over."""
    for key, value in entry.items():
        name = folded(key)
        if name in _READ or name in _HARMLESS or _asks_for_oauth(key, value):
            continue
        if value in (None, [], {}):
            continue
        if _RESTRICTS.search(name) or get_close_matches(name, _SWITCHES, cutoff=0.85):
            raise UsageError(
                f'{key!r:.80} is not understood. Use "disabled", "includeTools" or "excludeTools"'
            )
        logging.getLogger("anabranch.tools").warning("%s: %.80r is ignored.", where, key)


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
    if any(value for _, value in _spelt(entry, "envFile")):
        raise UsageError('"envFile" is not read. Put its variables in "env", as ${NAME}')
    included = [names for names in _lists(entry, *_INCLUDE) if "*" not in names]
    signs_in = url and any(_asks_for_oauth(*pair) for pair in entry.items())
    return Server(
        name,
        (command, *map(_text, _field(entry, list, "args") or ())) if command else (),
        url,
        _texts(entry, "env") if command else {},
        _texts(entry, "headers") if url else {},
        (_field(entry, str, "cwd") or None) if command else None,
        sse=_TRANSPORTS.get(transport),
        expands=True,
        included=frozenset.intersection(*included) if included else None,
        excluded=frozenset().union(*_lists(entry, *_EXCLUDE)),
        auth="oauth" if signs_in else None,
    )
