"""The tools of MCP servers, for an agent's `tools=`. Connecting needs the `mcp` extra."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypedDict, Unpack

import msgspec

from anabranch._bridge import wait
from anabranch._editions import in_force
from anabranch._flow.tools.invocation import ActionResponder
from anabranch._flow.tools.toolset import Responder, Toolset
from anabranch._objects import Blob
from anabranch._run.scope import Scope
from anabranch._secrets import Secret
from anabranch.errors import NotFound, UsageError
from anabranch.tools._listing import recorded_listing
from anabranch.tools._mcp_link import Link
from anabranch.tools._mcp_server import Address, Server
from anabranch.tools._mcp_settings import read_settings
from anabranch.tools._mcp_tool import ListedTool, Policy, RemoteTool, legal_name

__all__ = ["MCP"]

_TIMEOUT = 600


class _ToolOptions(TypedDict, total=False):
    only: Collection[str] | None
    repeatable: bool | Collection[str]
    approve: bool | Collection[str] | Mapping[str, bool | Callable[..., bool]]
    timeout: float | None
    version: str | int | None
    instructions: bool


class _Listing(msgspec.Struct):
    server: str
    tools: list[ListedTool]
    instructions: str = ""
    resources: list[ListedTool] = []
    """Our tools for reading its resources, if it has any."""


class MCP(Toolset):
    """An MCP server's tools. It connects when first needed, and stays so until closed or dropped.

    A server runs outside the sandbox, and every branch shares it.

    Args:
        server: An `http(s)://` URL, or the command that starts a stdio server.
        name: Put before its tools' names. Without one they are as the server has them, unless
            another of the agent's tools has the same.
        env: For a command, which inherits only `PATH`, `HOME` and the like.
        cwd: The folder in which a command starts.
        headers: For a URL.
        auth: For a URL: "oauth" to sign in with a browser, or an object of `mcp.client.oauth`.
        only: The tools to offer; by default all.
        repeatable: True, or the tools that are harmless to run twice. By default none is.
        approve: True, or the tools that wait for a person, or a mapping of tool to a predicate
            on its arguments.
        timeout: Seconds after which a call counts as failed; 600 by default.
        version: Change it to keep a rerun from reusing earlier results.
        instructions: False to keep the server's own instructions from the model.
    """

    def __init__(
        self,
        server: Address,
        *,
        name: str = "",
        env: Mapping[str, str | Secret] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str | Secret] | None = None,
        auth: object = None,
        **options: Unpack[_ToolOptions],
    ) -> None:
        self._set_up([replace(Server.at(server, name, env, headers, cwd), auth=auth)], options)

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *servers: str, **options: Unpack[_ToolOptions]
    ) -> Self:
        """The servers of an `mcpServers` JSON file: those named, or else all that are enabled."""
        listed = {server.name: server for server in read_settings(path)}
        if unknown := [name for name in servers if name not in listed]:
            raise NotFound(
                f"{os.fspath(path)} has no enabled server {unknown[0]!r}. "
                f"It has: {', '.join(listed) or 'none'}."
            )
        self = cls.__new__(cls)
        self._set_up([listed[name] for name in sorted(set(servers) or listed)], options)
        return self

    def _set_up(self, servers: list[Server], options: _ToolOptions) -> None:
        if unknown := options.keys() - _ToolOptions.__optional_keys__:
            raise UsageError(f"MCP has no option {min(unknown)!r}.")
        self._links = [Link(server) for server in servers]
        self._version = options.get("version")
        self._passes_instructions = options.get("instructions", True)
        self._timeout = options.get("timeout", _TIMEOUT)
        if self._timeout is not None and not _is_positive(self._timeout):
            raise UsageError(f"timeout is a number of seconds above zero, not {self._timeout!r}.")
        only = options.get("only")
        self._choices = {
            "only": _choice("only", True if only is None else only),
            "repeatable": _choice("repeatable", options.get("repeatable", False)),
            "approve": _choice("approve", options.get("approve", False)),
        }
        self._listed: tuple[list[str], Blob] = [], Blob(b'{"servers":[]}')
        self._built: tuple[str, list[Responder]] = "", []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_built": ("", [])}

    def __repr__(self) -> str:
        return f"<MCP {', '.join(link.server.label for link in self._links)}>"

    async def _offer(self, scope: Scope) -> Sequence[Responder]:
        blob = await scope.child("mcp").enter(self._listing)
        key = f"{blob.id} {in_force.get().number}"
        built = self._built
        if built[0] != key:
            listings = msgspec.json.decode(blob.read(), type=dict[str, list[_Listing]])
            built = self._built = key, self._build(listings["servers"])
        return built[1]

    async def _listing(self, scope: Scope) -> Blob:
        async def ask() -> Blob:
            texts = await asyncio.gather(*(link.listing() for link in self._links))
            if self._listed[0] != texts:
                self._listed = texts, Blob(f'{{"servers":[{",".join(texts)}]}}'.encode())
            return self._listed[1]

        names = json.dumps([link.server.name for link in self._links])
        return await recorded_listing(scope, "tools", names, ask)

    def _build(self, listings: list[_Listing]) -> list[Responder]:
        tools: list[Responder] = []
        known: set[str] = set()
        for link, listing in zip(self._links, listings, strict=True):
            server = link.server
            if not in_force.get().mcp_gives_context:
                listing = _Listing(listing.server, listing.tools)
            guidance = _guidance(server, listing) if self._passes_instructions else ""
            for listed in [*listing.tools, *listing.resources]:
                is_for_resources = listed in listing.resources
                name = legal_name(server.name, listed.name)
                known |= {name, listed.name}
                chosen = partial(self._chosen, name, listed.name)
                if not (chosen("only") and server.offers(listed.name)):
                    continue
                policy = Policy(
                    repeatable=is_for_resources or bool(chosen("repeatable")),
                    approve=chosen("approve") or False,
                    timeout=self._timeout,
                    version=self._version,
                    guidance=guidance,
                    is_for_resources=is_for_resources,
                )
                tool = RemoteTool(name, listed, server.name or listing.server, link, policy)
                tools.append(ActionResponder(tool))
        # A misspelt name in `approve` would let a call through that was meant to wait.
        for option, given in self._choices.items():
            if not isinstance(given, bool) and (unknown := given.keys() - known):
                raise UsageError(
                    f"{option} names {min(unknown)!r}, but {self} has no such tool. "
                    f"It has: {', '.join(sorted(known)) or 'none'}."
                )
        return tools

    def _chosen(self, name: str, servers_name: str, option: str) -> Any:
        """An option's setting for one tool, which may be called as we or as its server do."""
        given = self._choices[option]
        return given if isinstance(given, bool) else given.get(name, given.get(servers_name))

    async def aclose(self) -> None:
        """The async form of `close`."""
        await asyncio.gather(*(link.close() for link in self._links))

    def close(self) -> None:
        """Disconnects, and ends the processes that it started. A later use connects again."""
        wait(self.aclose(), "mcp.aclose")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.aclose()


def _guidance(server: Server, listing: _Listing) -> str:
    text = listing.instructions.strip()
    name = server.name or listing.server
    source = f"The MCP server {name}" if name else "An MCP server"
    return text and f"{source} says this about its tools:\n{text}"


def _is_positive(seconds: Any) -> bool:
    return type(seconds) in (int, float) and seconds > 0


def _choice(option: str, given: Any) -> bool | dict[str, Any]:
    """All tools or none, or else a setting for each of some."""
    if isinstance(given, bool):
        return given
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        hint = ' For a predicate, give {"tool": predicate}.' if option == "approve" else ""
        raise UsageError(f"{option} takes the names of tools, not {given!r:.80}.{hint}")
    if not isinstance(names, Mapping):
        return dict.fromkeys(names, True)
    if option != "approve" and any(map(callable, names.values())):
        raise UsageError(f"{option} takes the names of tools. Only approve takes predicates.")
    return dict(names)
