"""Questions to the person at the terminal."""

from __future__ import annotations

import sys
from typing import Any

from msgspec.structs import replace

from anabranch._cli.commands import Args
from anabranch._cli.output import note
from anabranch._cli.reports import what_is_asked
from anabranch._cli.settling import parse_answer, parse_arguments, user
from anabranch._run.run import Pending, Run
from anabranch._session.graph import Node
from anabranch._session.placement import Sandbox, settings_of
from anabranch._session.session import Session, node_of, session_of
from anabranch.errors import UsageError

_CHOICES = {
    "approval": ("Allow it? [y]es, [n]o, [e]dit, [l]ater: ", ("yes", "no", "edit", "later")),
    "unknown": (
        "Run it again? [y]es, [n]o, [s]upply its result, [l]ater: ",
        ("yes", "no", "supply", "later"),
    ),
}


def attended() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


def _read(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        print(file=sys.stderr)
        raise EOFError
    return line.strip()


def _choose(prompt: str, words: tuple[str, ...], default: str = "") -> str:
    while True:
        given = _read(prompt).lower() or default
        for word in words:
            if given in (word, word[0]):
                return word


def offer_unconfined(args: Args, session: Session) -> Session:
    """The Session, placed outside any sandbox if there is none here and the person says so."""
    if args.sandbox is not None or not attended():
        return session
    from anabranch import sandboxes

    if sandboxes.confinement_available():
        return session
    note(
        "Commands cannot be confined on this machine, so they will be refused. To confine them "
        "with Docker or Podman, start again with --sandbox docker:python:3.12 or another image. "
        "With --sandbox local:unconfined they can read, change and send all that you can."
    )
    try:
        if _choose("Use local:unconfined for this run? [y/N]: ", ("yes", "no"), "no") == "no":
            return session
    except EOFError:
        return session
    unconfined = Sandbox("local:unconfined", **settings_of(node_of(session).sandbox))
    placed = replace(node_of(session).step, sandbox=unconfined)
    return session_of(Node((), placed))


def settle_inline(run: Run[Any], postponed: set[str]) -> bool:
    """Asks about each pending item, and says whether the run has anything new to go on with."""
    if not attended():
        return False
    waiting = [item for item in run.pending if item.id not in postponed]
    for item in waiting:
        note(what_is_asked(item))
        # Somebody else may settle it meanwhile, in the viewer for one.
        while item in run.pending and item.id not in postponed:
            try:
                if not _settle(run, item):
                    postponed.add(item.id)
            except UsageError as error:
                note(str(error))
            except EOFError:
                postponed.update(other.id for other in run.pending)
    return any(item.id not in postponed for item in waiting)


def _settle(run: Run[Any], item: Pending) -> bool:
    if item.kind == "question":
        if text := _read("Answer (empty for later): "):
            run.answer(item.id, parse_answer(text, item.schema), by=user())
        return bool(text)
    match _choose(*_CHOICES[item.kind]):
        case "yes":
            run.approve(item.id, by=user())
        case "no":
            run.reject(item.id, _read("Reason, for the agent: "), by=user())
        case "edit":
            changes = parse_arguments(_read("Arguments to change, as a JSON object: "))
            run.approve(item.id, args=changes, by=user())
        case "supply":
            run.answer(item.id, parse_answer(_read("Its result: "), None), by=user())
        case _:
            return False
    return True
