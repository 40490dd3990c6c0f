"""Commands that settle what a paused run waits for: approve, reject and answer."""

from __future__ import annotations

import getpass
import json
from typing import Any, NoReturn

from anabranch._cli.commands import Args, Commands, spell
from anabranch._cli.output import note
from anabranch._cli.reports import say_report
from anabranch._run.run import Pending, Run, load_run
from anabranch._serve.users import SERVICE
from anabranch._text import count
from anabranch.errors import NotFound, UsageError

_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_ANY = set().union(*_TYPES.values())
_WORDS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


def register(commands: Commands) -> None:
    approved = commands.add("approve", approve, "let a pending call run, or run again")
    rejected = commands.add("reject", reject, "refuse a pending call")
    answered = commands.add("answer", answer, "answer a question, or supply an unknown result")
    for parser in (approved, rejected, answered):
        parser.add_argument("item", metavar="ITEM", nargs="?", help="which, if several are pending")
        parser.add_argument("--by", metavar="NAME", help="who decides (default: your user name)")
    for parser in (approved, rejected):
        parser.add_argument("--all", action="store_true", help="every call that awaits approval")
    approved.add_argument("--args", metavar="JSON", help="arguments to change")
    rejected.add_argument("--reason", default="", help="what the agent is told")
    answered.add_argument("value", metavar="VALUE", help="text, or JSON for a typed answer")


def approve(args: Args) -> None:
    changes = None if args.args is None else parse_arguments(args.args)
    if changes is not None and args.all:
        raise UsageError("--args changes one call. Name its ITEM instead of --all.")
    run = load_run(args.id, store=args.store)
    for item in _chosen(args, run, other="question"):
        run.approve(item.id, args=changes, by=args.by or user())
    _report(args, run)


def reject(args: Args) -> None:
    run = load_run(args.id, store=args.store)
    for item in _chosen(args, run, other="question"):
        run.reject(item.id, args.reason, by=args.by or user())
    _report(args, run)


def answer(args: Args) -> None:
    run = load_run(args.id, store=args.store)
    if args.item is None and any(item.id == args.value for item in run.pending):
        raise UsageError(f"{args.value} names a pending item. Give the answer after it.")
    (item,) = _chosen(args, run, other="approval")
    schema = item.schema if item.kind == "question" else None
    run.answer(item.id, parse_answer(args.value, schema), by=args.by or user())
    _report(args, run)


def _chosen(args: Args, run: Run[Any], *, other: str) -> list[Pending]:
    """The items meant. `other` is the kind that this command cannot settle."""
    pending = run.pending
    if not pending:
        way = f" To go on: {spell(args, 'resume', run.id)}" if run.status == "paused" else ""
        raise NotFound(f"Run {run.id} is {run.status}, and waits for nobody.{way}")
    if getattr(args, "all", False):
        if args.item is not None:
            raise UsageError("Give an ITEM or --all, not both.")
        # Never an unknown outcome: running a call twice takes a word about that very call.
        chosen = [item for item in pending if item.kind == "approval"]
    elif args.item is not None:
        chosen = [item for item in pending if item.id == args.item]
    else:
        fitting = [item for item in pending if item.kind != other] or pending
        chosen = fitting if len(fitting) == 1 else []
    if chosen:
        return chosen
    items = "".join(f"\n  {item.id}  {item.kind}  {item.tool or ''}".rstrip() for item in pending)
    raise UsageError(f"Name one of the items that run {run.id} waits for:{items}")


def _report(args: Args, run: Run[Any]) -> None:
    if args.json:
        say_report(run)
    if left := len(run.pending):
        note(f"Recorded, with {count(left, 'item')} left: {spell(args, 'show', run.id)}")
    elif (service := run.tags.get(SERVICE)) and run.id.startswith(f"{service}-"):
        note(f"Recorded. The service {service} goes on with it, now or when it next starts.")
    else:
        note(f"Recorded. To go on: {spell(args, 'resume', run.id)}")


def user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        changes = json.loads(text, parse_constant=_no_constant)
    except (ValueError, RecursionError):
        changes = None
    if not isinstance(changes, dict):
        raise UsageError(f'Arguments are a JSON object such as {{"to": "Ada"}}, not {text!r:.80}.')
    return changes


def _kinds(schema: dict[str, Any]) -> set[str]:
    """The JSON types that a schema may accept. The workflow makes the full check."""
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return set().union(*map(_kinds, options))
    kind = schema.get("type", _ANY)
    return {kind} if isinstance(kind, str) else set(kind)


def parse_answer(text: str, schema: dict[str, Any] | None) -> object:
    """What typed text means as a value of this schema: `42` is text where text is wanted."""
    kinds = _kinds(schema or {})
    readings: list[object] = [text]
    if kinds != {"string"}:
        try:
            readings.insert(0, json.loads(text, parse_constant=_no_constant))
        except (ValueError, RecursionError):
            if (word := text.strip().lower()) in _WORDS:
                readings.append(_WORDS[word])
    allowed = (schema or {}).get("enum")
    for value in readings:
        has_the_type = bool(_TYPES[type(value)] & kinds)
        is_allowed = allowed is None or value in allowed
        if has_the_type and is_allowed:
            return value
    wanted = f"one of {json.dumps(allowed)}" if allowed else f"JSON: {' or '.join(sorted(kinds))}"
    raise UsageError(f"{text!r:.80} is not an answer to this question, which takes {wanted}.")
