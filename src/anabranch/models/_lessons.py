"""Learning from a refusal what the table of profiles did not know.

A refusal is prose, and often does not say which tool or file it means. So this module only
guesses, the smallest change first. The back end tries the guesses in turn, and keeps one only when
a reply has proved it right.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import msgspec

from anabranch._session.attachment import File
from anabranch._session.message import Message
from anabranch.models import _wire
from anabranch.models._pixels import longest_side
from anabranch.models._profiles import Profile
from anabranch.models._protocol import Request, ToolSpec
from anabranch.models._settings import EFFORTS

_T = TypeVar("_T")

_MOST_SUSPECTS = 6
_MANY_FILES = (20, 5)
"""Beyond 20 images Anthropic takes only small ones, and Bedrock takes five documents."""
_LARGE_FILE = 3_750_000
"""The lowest of the providers' limits, which is Bedrock's for an image."""
_SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")
_UNSUPPORTED = re.compile(
    r"unsupported|not support|n't support|only supported|unknown variant|deprecated|not enabled"
)
_ABOUT_LEVEL = re.compile(
    r"effort|thinking.?(level|budget|config|\.type)|budget 0|support thinking|think value"
    r"|parameter: 'reasoning"
)
_LISTED = re.compile(r"(?:supported (?:values|levels)|one of)\b(.*)")
_ABOUT_LIMIT = re.compile(r"max_?(completion_|output_?)?tokens|maximum tokens")
_HIGHEST = re.compile(r"(?:> |limit of |at most |equal to `?|\[1, )(\d{3,})")
_ABOUT_SCHEMA = re.compile(
    r"input_schema|schema for (function|tool)|function_?declarations|tools\W\d+.*(schema|param)"
    r"|(tool|function)\b.*\bschema|schema conversion|inputschema"
)
_VAGUE = re.compile(
    r"contains an invalid argument|malformed input request|improperly formed request"
    r"|provider returned error$"
)
_TOOL_NUMBER = re.compile(r".*(?:tools|declarations)[.\[](\d+)")
_MEDIA = {
    "image/": r"image|vision|multi.?modal",
    "application/pdf": r"pdf|document|(\b|_)file(\b|_)",
    "audio/": r"audio",
    "video/": r"video",
}
_ABOUT_FILES = re.compile("|".join([*_MEDIA.values(), r"media|mime|invalid message format"]))
_TOO_MANY = re.compile(r"too many|many-image|more than \d+ (documents|images)")
_MOST_PIXELS = re.compile(r"(\d{3,6}) ?(?:pixels|px)")
_ABOUT_ONE_FILE = re.compile(r"format|mime|media.type|file type|unsupported image|valid")


class Guess(NamedTuple):
    profile: Profile
    change: str
    """In words, for the log."""


def guesses(
    profile: Profile, request: Request, level: str | None, complaint: str, *, too_large: bool
) -> Iterator[Guess]:
    """Profiles under which the server may take the request. `level` is the one that was sent."""
    complaint = complaint.lower()
    if too_large:
        largest_last = sorted(_media(request), key=lambda file: len(file.data))
        yield from _without_files(profile, largest_last)
        return
    yield from _about_settings(profile, complaint)
    yield from _about_reasoning(profile, level, complaint)
    if _ABOUT_SCHEMA.search(complaint):
        yield from _about_tools(profile, request.tools, complaint)
    elif _ABOUT_FILES.search(complaint):
        yield from _about_files(profile, _media(request), complaint)
    elif _VAGUE.search(complaint.rstrip(".")):
        yield from _without_files(profile, _media(request))
        yield from _about_tools(profile, request.tools, complaint)


def last_resort(profile: Profile, request: Request, complaint: str) -> Guess | None:
    """Every file and every schema in words, if the complaint may be about one of them."""
    complaint = complaint.lower().rstrip(".")
    if not any(words.search(complaint) for words in (_ABOUT_SCHEMA, _ABOUT_FILES, _VAGUE)):
        return None
    files = profile.refused_files.union(_media(request))
    schemas = profile.refused_schemas.union(tool.name for tool in request.tools)
    barest = replace(profile, refused_files=files, refused_schemas=schemas)
    return Guess(barest, "only the names of files, and all schemas as descriptions")


def _about_settings(profile: Profile, complaint: str) -> Iterator[Guess]:
    if "in streaming mode" in complaint:
        yield Guess(replace(profile, streams=False), "no request for a stream")
    if re.search(r"prompt caching|cachepoint", complaint):
        yield Guess(replace(profile, cache_points=False), "no cache marks")
    if _ABOUT_LIMIT.search(complaint):
        if highest := _HIGHEST.search(complaint):
            most = int(highest[1])
            yield Guess(replace(profile, most_tokens=most), f"an output limit of {most:,} at most")
        elif profile.limit_field in complaint:
            is_old = profile.limit_field == "max_tokens"
            field = "max_completion_tokens" if is_old else "max_tokens"
            yield Guess(replace(profile, limit_field=field), f"its output limit as {field}")
    if _UNSUPPORTED.search(complaint) or "cannot both" in complaint:
        for name in reversed(_SAMPLING):
            if name in complaint or name.replace("_", "") in complaint:
                refused = profile.refused_settings | {name}
                yield Guess(replace(profile, refused_settings=refused), f"no {name}")


def _about_reasoning(profile: Profile, level: str | None, complaint: str) -> Iterator[Guess]:
    if "reasoning summar" in complaint or "reasoning.summary" in complaint:
        yield Guess(replace(profile, summaries=False), "no request for summaries of its reasoning")
    if "tools with reasoning_effort" in complaint:
        yield Guess(replace(profile, level_beside_tools="none"), "no reasoning beside tools")
        yield Guess(replace(profile, level_beside_tools="unset"), "no level beside tools")
        return
    if level is None:
        return
    if level == "none" and "between_tools" in complaint:
        yield Guess(replace(profile, thinking_off="between_tools"), "between_tools for none")
    names_the_form = re.search(r"adaptive|thinking.level is not supported", complaint)
    if names_the_form and level != "none":
        form = "a level" if profile.budgeted else "a budget"
        yield Guess(replace(profile, budgeted=not profile.budgeted), f"its reasoning as {form}")
    if names_the_form or _ABOUT_LEVEL.search(complaint):
        listed = _LISTED.search(complaint)
        named = set(re.findall(r"\w+", listed[1] if listed else "")) & set(EFFORTS)
        levels = tuple(other for other in named or profile.levels if other != level)
        fewer = replace(profile, levels=levels)
        yield Guess(fewer, f"the reasoning level {fewer.nearest(level)} for {level}")
        yield Guess(replace(profile, levels=()), "no reasoning level")


def _about_tools(profile: Profile, tools: Sequence[ToolSpec], complaint: str) -> Iterator[Guess]:
    names = [tool.name for tool in tools]
    suspects = [name for name in names if f"'{name.lower()}'" in complaint]
    if not suspects and (number := _TOOL_NUMBER.match(complaint)):
        suspects = names[int(number[1]) :][:1]
    for group in _groups(suspects or names):
        refused = profile.refused_schemas.union(group)
        change = f"the schema of {', '.join(group)} as a description"
        yield Guess(replace(profile, refused_schemas=refused), change)


def _about_files(profile: Profile, files: list[File], complaint: str) -> Iterator[Guess]:
    kinds = tuple(kind for kind, words in _MEDIA.items() if re.search(words, complaint))
    if _UNSUPPORTED.search(complaint) and not _ABOUT_ONE_FILE.search(complaint):
        for kind in kinds:
            yield Guess(replace(profile, unseen=profile.unseen | {kind}), f"no {kind} attachments")
    of_that_kind = [file for file in files if file.media_type.startswith(kinds)]
    files = of_that_kind or files
    if _TOO_MANY.search(complaint):
        for most in _MANY_FILES:
            if len(files) > most:
                yield _withholding(profile, files[:-most])
    if limit := _MOST_PIXELS.search(complaint):
        too_long = [file for file in files if longest_side(file.data) > int(limit[1])]
        if too_long:
            yield _withholding(profile, too_long)
    yield from _without_files(profile, files)


def _without_files(profile: Profile, files: list[File]) -> Iterator[Guess]:
    groups = _groups(files)
    groups[-1:-1] = [files[:-most] for most in _MANY_FILES if len(files) > most]
    if doubtful := list(filter(_is_doubtful, files)):
        groups = _groups(doubtful) + groups
    for group in dict.fromkeys(map(tuple, groups)):
        yield _withholding(profile, group)


def _withholding(profile: Profile, files: Sequence[File]) -> Guess:
    change = f"only the name of {', '.join(repr(file.name) for file in files)}"
    return Guess(replace(profile, refused_files=profile.refused_files.union(files)), change)


def _is_doubtful(file: File) -> bool:
    """Whether it is large, or not an image or a PDF that begins as its type says."""
    data = file.data
    return len(data) > _LARGE_FILE or File(data[:16]).media_type != file.media_type


def _groups(suspects: list[_T]) -> list[list[_T]]:
    """Each of the last few alone, and then all."""
    alone = [[suspect] for suspect in reversed(suspects[-_MOST_SUSPECTS:])]
    return [*alone, suspects] if len(suspects) > 1 else alone


def _media(request: Request) -> list[File]:
    files = (file for message in request.messages for file in message.files)
    return list(dict.fromkeys(file for file in files if _wire.kind_of(file) != "text"))


def fitted(request: Request, profile: Profile) -> Request:
    """The request with words in place of the schemas and files that the model does not take."""
    if profile.refused_schemas:
        refused = profile.refused_schemas
        tools = tuple(_described(t) if t.name in refused else t for t in request.tools)
        request = msgspec.structs.replace(request, tools=tools)
    if profile.unseen or profile.refused_files:
        messages = [_shown(m, profile) if m.files else m for m in request.messages]
        request = msgspec.structs.replace(request, messages=messages)
    return request


def _described(tool: ToolSpec) -> ToolSpec:
    """The tool with a schema that anyone takes. Its arguments are still checked by the real one."""
    schema = json.dumps(tool.parameters, ensure_ascii=False)
    description = f"{tool.description}\n\nIts arguments must match this JSON Schema: {schema}"
    return ToolSpec(tool.name, description, {"type": "object", "additionalProperties": True})


def _shown(message: Message, profile: Profile) -> Message:
    def is_withheld(file: File) -> bool:
        is_unseen = file.media_type.startswith(tuple(profile.unseen))
        return (is_unseen or file in profile.refused_files) and _wire.kind_of(file) != "text"

    notes = [_wire.as_text(file) for file in message.files if is_withheld(file)]
    if not notes:
        return message
    text = "\n\n".join(filter(None, [message.text, *notes]))
    files = tuple(file for file in message.files if not is_withheld(file))
    return msgspec.structs.replace(message, text=text, files=files, wire={})
