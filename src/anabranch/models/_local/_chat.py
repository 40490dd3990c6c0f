"""How a request reads to a small model, and the grammar that its reply must follow."""

from __future__ import annotations

import json
from typing import Any

from anabranch._session.attachment import is_marked_as_text, text_of
from anabranch._session.message import Message, ToolCall
from anabranch.errors import ModelError
from anabranch.models._local import _choice
from anabranch.models._local._marks import CALL, END_CALL
from anabranch.models._protocol import Request

_JSON_STYLE = {
    "whitespace_flexible": False,  # or the model can fill its reply with blanks
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,  # the caller validates whatever the grammar cannot express
}


def _call(name: str, arguments: str) -> str:
    return f'{CALL}{{"name": {json.dumps(name)}, "arguments": {arguments}}}{END_CALL}'


def _result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


# A model this small learns the format from examples, and hardly at all from a description.
_EXAMPLES = [
    ("user", "What time is it in Oslo?"),
    ("assistant", _call("get_time", '{"city": "Oslo"}')),
    ("user", _result("14:05")),
    ("assistant", "It is 14:05 in Oslo."),
    ("user", "Book a table for 4 people at Luigi's."),
    ("assistant", _call("book_table", '{"restaurant": "Luigi\'s", "people": 4}')),
    ("user", _result("Booked, number 218")),
    ("assistant", "The table is booked. Its number is 218."),
]


def turns(request: Request) -> list[tuple[str, str]]:
    """The request as (role, text) pairs."""
    if _choice.options(request):
        return [*_choice.preamble(request), *map(_turn, request.messages)]
    system = request.instructions or "You are a helpful assistant."
    if request.tools:
        listed = "\n".join(
            json.dumps(
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
                ensure_ascii=False,
            )
            for tool in request.tools
        )
        system += f"\n\nYou can call these tools:\n{listed}"
    examples = _EXAMPLES if request.tools else []
    return [("system", system), *examples, *map(_turn, request.messages)]


def _turn(message: Message) -> tuple[str, str]:
    if message.role == "tool":
        return "user", _result(message.text)
    parts = [message.text, *(_call(call.name, call.arguments) for call in message.calls)]
    for file in message.files:
        is_text = file.media_type.startswith("text/") or file.media_type == "application/json"
        if not (is_text or is_marked_as_text(file)):
            raise ModelError(
                f"The embedded model reads only text, and {file.name} is {file.media_type}. "
                "Use a model that accepts it."
            )
        parts.append(f"{file.name}:\n{text_of(file)}")
    return message.role, "\n".join(filter(None, parts))


def grammar(request: Request) -> str | None:
    """A Lark grammar for one tool call or a final answer. None where any text will do."""
    if not request.tools and request.output is None:
        return None
    options = [_json(request.output) if request.output is not None else r"/[^<\s](.|\n)*/"]
    for tool in request.tools:
        before, _, after = _call(tool.name, "\0").partition("\0")
        options.append(f"{json.dumps(before)} {_json(tool.parameters)} {json.dumps(after)}")
    rules = [f"option{index}: {option}" for index, option in enumerate(options)]
    return "\n".join(["start: " + " | ".join(f"option{i}" for i in range(len(rules))), *rules])


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({**_closed(schema), "x-guidance": _JSON_STYLE})


def _closed(schema: Any) -> Any:
    """The schema, with no keys allowed beyond those that it names: a small model invents them."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {k: v if k in ("const", "enum") else _closed(v) for k, v in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        closed.setdefault("additionalProperties", False)
    return closed


def parse_call(text: str) -> ToolCall | None:
    """The call in a reply that followed `grammar`, if it is one."""
    if not text.startswith(CALL):
        return None
    head, _, rest = text.removesuffix("}" + END_CALL).partition(', "arguments": ')
    return ToolCall(json.loads(head.removeprefix(CALL) + "}")["name"], rest)
