"""How to reach one MCP server, and which parts of that are secret."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import TypeAlias, TypeGuard

from anabranch._net.urls import is_web_url
from anabranch._platform import WINDOWS
from anabranch._secrets import URL_SCHEME, Secret, hide_suspected, scrub
from anabranch.errors import UsageError

Value: TypeAlias = str | Secret
Address: TypeAlias = "Value | os.PathLike[str] | Sequence[Value | os.PathLike[str]]"

_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")


@dataclass(frozen=True, repr=False)
class Server:
    """A command or a URL. Secrets and variables are read on connecting, so a replay needs none."""

    name: str = ""
    command: tuple[Value, ...] = ()
    url: Value = ""
    env: Mapping[str, Value] = field(default_factory=dict)
    headers: Mapping[str, Value] = field(default_factory=dict)
    cwd: str | None = None
    sse: bool | None = None
    """Whether it speaks the older HTTP transport. By default, if its path ends in /sse."""
    expands: bool = False
    """Whether `${NAME}` stands for an environment variable, as it does in a settings file."""
    included: frozenset[str] | None = None
    excluded: frozenset[str] = frozenset()
    auth: object = None
    """The word "oauth", or an `httpx2.Auth`."""

    def __post_init__(self) -> None:
        values = [*self.command, self.url, *self.env.values(), *self.headers.values()]
        if not all(isinstance(value, str | Secret) for value in values):
            raise UsageError("An MCP server's command, env and headers hold text or ab.Secrets.")
        is_url_with_a_commands_options = self.url and (self.env or self.cwd)
        is_command_with_headers = self.command and (self.headers or self.auth)
        if is_url_with_a_commands_options or is_command_with_headers:
            raise UsageError(
                "An MCP server's env and cwd go with a command; auth and headers with a URL."
            )
        if isinstance(self.auth, str | bool | Secret) and self.auth != "oauth":
            raise UsageError('An MCP server\'s auth is "oauth". A token goes in its headers.')
        if self.url and self._is_plain(self.url):
            _check_url(self.url)
        unnamed = [("", value) for value in values]
        for name, value in [*self._named_values(), *unnamed]:
            if self._is_plain(value):
                hide_suspected(name, value)

    def _is_plain(self, value: Value) -> TypeGuard[str]:
        """Whether it is used as it stands, and not read on connecting."""
        return isinstance(value, str) and not (self.expands and "${" in value)

    def _named_values(self) -> Iterator[tuple[str, Value]]:
        """Variables, headers, `--flag value` and `flag=value`. A name can betray a credential."""
        yield from self.env.items()
        yield from self.headers.items()
        words = [word if isinstance(word, str) else "" for word in self.command]
        for flag, value in pairwise(words):
            if re.fullmatch(r"-[\w-]+", flag):
                yield flag, value
        for word in words:
            flag, _, value = word.partition("=")
            yield flag, value

    @classmethod
    def at(cls, address: Address, name: str, env: object, headers: object, cwd: object) -> Server:
        if not (isinstance(env, Mapping | None) and isinstance(headers, Mapping | None)):
            raise UsageError("An MCP server's env and headers are mappings of name to text.")
        if not (isinstance(cwd, str | os.PathLike | None) and isinstance(name, str)):
            raise UsageError("An MCP server's cwd is a folder, and its name is text.")
        url = _url(address)
        words = [] if url else _words(address)
        folder = None if cwd is None else os.path.abspath(os.path.expanduser(cwd))
        return cls(name, tuple(words), url, dict(env or {}), dict(headers or {}), folder)

    @property
    def label(self) -> str:
        """Names it in messages. A path, a query or an argument may be a token, so none is shown."""
        first = self.url or self.command[0]
        if self.name or isinstance(first, Secret):
            return self.name or repr(first)
        return _origin(first) if self.url else os.path.basename(first)

    @property
    def identity(self) -> list[object]:
        """What tells it from another server, without its credentials."""
        values = [self.url, *self.command, *self.env.values(), self.cwd or ""]
        return [scrub(value) if isinstance(value, str) else value.variable for value in values]

    def offers(self, tool: str) -> bool:
        """Whether its settings let agents have this tool."""
        is_included = self.included is None or tool in self.included
        # What was meant to be off must not stay on for its letter case or its prefix.
        patterns = {pattern.lower() for pattern in self.excluded}
        is_excluded = f"{self.name}_{tool}".lower() in patterns or any(
            fnmatchcase(tool.lower(), pattern) for pattern in patterns
        )
        return is_included and not is_excluded

    def resolved(self) -> Server:
        """With plain text in place of every secret and variable."""
        return replace(
            self,
            name=self.label,
            command=tuple(map(self._read, self.command)),
            url=self._read(self.url),
            env={name: self._read(value) for name, value in self.env.items()},
            headers={name: self._read(value).strip() for name, value in self.headers.items()},
            cwd=self.cwd and os.path.expanduser(self._read(self.cwd)),
            expands=False,
        )

    def _read(self, value: Value) -> str:
        if isinstance(value, Secret):
            return value.reveal()
        return _VARIABLE.sub(self._variable, value) if self.expands else value

    def _variable(self, found: re.Match[str]) -> str:
        name, default = found.groups()
        value = os.environ.get(name)
        if value is None and default is None:
            raise UsageError(
                f"The MCP server {self.label} needs {found[0]}. Set that environment variable."
            )
        hide_suspected(name, value or "")
        return value or default or ""


def _url(address: object) -> Value:
    """The address if it is a URL, and else nothing."""
    if isinstance(address, Secret):
        return address
    return address if isinstance(address, str) and URL_SCHEME.match(address) else ""


def _words(address: object) -> list[Value]:
    path = os.fspath(address) if isinstance(address, str | os.PathLike) else ""
    names_one_file = path.endswith(".json") and (" " not in path or os.path.isfile(path))
    if names_one_file:
        raise UsageError("To read a settings file, use MCP.from_file(path).")
    if isinstance(address, str):
        try:
            # On Windows a backslash is part of a path, and escapes nothing.
            address = shlex.split(address.replace("\\", "\\\\") if WINDOWS else address)
        except ValueError as error:
            raise UsageError(f"The MCP command cannot be split ({error}). Give a list.") from None
    address = [address] if isinstance(address, os.PathLike) else address
    if not (isinstance(address, list | tuple) and address and address[0]):
        raise UsageError('An MCP server is a URL, or a command such as ["uvx", "mcp-server-time"].')
    return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in address]


def _origin(url: str) -> str:
    scheme, _, rest = url.partition("://")
    authority = re.split("[/?#]", rest)[0]
    host = authority.rpartition("@")[2]
    return f"{scheme}://{host}"


def _check_url(url: str) -> None:
    if not is_web_url(url):  # the value is left out, since it may hold a token
        raise UsageError("An MCP server's URL must be like https://example.com/mcp.")
