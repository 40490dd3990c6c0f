"""The `memory` command: list, search and forget facts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from anabranch._cli.commands import Args, Commands
from anabranch._cli.output import indented, note, say, say_json
from anabranch._text import one_line
from anabranch.errors import NotFound, UsageError

if TYPE_CHECKING:
    from anabranch._flow.memory.memory import Memory
    from anabranch.memory import Fact

_OPERANDS = {"list": None, "search": "QUERY", "history": "FACT", "forget": "FACT"}


def register(commands: Commands) -> None:
    add = commands.add("memory", memory, "list, search and forget facts", run=False).add_argument
    add("action", nargs="?", choices=_OPERANDS, help="default: list")
    add("operand", metavar="QUERY|FACT", nargs="?", help="what to search for, or a fact's id")
    add("--scope", help="only this scope (default: each one)")
    add("--url", help="the memory's folder or URL (default: the store)")
    add("--embeddings", metavar="MODEL", help="as the memory was given; none for words only")
    add("-k", type=int, default=10, help="the most results from a scope (default: 10)")


def memory(args: Args) -> None:
    action = args.action or "list"
    wanted = _OPERANDS[action]
    if wanted and args.operand is None:
        raise UsageError(f"Say which: anabranch memory {action} {wanted}")
    if not wanted and args.operand is not None:
        raise UsageError("`memory list` takes no argument. To list one scope, give --scope.")
    memories = _memories(args, embeds=action == "search")
    missing = NotFound(f"There is no fact {args.operand!r}. `anabranch memory` lists their ids.")
    if action == "forget":
        scopes = [one.scope for one in memories if one.forget(args.operand)]
        if not scopes:
            raise missing
        if args.json:
            say_json([{"scope": scope, "id": args.operand} for scope in scopes])
        note(f"Forgot {args.operand}. Runs that recalled it still hold its text.")
        return
    found = [(one.scope, fact) for one in memories for fact in _facts(one, action, args.operand)]
    if action == "history" and not found:
        raise missing
    if args.json:
        say_json([{"scope": scope, **msgspec.structs.asdict(fact)} for scope, fact in found])
        return
    for scope, fact in found:
        origin = f"  from run {one_line(fact.run, 200)}" if fact.run else ""
        say(f"{fact.id}  {one_line(scope, 200)}{origin}\n{indented(fact.text)}")
    if not found:
        note("No facts were found.")


def _memories(args: Args, *, embeds: bool) -> list[Memory]:
    from anabranch._flow.memory.memory import Memory
    from anabranch.memory import open_memory
    from anabranch.stores._protocol import full_url

    url = full_url(args.store) if args.url is None else args.url
    embeddings = args.embeddings if embeds and args.embeddings != "none" else False
    scopes = open_memory(url, embeddings).scopes() if args.scope is None else [args.scope]
    return [Memory(url, scope=scope, embeddings=embeddings, k=args.k) for scope in scopes]


def _facts(memory: Memory, action: str, operand: str) -> list[Fact]:
    if action == "search":
        return memory.search(operand)
    return memory.history(operand) if action == "history" else memory.facts()
