"""A Selector's question, put so that a small model can answer it.

Asked for a reason and then a name, SmolLM2 picks the first option whatever the request. Made to
finish a sentence about the request's topic, it mostly picks the right one.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from anabranch.models._protocol import Request

if TYPE_CHECKING:
    from anabranch.models._local._engine import Engine

_TITLE, _STOP = "Selection", "none"
_TOPIC = "The topic of this request is"


def _answer(name: str) -> str:
    reason = "It has been answered." if name == _STOP else f"{_TOPIC} {name}."
    return json.dumps({"reason": reason, "choice": name}, ensure_ascii=False)


def _reply(author: str, text: str) -> tuple[str, str]:
    return "user", f'<message from="{author}">\n{text}\n</message>'


_STOPPING = [
    ("user", "My tooth hurts."),
    ("assistant", _answer("dentist")),
    _reply("dentist", "Come in at nine."),
    ("assistant", _answer(_STOP)),
    ("user", "Will it rain tomorrow?"),
    _reply("weather", "No, it will be sunny."),
    ("assistant", _answer(_STOP)),
    ("user", "Book me a flight."),
    _reply("travel", "Where would you like to go?"),
    ("assistant", _answer(_STOP)),
]


def options(request: Request) -> list[str]:
    """The names that the model may choose, or none if this is not a Selector's request."""
    schema = request.output or {}
    if request.tools or schema.get("title") != _TITLE:
        return []
    names = schema["properties"].get("choice", {}).get("enum", ())
    # The model cannot tell whether work is finished, so it may stop only once some has been done.
    worked = request.messages[-1].text.startswith(("<message ", "<tool_", "<summary "))
    return [name for name in names if name != _STOP or worked]


def preamble(request: Request) -> list[tuple[str, str]]:
    """The turns before the conversation. They show how to stop, where the model may."""
    # The grammar enforces the schema, and reading it only draws the model to the first option.
    kept = [part for part in request.instructions.split("\n\n") if f'"{_TITLE}"' not in part]
    examples = _STOPPING if _STOP in options(request) else []
    return [("system", "\n\n".join(kept)), *examples]


def grammar(
    request: Request, prompt: list[int], engine: Engine, left: Callable[[], bool]
) -> tuple[str, int]:
    """A Lark grammar of the replies worth considering, and how much of the prompt was cached."""
    from anabranch.models._local._draft import Job

    names, vocabulary = options(request), engine.vocabulary
    opening, cached = vocabulary.encode(f'{{"reason": "{_TOPIC}'), len(prompt)
    if _STOP not in names and len(prompt) + len(opening) < engine.network.context:
        # The model favours some names whatever is asked. So a name counts by how much likelier
        # this request makes it than an empty one does.
        empty = vocabulary.prompt([*preamble(request), ("user", "N/A")])
        jobs = before, after = Job(empty + opening, left), Job(prompt + opening, left)
        for job in jobs:
            engine.run(job)
        if all(hasattr(job, "logits") for job in jobs):  # else the reply will fail in its turn
            gain, cached = after.logits - before.logits, min(before.cached, after.cached)
            scores = {name: gain[vocabulary.encode(f" {name}")[0]] for name in names}
            # Names that begin with the same token tie, and decoding settles between them.
            names = [name for name in names if scores[name] == max(scores.values())]
    replies = [json.dumps(_answer(name), ensure_ascii=False) for name in names]
    return "start: " + " | ".join(replies), cached
