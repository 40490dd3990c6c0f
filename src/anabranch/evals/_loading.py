"""Cases from a file, as a spreadsheet or a script saved it.

The caller names the input's column, so nothing need be guessed: the header is the first row that
has that name, and the separator is the one under which some row does.
"""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

from anabranch._session.session import Session
from anabranch._text import brief, folded
from anabranch._text_input import MAX_BYTES, read_file
from anabranch.errors import UsageError
from anabranch.evals._case import Case, as_text

MAX_CASES = 500_000
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_SEPARATORS = ",;\t|"
_ROWS_ABOVE_A_HEADER = 50
_OPTIONAL = ("name", "files", "approve", "answers")
_LIKE_JSON = re.compile(r"\s*+\[?\s*+{")
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")


class _Item(NamedTuple):
    """One row or object, with the line that it starts on."""

    line: int
    fields: list[tuple[str, Any]]


def load_cases(
    path: str | os.PathLike[str],
    *,
    input: str | Sequence[str] = "input",
    expected: str | None = "expected",
) -> list[Case]:
    """The cases in a CSV file, a JSON Lines file or a JSON array.

    A case also takes `name` and `files` from columns of those names, and from JSON `approve` and
    `answers`. `files` is a folder, relative to the file.

    Args:
        path: A file in UTF-8, or in UTF-16 as spreadsheets save it.
        input: The column or key that holds the input. In JSON that may be a list of messages.
            Given several, the input has a line for each, such as `Amount: 12.50`.
        expected: The one that holds what is expected; None if there is none. An empty cell
            gives None.
    """
    name = os.fspath(path)
    if name.lower().endswith(SPREADSHEETS):
        raise UsageError(f"{name} is a spreadsheet's own format. Save it as CSV in UTF-8.")
    inputs: list[Any] = list(input) if isinstance(input, list | tuple) and input else [input]
    if not all(isinstance(one, str) for one in inputs) or not isinstance(expected, str | None):
        raise UsageError('input and expected are the names of columns, such as input="question".')
    text = read_file(path)
    is_json = name.lower().endswith((".jsonl", ".ndjson", ".json")) or _LIKE_JSON.match(text)
    unread = _objects(name, text) if is_json else _rows(name, text, inputs[0])
    items = list(islice(unread, MAX_CASES + 1))
    if len(items) > MAX_CASES:
        raise UsageError(f"{name} has over {MAX_CASES:,} cases. Split it.")
    if not items:
        raise UsageError(f"{name} has no cases.")
    keys = {key: None for item in items for key, _ in item.fields}
    known = {folded(key) for key in (*inputs, *_OPTIONAL)}
    if expected == "expected" and all(folded(key) in known for key in keys):
        expected = None  # no other column could be meant
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(name)))
    cases = []
    named: dict[str, Case] = {}
    for item in items:
        try:
            cases.append(_case(item, inputs, expected, folder))
            _claim_name(cases[-1], named)
        except UsageError as error:
            raise UsageError(f"{name}, line {item.line}: {error}") from None
    return cases


def _case(item: _Item, inputs: list[str], expected: str | None, folder: str) -> Case:
    given = _input(item, inputs)
    wanted = None if expected is None else _required(item, expected, "expected")
    taken = {*map(folded, inputs), folded(expected or "")}
    rest = {key: found[0] for key in _OPTIONAL if key not in taken and (found := _all(item, key))}
    rest = {key: value for key, value in rest.items() if value not in (None, "")}
    if "name" in rest:
        rest["name"] = str(rest["name"])
    if isinstance(rest.get("files"), str):
        rest["files"] = os.path.join(folder, os.path.expanduser(rest["files"]))
        if not os.path.isdir(rest["files"]):
            raise UsageError(f"'files' names a folder, and there is none at {rest['files']}.")
    if isinstance(given, list) and given and all(isinstance(one, dict) for one in given):
        return Case(Session.from_messages(given), wanted, **rest)
    return Case(as_text(given), wanted, **rest)


def _input(item: _Item, columns: list[str]) -> Any:
    values = {column: _required(item, column, "input") for column in columns}
    filled = {key: one for key, one in values.items() if one is not None and as_text(one).strip()}
    if not filled:
        raise UsageError(f"{columns[0]!r} is empty. Fill it in, or remove the row.")
    if len(values) == 1:
        return filled[columns[0]]
    return "\n".join(f"{column}: {as_text(value)}" for column, value in filled.items())


def _claim_name(case: Case, named: dict[str, Case]) -> None:
    """A column of people's names would have reports pair cases that have nothing in common."""
    if case.name is not None and named.setdefault(case.name, case).input != case.input:
        raise UsageError(
            f"{brief(case.name, 40)!r} is already the name of a case with another input. Reports "
            "pair cases by the column 'name', so give each its own, or rename that column."
        )


def _all(item: _Item, wanted: str) -> list[Any]:
    """The values under this very name, or else under other spellings of it."""
    exact = [value for key, value in item.fields if key == wanted]
    return exact or [value for key, value in item.fields if _is_named(key, wanted)]


def _is_named(key: str, wanted: str) -> bool:
    return (folded(key) or key) == (folded(wanted) or wanted)


def _required(item: _Item, wanted: str, option: str) -> Any:
    values = _all(item, wanted)
    if len(values) > 1:
        raise UsageError(f"There are two columns named {wanted!r}. Rename one.")
    if not values:
        raise _missing(wanted, option, [key for key, _ in item.fields])
    return values[0]


def _missing(wanted: str, option: str, names: Sequence[str]) -> UsageError:
    has = ", ".join(repr(brief(name, 40)) for name in names[:20] if name)
    none = ", or None if there is none" if option == "expected" else ""
    return UsageError(
        f"There is no {wanted!r}, only: {has}. Name the one to read with {option}= or "
        f"--{option}{none}."
    )


def _objects(name: str, text: str) -> Iterator[_Item]:
    """One after another, however they are spread over lines, and with or without an array."""
    decoder = json.JSONDecoder()
    body = text.rstrip()
    at = len(body) - len(body.lstrip())
    if body.startswith("[", at) and body.endswith("]"):
        at += 1
        body = body[:-1]
    line = 1
    counted = 0
    while (gap := _BETWEEN_OBJECTS.match(body, at)) and gap.end() < len(body):
        line += body.count("\n", counted, gap.end())
        counted = gap.end()
        try:
            value, at = decoder.raw_decode(body, gap.end())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name}, line {line}: this is not JSON. {error}.") from None
        if not isinstance(value, dict):
            raise UsageError(f'{name}, line {line}: a case is an object, as in {{"input": "..."}}.')
        yield _Item(line, list(value.items()))


def _rows(name: str, text: str, input: str) -> Iterator[_Item]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    found = [one for mark in _SEPARATORS if (one := _header(text, mark, input))]
    if not found:
        if text.strip():
            raise UsageError(f"{name}: {_missing(input, 'input', _likely_header(text))}")
        return
    separator, header_line, header = max(found, key=lambda one: len(one[2]))
    names = list(map(folded, header))
    is_read = [one not in _OPTIONAL[2:] for one in names]
    has_columns = sum(map(bool, header)) > 1
    for line, cells in _numbered(name, text, separator, header_line):
        is_the_header_again = len(cells) == len(names) and list(map(folded, cells)) == names
        if not any(cells) or is_the_header_again:
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"{name}, line {line}: there are {len(cells)} cells under {len(header)} columns. "
                f"Put quotes around any text that has {separator!r} in it."
            )
        if len(cells) == 1 and has_columns:
            raise UsageError(
                f"{name}, line {line}: {brief(cells[0], 40)!r} has no {separator!r}, so it is not "
                "a row of the table. Complete it, or remove it."
            )
        fields = zip(header, (cell or None for cell in cells), strict=False)
        yield _Item(line, list(compress(fields, is_read)))


def _header(text: str, separator: str, input: str) -> tuple[str, int, list[str]] | None:
    """The line that it ends on, and its names. A title may be that same word, alone."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    found = []
    for row in islice(reader, _ROWS_ABOVE_A_HEADER):
        cells = [cell.strip() for cell in row]
        if any(_is_named(cell, input) for cell in cells):
            found.append((separator, reader.line_num, cells))
    return next((one for one in found if sum(map(bool, one[2])) > 1), found[0] if found else None)


def _likely_header(text: str) -> list[str]:
    """Only for a message: the first line that has a separator."""
    lines = [line for line in text.split("\n", _ROWS_ABOVE_A_HEADER)[:-1] if line.strip()] or [text]
    rows = ([cell.strip(' "') for cell in re.split(f"[{_SEPARATORS}]", line)] for line in lines)
    return next((row for row in rows if sum(map(bool, row)) > 1), lines[:1])


def _numbered(name: str, text: str, separator: str, after: int) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text)
    end = sum(map(len, islice(lines, after)))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    well_quoted = _well_quoted_row(separator)
    line = after + 1
    for row in reader:
        start = end
        end = lines.tell()
        # A stray quote swallows the rows below it, or drops out of the text.
        if row and not well_quoted.fullmatch(text, start, end):
            raise UsageError(
                f"{name}, line {line}: a cell starts with a quote and does not end with one. "
                'Put quotes around the whole cell, and write each quote inside it as "".'
            )
        if row:
            yield line, [cell.strip() for cell in row]
        line = after + reader.line_num + 1


def _well_quoted_row(separator: str) -> re.Pattern[str]:
    mark = re.escape(separator)
    cell = f' *+(?:"(?>[^"]|"")*+" *+|(?!")[^{mark}\\n]*+)'
    return re.compile(f"{cell}(?>{mark}{cell})*+\\s*")
