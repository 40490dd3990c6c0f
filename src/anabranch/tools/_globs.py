"""Globs as models write them for ripgrep and the shell: `{src,tests}/**/*.py, !tests/data/`.

A glob that matches nothing looks like an honest answer, so what is not understood is refused.
"""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from anabranch.errors import ToolError
from anabranch.sandboxes._protocol import ROOT

_MAX_LENGTH = 1_000
_MAX_PATTERNS = 256
_TOKEN = re.compile(r"\\.|\[[!^]?\]?[^\]]*\]|\s+(?=!)|.", re.DOTALL)
_ESCAPABLE = "*?[]{}(),|$ "


class Glob:
    """With `loose`, a `*` also matches `/`, which is what programs have been promised."""

    def __init__(self, text: str, *, loose: bool) -> None:
        self._text = text
        self._loose = loose
        self._wanted: list[str] = []
        self._unwanted: list[str] = []
        try:
            self._parse()
        except ValueError as error:
            raise ToolError(
                f"The glob {text[:200]!r} cannot be understood: {error}. A glob is like *.py, "
                "{src,tests}/**/*.py or !tests/**, with commas between several. To match "
                "punctuation, put a backslash before it."
            ) from None

    def _parse(self) -> None:
        if len(self._text) > _MAX_LENGTH:
            raise ValueError(f"it is over {_MAX_LENGTH:,} characters long")
        for part in _split(_tokens(self._text)):
            tokens = _stripped(part)
            if tokens[:1] == ["!"]:
                self._unwanted += map(_relative, _expand(tokens[1:]))
            elif tokens:
                self._wanted += map(_relative, _expand(tokens))
        if "" in self._wanted + self._unwanted:
            raise ValueError("a pattern in it is empty")
        if self._wanted and not self._unwanted:
            # Names have commas, braces and brackets of their own: `{{name}}/*`, `app/[id]/*`.
            self._wanted.append(_relative(self._text).replace("[", "[[]"))
        self._wanted = list(dict.fromkeys(self._wanted))

    def matches(self, path: str, folder: str) -> bool:
        """A pattern may match the whole path, its rest after `folder` or the file's name."""
        subjects = {path, path[len(folder) :]}
        if any(_covers(pattern, subject) for pattern in self._unwanted for subject in subjects):
            return False
        if not self._wanted:
            return True
        subjects.add(path.rpartition("/")[2])
        return any(self._fits(pattern, subject) for pattern in self._wanted for subject in subjects)

    def _fits(self, pattern: str, path: str) -> bool:
        if pattern.endswith("/"):
            return _covers(pattern, path)
        if self._loose and any(fnmatchcase(path, p) for p in (pattern, pattern.replace("**/", ""))):
            return True
        names = path.split("/")
        return len(names) in _reached(pattern, names)


def _covers(pattern: str, path: str) -> bool:
    """Whether it matches the file or a folder above it, as a line of `.gitignore` does."""
    names = path.split("/")
    if pattern.endswith("/"):
        names.pop()
    pattern = pattern.rstrip("/")
    return any(_reached(pattern if "/" in pattern else f"**/{pattern}", names))


def _reached(pattern: str, names: list[str]) -> set[int]:
    """How many of the first names the pattern can match, in each way that it can."""
    counts = {0}
    for part in pattern.split("/"):
        if not counts:
            break
        if part == "**":
            counts = set(range(min(counts), len(names) + 1))
            continue
        if part.startswith("**"):  # `**.py` is meant as `**/*.py`
            counts = set(range(min(counts), len(names)))
        counts = {at + 1 for at in counts if at < len(names) and fnmatchcase(names[at], part)}
    return counts


def _tokens(text: str) -> list[str]:
    """Characters and sets, as `fnmatch` spells them. An escaped character becomes a set."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token == "[":
            raise ValueError("a [ is not closed")
        is_extended = token == "(" and tokens[-1:] in (["@"], ["!"], ["+"], ["?"])
        if token == "|" or is_extended:
            raise ValueError("alternatives are written {a,b}")
        if token.startswith("\\"):
            if len(token) == 1 or token[1] not in _ESCAPABLE:
                raise ValueError("it is no regular expression, and folders are separated by /")
            token = f"[{token[1]}]"
        elif token.startswith("[^"):
            token = f"[!{token[2:]}"
        tokens.append(token)
    return tokens


def _split(tokens: list[str]) -> list[list[str]]:
    """The parts between the commas that no braces hold. A space before a `!` is one too."""
    parts: list[list[str]] = [[]]
    depth = 0
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        depth += (token == "{") - (token == "}")
        if depth < 0:
            raise ValueError("a } has no {")
        separates = token == "," or (token.isspace() and following == "!")
        if separates and depth == 0:
            parts.append([])
        else:
            parts[-1].append(token)
    if depth:
        raise ValueError("a { is not closed")
    return parts


def _stripped(tokens: list[str]) -> list[str]:
    kept = [index for index, token in enumerate(tokens) if not token.isspace()]
    return tokens[kept[0] : kept[-1] + 1] if kept else []


def _expand(tokens: list[str]) -> list[str]:
    """A pattern for each choice among the braces."""
    patterns: list[str] = []
    ahead = [tokens]
    while ahead:
        tokens = ahead.pop()
        if "}" not in tokens:
            patterns.append("".join(tokens))
            continue
        close = tokens.index("}")
        start = max(index for index in range(close) if tokens[index] == "{")
        for choice in map(_stripped, _split(tokens[start + 1 : close])):
            if choice[:1] == ["!"]:
                raise ValueError("a ! goes before a whole pattern, and not inside braces")
            ahead.append([*tokens[:start], *choice, *tokens[close + 1 :]])
        if len(patterns) + len(ahead) > _MAX_PATTERNS:
            raise ValueError(f"its braces give over {_MAX_PATTERNS} patterns")
    return patterns


def _relative(pattern: str) -> str:
    return pattern.removeprefix(f"{ROOT}/").removeprefix("./").removeprefix("/")
