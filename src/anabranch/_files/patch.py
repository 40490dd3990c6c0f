"""The difference between two trees, as a patch in git's format."""

from __future__ import annotations

import re
import zlib
from base64 import b85encode
from collections.abc import Iterator
from hashlib import sha1

from anabranch._editions import in_force
from anabranch._files.entry import Entry, is_binary
from anabranch._files.git import MODES
from anabranch._files.limits import raw
from anabranch._files.lines import Hunk, diff, split
from anabranch._files.renames import renames_among
from anabranch._files.tree import Change, Tree

_CONTEXT = 3
_ID_DIGITS = 12
_LENGTHS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def patch(old: Tree, new: Tree) -> str:
    out: list[str] = []
    changes = sorted(new.changes(old), key=lambda change: raw(change[0]))
    renames = _renames(changes, old, new) if in_force.get().patches_show_renames else {}
    sources = {target: source for source, target in renames.items()}
    for path, before, after in changes:
        if path in renames:
            continue
        if source := sources.get(path):
            out += _file(path, old.get(source), after, source)
        elif before and after and (before.mode == "link") != (after.mode == "link"):
            # Git has no form for a change of type.
            out += *_file(path, before, None), *_file(path, None, after)
        elif _plain(before) != _plain(after):
            out += _file(path, before, after)
    return "".join(out)


def _renames(changes: list[Change], old: Tree, new: Tree) -> dict[str, str]:
    """As a deletion, a rename could not be applied to a file that has been edited since."""
    gone = {path for path, _, after in changes if after is None}
    renames = renames_among(changes, gone)
    # Git cannot apply a rename by which a link and a folder take each other's place.
    return {
        source: target
        for source, target in renames.items()
        if old.has_room_for(target) and new.has_room_for(source)
    }


def _plain(entry: Entry | None) -> Entry | None:
    return None if entry is None else entry.plain


def _quote(path: str) -> str:
    """A path as git shows it: in quotes, with escapes, if it could otherwise be misread."""
    if path.isprintable() and not re.search(r'["\\]| $', path):
        return path
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in raw(path))
    return f'"{"".join(escaped)}"'


def _file(path: str, before: Entry | None, after: Entry | None, source: str = "") -> Iterator[str]:
    """`source` is the path that it had before, if that is another."""
    old_name = _quote(f"a/{source or path}")
    new_name = _quote(f"b/{path}")
    yield f"diff --git {old_name} {new_name}\n"
    if before and after:
        if before.mode != after.mode:
            yield f"old mode {MODES[before.mode]}\nnew mode {MODES[after.mode]}\n"
    elif before:
        yield f"deleted file mode {MODES[before.mode]}\n"
    elif after:
        yield f"new file mode {MODES[after.mode]}\n"
    if source:
        yield f"rename from {_quote(source)}\nrename to {_quote(path)}\n"

    old = before.blob.read() if before else b""
    new = after.blob.read() if after else b""
    if old == new:
        return
    same_mode = f" {MODES[after.mode]}" if before and after and before.mode == after.mode else ""
    if not (_is_text(old) and _is_text(new)):
        yield f"index {_git_id(before)}..{_git_id(after)}{same_mode}\nGIT binary patch\n"
        yield from (*_literal(new), *_literal(old))
        return
    if in_force.get().patches_name_blobs:
        # By these, `git apply --3way` finds the file that the patch began from.
        yield f"index {_git_id(before)[:_ID_DIGITS]}..{_git_id(after)[:_ID_DIGITS]}{same_mode}\n"
    elif after and after.mode == "link" and same_mode:
        yield f"index {_git_id(before)}..{_git_id(after)}{same_mode}\n"
    tab = "\t" if " " in source + path else ""  # git ends a name that has spaces with one
    yield f"--- {old_name}{tab}\n" if before else "--- /dev/null\n"
    yield f"+++ {new_name}{tab}\n" if after else "+++ /dev/null\n"
    yield from _hunks(split(old), split(new))


def _is_text(data: bytes) -> bool:
    # A patch is a str, so a file in another encoding can only travel intact as binary.
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return not is_binary(data)


def _git_id(entry: Entry | None) -> str:
    if entry is None:
        return "0" * 40
    data = entry.blob.read()
    return sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def _literal(data: bytes) -> Iterator[str]:
    """Binary content: compressed, in base 85, each line led by a letter that gives its length."""
    yield f"literal {len(data)}\n"
    packed = zlib.compress(data)
    for at in range(0, len(packed), len(_LENGTHS)):
        piece = packed[at : at + len(_LENGTHS)]
        yield f"{_LENGTHS[len(piece) - 1]}{b85encode(piece, pad=True).decode()}\n"
    yield "\n"


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[str]:
    groups: list[list[Hunk]] = []
    for hunk in diff(old, new):
        if groups and hunk.start - groups[-1][-1].end <= 2 * _CONTEXT:
            groups[-1].append(hunk)
        else:
            groups.append([hunk])
    for group in groups:
        first = group[0]
        last = group[-1]
        lead = min(_CONTEXT, first.start)
        trail = min(_CONTEXT, len(old) - last.end)
        old_span = _span(first.start - lead, last.end + trail)
        new_span = _span(first.new_start - lead, last.new_end + trail)
        yield f"@@ -{old_span} +{new_span} @@\n"
        at = first.start - lead
        for hunk in group:
            yield from _signed(" ", old[at : hunk.start])
            yield from _signed("-", old[hunk.start : hunk.end])
            yield from _signed("+", new[hunk.new_start : hunk.new_end])
            at = hunk.end
        yield from _signed(" ", old[at : at + trail])


def _span(start: int, end: int) -> str:
    """Lines count from 1. An empty span is named by the line before it."""
    length = end - start
    if length == 0:
        return f"{start},0"
    if length == 1:
        return str(start + 1)
    return f"{start + 1},{length}"


def _signed(sign: str, lines: list[bytes]) -> Iterator[str]:
    for line in lines:
        yield sign + line.decode()
        if not line.endswith(b"\n"):
            yield "\n\\ No newline at end of file\n"
