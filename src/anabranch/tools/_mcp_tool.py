"""One tool of an MCP server, as an action of the journal."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container, Mapping
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, NamedTuple

import msgspec

from anabranch._flow.tools.action import Action, Attempt
from anabranch._flow.tools.signature import arguments_json
from anabranch._objects import canonical
from anabranch._plugins import extra
from anabranch._run.record import fingerprint
from anabranch._session.values import Invalid
from anabranch.errors import ToolError
from anabranch.models import ToolSpec
from anabranch.tools._mcp_dialogue import Dialogue
from anabranch.tools._mcp_link import Link
from anabranch.tools._mcp_replies import Request


class ListedTool(NamedTuple):
    """A tool as its server describes it."""

    name: str
    description: str
    schema: dict[str, Any]


class Policy(NamedTuple):
    repeatable: bool
    approve: bool | Callable[..., bool]
    timeout: float | None
    version: str | int | None
    guidance: str
    is_for_resources: bool


def legal_name(*parts: str) -> str:
    """A name that every provider takes. One that is cut short keeps a digest of the whole."""
    whole = "_".join(filter(None, parts))
    name = whole if re.match("[A-Za-z_]", whole) else f"_{whole}"
    name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if len(name) <= 64 else f"{name[:55]}_{fingerprint(canonical(whole)).hex()[:8]}"


class RemoteTool(Action):
    def __init__(
        self, name: str, listed: ListedTool, server: str, link: Link, policy: Policy
    ) -> None:
        self._listed = listed
        self._server = server
        self._link = link
        self._policy = policy
        self.guidance = policy.guidance
        # A resume may find the server at another address; a rerun must not take it for the same.
        self.variant = fingerprint(json.dumps(link.server.identity))[:6]
        schema = fingerprint(json.dumps(listed.schema, sort_keys=True)).hex()
        super().__init__(
            name,
            source=f"MCP tool {listed.name}, schema {schema}",
            version=policy.version,
            repeatable=policy.repeatable,
            approve=policy.approve,
            timeout=policy.timeout,
        )

    @cached_property
    def spec(self) -> ToolSpec:
        schema = {key: value for key, value in self._listed.schema.items() if key != "$schema"}
        schema |= {"type": "object", "properties": schema.get("properties") or {}}
        return ToolSpec(self.name, self._listed.description, schema)

    def renamed(self, taken: Container[str]) -> RemoteTool:
        stem = self._server or "mcp"
        prefixes = chain([stem], (f"{stem}{number}" for number in count(2)))
        names = (legal_name(prefix, self._listed.name) for prefix in prefixes)
        name = next(name for name in names if name not in taken)
        return RemoteTool(name, self._listed, self._server, self._link, self._policy)

    def parse(self, given: str | Mapping[str, object]) -> dict[str, Any]:
        try:
            args = msgspec.json.decode(arguments_json(given)) if isinstance(given, str) else given
        except (msgspec.DecodeError, RecursionError) as error:
            raise Invalid(f"Invalid arguments: {error}") from None
        if not isinstance(args, Mapping):
            raise Invalid("Invalid arguments: give a JSON object.")
        if problems := _problems(self._listed.schema, args):
            raise Invalid(f"Invalid arguments: {'; '.join(problems)}")
        return dict(args)

    def check_answer(self, schema: dict[str, Any], text: str) -> None:
        if problems := _problems(schema, json.loads(text)):
            raise Invalid(f"That answer does not fit: {'; '.join(problems)}")

    async def execute(self, attempt: Attempt, args: dict[str, Any]) -> object:
        request = Request(self._listed.name, args, self._policy.is_for_resources)
        async with attempt.timed():
            result = await Dialogue(self._link, request, attempt).result()
        attempt.attached = result.files
        attempt.tools_changed = result.tools_changed
        if result.failed:
            raise ToolError(result.text or f"{self.name} failed, and gave no reason.")
        return result.text


def _problems(schema: dict[str, Any], args: object) -> list[str]:
    """Checked here so that neither a person nor a predicate is asked about a malformed call."""
    with extra("mcp", "MCP"):
        from jsonschema import Draft202012Validator, validators
        from referencing import Registry

    try:
        kind = validators.validator_for(schema, Draft202012Validator)
        # Patterns are in JavaScript's dialect. The empty registry fetches no remote $ref.
        lenient = validators.extend(kind, {"pattern": lambda *_: ()})  # type: ignore[no-untyped-call]
        errors = list(islice(lenient(schema, registry=Registry()).iter_errors(args), 10))
    except Exception:  # the schema itself is faulty, so the server must judge
        return []
    return [f"{'.'.join(map(str, e.path))}: {e.message[:300]}".removeprefix(": ") for e in errors]
