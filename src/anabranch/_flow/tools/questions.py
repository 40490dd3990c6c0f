"""What an action raises when it needs a person in the middle of a call, and what it gets back.

The run pauses, so nothing of the action's survives but the memo. Once there is an answer, the
action is executed again with all the answers so far, and goes on from the last memo.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Question(Exception):
    """`schema` is the JSON Schema of an answer. `memo` is journalled, and is not shown."""

    def __init__(self, text: str, schema: dict[str, Any], memo: str) -> None:
        super().__init__(text)
        self.schema = schema
        self.memo = memo


class CannotGoOn(Exception):
    """The call could only begin again, and it is not repeatable. The text says why."""


class Answer(NamedTuple):
    memo: str
    value: str | None
    """As JSON. None if the person declined."""
