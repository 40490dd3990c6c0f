"""The flags that make a run's input Session and its budget."""

from __future__ import annotations

import argparse
import math
import sys
from typing import Any

from msgspec.structs import replace

from anabranch import _text_input
from anabranch._cli import placing
from anabranch._cli.commands import Args
from anabranch._run.budget import Budget
from anabranch._session.chunk import turn
from anabranch._session.graph import Node
from anabranch._session.session import Session, node_of, session_of
from anabranch.errors import UsageError
from anabranch.models import Model
from anabranch.models._model import as_model, check_provider
from anabranch.stores._index import checked_tags


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", nargs="?", help="the first turn; - reads standard input")
    add("--prompt-file", metavar="FILE", help="read the prompt from this file")
    add_place_flags(parser)
    add("--id", dest="new_id", metavar="ID", help="a name for the new run")


def add_place_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--files", metavar="FOLDER", help="work on a copy of this folder")
    placing.add_flags(parser)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="for agents that name none, such as openai:gpt-5")
    parser.add_argument(
        "--budget",
        metavar="NAME=LIMIT",
        type=limit,
        action="append",
        help="limit tokens, requests, cost (US dollars) or seconds; none lifts a limit",
    )


def add_tag_flag(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--tag", metavar="NAME=VALUE", action="append", default=[], help=meaning)


def tags(args: Args) -> dict[str, str]:
    found: dict[str, str] = {}
    for tag in args.tag:
        name, equals, value = tag.partition("=")
        if not equals:
            raise UsageError(f"--tag is NAME=VALUE, such as user=ada, not {tag!r}.")
        if found.setdefault(name, value) != value:
            raise UsageError(f"--tag gives {name!r} two values, and a tag has one.")
    return checked_tags(found)


def gives_input(args: Args) -> bool:
    return {args.prompt, args.prompt_file, args.files} != {None} or placing.is_given(args)


def _prompt(args: Args) -> str | None:
    if args.prompt is not None and args.prompt_file is not None:
        raise UsageError("Give a PROMPT or --prompt-file, not both.")
    if "-" in (args.prompt, args.prompt_file):
        text = _text_input.read_stream(sys.stdin.buffer, "Standard input")
    elif args.prompt_file is not None:
        text = _text_input.read_file(args.prompt_file)
    elif (text := args.prompt) is None:
        return None
    if not text.strip():
        raise UsageError("The prompt is empty. Give some text, or leave the prompt out.")
    return text.rstrip().lstrip("\n")


def new_session(args: Args) -> Session:
    if args.files == "":  # an unset shell variable, which would mean the current folder
        raise UsageError("--files is empty. Name a folder; the current one is `.`.")
    sandbox = placing.sandbox(args)
    prompt = _prompt(args)
    parts = [] if prompt is None else [prompt]
    return Session(*parts, files=args.files, sandbox=sandbox)


def changed_session(args: Args, old: Session) -> Session:
    """An earlier input, with whatever the flags give in place of its own."""
    new = node_of(new_session(args)).step
    node = node_of(old)
    changes: dict[str, Any] = {}
    if new.chunks:
        if node.step.op not in ("root", "say"):
            raise UsageError("That run's input does not end in a prompt. Rerun it from Python.")
        attached = [file for chunk in node.step.chunks for file in chunk.files]
        author = node.step.chunks[0].author if node.step.chunks else "user"
        changes["chunks"] = (turn([new.chunks[0].text, *attached], author),)
    if args.files is not None:
        if old.parents or node.step.op != "root":
            raise UsageError("That run's input has a history, so its files cannot be swapped.")
        changes |= {"tree": new.tree, "base": new.base, "meta": new.meta}
    if placing.is_given(args):
        changes["sandbox"] = placing.sandbox(args, node.sandbox)
    return session_of(Node(node.parents, replace(node.step, **changes)))


def model(args: Args) -> Model | None:
    """The model given. A misspelt provider is refused here, before a run has recorded it."""
    if args.model is None:
        return None
    given = as_model(args.model)
    check_provider(given)
    return given


def limit(text: str) -> tuple[str, float | None]:
    """One `--budget NAME=LIMIT`."""
    name, _, value = text.partition("=")
    if name not in Budget.__struct_fields__:
        names = ", ".join(Budget.__struct_fields__)
        raise argparse.ArgumentTypeError(f"give NAME=LIMIT, where NAME is one of {names}")
    if value == "none":
        return name, None
    whole = name in ("tokens", "requests")
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    is_in_range = 0 <= number < 2**53
    is_of_its_kind = number.is_integer() or not whole
    if not (is_in_range and is_of_its_kind):
        kind = "a whole number" if whole else "a number"
        raise argparse.ArgumentTypeError(f"{name} is {kind}, zero or more, or none; not {value!r}")
    return name, int(number) if whole else number


def budget(args: Args, recorded: dict[str, Any] | None) -> Budget | None:
    """The limits given, laid over those that the run has: raising one must not lift the rest."""
    if not args.budget:
        return None
    limits = (recorded or {}) | dict(args.budget)
    return Budget(**limits)
