"""A Selector's question, put so that a small model can answer it.

Asked for a reason and then a name, SmolLM2 picks the first option whatever the request. Made to
finish a sentence about the request's topic, it mostly picks the right one.
"""

from __future__ import annotations

import json

from anabranch.models.protocol import Request

_TITLE, _STOP = "Selection", "none"


def _answer(name: str) -> str:
    reason = "It has been answered." if name == _STOP else f"The topic of this request is {name}."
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


def answers(request: Request) -> list[str]:
    """Every reply that the model may give, or none if this is not a Selector's request."""
    schema = request.output or {}
    if request.tools or schema.get("title") != _TITLE:
        return []
    names = schema["properties"].get("choice", {}).get("enum", ())
    # The model cannot tell whether work is finished, so it may stop only once some has been done.
    worked = request.messages[-1].text.startswith(("<message ", "<tool_", "<summary "))
    return [_answer(name) for name in names if name != _STOP or worked]


def preamble(request: Request) -> list[tuple[str, str]]:
    """The turns before the conversation. They show how to stop, where the model may."""
    # The grammar enforces the schema, and reading it only draws the model to the first option.
    kept = [part for part in request.instructions.split("\n\n") if f'"{_TITLE}"' not in part]
    examples = _STOPPING if _answer(_STOP) in answers(request) else []
    return [("system", "\n\n".join(kept)), *examples]
