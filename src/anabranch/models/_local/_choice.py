"""A Selector's question, put so that a small model can answer it.

Asked for a reason and then a name, SmolLM2 picks the first option whatever the request. Made to
finish a sentence about the request's topic, it mostly picks the right one.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from anabranch.models._protocol import Request
from anabranch.models._selection import NONE, choices

if TYPE_CHECKING:
    from anabranch.models._local._engine import LocalEngine

_TOPIC = "The topic of this request is"


def _answer(name: str) -> str:
    reason = "It has been answered." if name == NONE else f"{_TOPIC} {name}."
    return json.dumps({"reason": reason, "choice": name}, ensure_ascii=False)


def _reply(author: str, text: str) -> tuple[str, str]:
    return "user", f'<message from="{author}">\n{text}\n</message>'


_STOPPING = [
    ("user", "My tooth hurts."),
    ("assistant", _answer("dentist")),
    _reply("dentist", "Come in at nine."),
    ("assistant", _answer(NONE)),
    ("user", "Will it rain tomorrow?"),
    _reply("weather", "No, it will be sunny."),
    ("assistant", _answer(NONE)),
    ("user", "Book me a flight."),
    _reply("travel", "Where would you like to go?"),
    ("assistant", _answer(NONE)),
]


def options(request: Request) -> list[str]:
    """The names that the model may choose, or none if this is not a Selector's request."""
    names = [] if request.tools else choices(request.output)
    # The model cannot tell whether work is finished, so it may stop only once some has been done.
    worked = request.messages[-1].text.startswith(("<message ", "<tool_", "<summary "))
    return [name for name in names if name != NONE or worked]


def is_closed(request: Request) -> bool:
    """Whether the answer is one of a few named values, as for a `Literal` or an `Enum`."""
    schema = request.output or {}
    fields = list(schema.get("properties", {}).values())
    if request.tools or len(fields) != 1:
        return False
    defined = schema.get("$defs", {}).get(fields[0].get("$ref", "").rpartition("/")[2])
    return "enum" in (defined or fields[0])


def preamble(request: Request) -> list[tuple[str, str]]:
    """The turns before the conversation. They show how to stop, where the model may."""
    # The grammar enforces the schema, and reading it only draws the model to the first option.
    schema = msgspec.json.encode(request.output).decode()
    kept = [part for part in request.instructions.split("\n\n") if schema not in part]
    examples = _STOPPING if NONE in options(request) else []
    return [("system", "\n\n".join(kept)), *examples]


def grammar(
    request: Request, prompt: list[int], engine: LocalEngine, cancelled: Callable[[], bool]
) -> tuple[str, int]:
    """A Lark grammar of the replies worth considering, and how much of the prompt was cached."""
    from anabranch.models._local._draft import PromptJob

    names = options(request)
    vocabulary = engine.vocabulary
    opening = vocabulary.encode(f'{{"reason": "{_TOPIC}')
    cached = len(prompt)
    fits = len(prompt) + len(opening) < engine.network.context
    if fits and NONE not in names:
        # The model favours some names whatever is asked. So a name counts by how much likelier
        # this request makes it than an empty one does.
        empty = vocabulary.prompt([*preamble(request), ("user", "N/A")])
        before = PromptJob(empty + opening, cancelled)
        after = PromptJob(prompt + opening, cancelled)
        engine.run(before)
        engine.run(after)
        if hasattr(before, "logits") and hasattr(after, "logits"):  # else the reply will fail too
            gain = after.logits - before.logits
            cached = min(before.cached, after.cached)
            scores = {name: gain[vocabulary.encode(f" {name}")[0]] for name in names}
            # Names that begin with the same token tie, and decoding settles between them.
            names = [name for name in names if scores[name] == max(scores.values())]
    replies = [json.dumps(_answer(name), ensure_ascii=False) for name in names]
    return "start: " + " | ".join(replies), cached
