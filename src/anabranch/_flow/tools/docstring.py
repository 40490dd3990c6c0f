"""A tool's docstring, divided between its description and the notes on its arguments.

Parsers of docstrings keep the sections that they know and drop the rest. So this works the other
way round: it moves out each entry that is about an argument, and every other line stays.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

from anabranch._flow import identity

_HEADING = re.compile(
    r"\s*((keyword|other) )?(args|arguments|params|parameters):?\s*", re.IGNORECASE
)
_RULE = re.compile(r"\s*-{3,}\s*")
_SPHINX = re.compile(
    r"\s*[:@](param|parameter|arg|argument|key|keyword) +((?P<type>[^:]+) )?(?P<name>\w+) *:"
    r"(?P<note>.*)"
)
_GOOGLE = re.compile(r"\s*([-*] )?`?(?P<name>\w+)`? *(\((?P<type>.*?)\))? *:(?P<note>.*)")
_NUMPY = re.compile(r"\s*(?P<name>\w+) *(:(?P<type>.*))?(?P<note>)")
_ONLY_A_TYPE = re.compile(r"[A-Za-z_.]*(\[.*\])?( \| \w+)*(, optional)?")


class Docstring(NamedTuple):
    description: str
    notes: dict[str, str]


def read(function: Callable[..., Any], arguments: Container[str]) -> Docstring:
    lines = _text_of(function).splitlines()
    kept: list[str] = []
    notes: dict[str, str] = {}
    style = _SPHINX
    heading: list[str] = []  # held back until something under it stays
    depth = 0
    at = 0
    while at < len(lines):
        line = lines[at]
        is_underlined = at + 1 < len(lines) and bool(_RULE.fullmatch(lines[at + 1]))
        if _HEADING.fullmatch(line):
            style = _NUMPY if is_underlined else _GOOGLE
            heading = lines[at : at + 1 + is_underlined]
            depth = _indent(line)
            at += len(heading)
            continue
        entry = None if is_underlined else style.fullmatch(line)
        if entry and entry["name"] in arguments and entry["name"] not in notes:
            end = _end_of_entry(lines, at)
            notes[entry["name"]] = _note(entry, lines[at + 1 : end])
            at = end
            continue
        if line.strip():
            has_left_the_indent = style is _GOOGLE and _indent(line) <= depth
            if is_underlined or has_left_the_indent:
                style = _SPHINX
            else:
                kept += heading
            heading = []
        kept.append(line)
        at += 1
    text = "\n".join(kept)
    return Docstring(re.sub(r"\n{3,}", "\n\n", text).strip() if notes else "\n".join(lines), notes)


def read_as_edition_1(function: Callable[..., Any]) -> Docstring:
    """Where there are notes, whatever follows them is left out."""
    import docstring_parser

    text = inspect.getdoc(identity.underlying(function)) or ""
    if "\n" not in text:
        return Docstring(text, {})
    parsed = docstring_parser.parse(text)
    notes = {parameter.arg_name: parameter.description or "" for parameter in parsed.params}
    if not notes:
        return Docstring(text, {})
    return Docstring((parsed.description or "").strip(), notes)


def _text_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial) and "__doc__" not in vars(function):
        function = function.func
    if inspect.isroutine(function):
        return inspect.getdoc(function) or inspect.getdoc(identity.underlying(function)) or ""
    # An object that is called: its own text or its class's, and then that of its `__call__`.
    texts = [function.__doc__]
    if (function.__doc__ or "").startswith(f"{type(function).__name__}("):
        texts = []  # `dataclass` wrote it, with the defaults of the fields
    if inspect.isfunction(type(function).__call__):
        texts.append(type(function).__call__.__doc__)
    return "\n\n".join(inspect.cleandoc(text) for text in texts if text)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _end_of_entry(lines: list[str], start: int) -> int:
    """An entry goes on for as long as lines are indented further than its first."""
    end = start + 1
    for at in range(start + 1, len(lines)):
        if not lines[at].strip():
            continue
        if _indent(lines[at]) <= _indent(lines[start]):
            break
        end = at + 1
    return end


def _note(entry: re.Match[str], more: list[str]) -> str:
    note = inspect.cleandoc("\n".join([entry["note"], *more])).strip()
    kind = (entry["type"] or "").strip()
    # The schema gives the type, but not what else may stand there, such as a unit or a range.
    return note if _ONLY_A_TYPE.fullmatch(kind) else f"({kind}) {note}".strip()
