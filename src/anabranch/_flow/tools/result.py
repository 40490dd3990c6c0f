"""What came of a tool call, before it is a chunk."""

from __future__ import annotations

import json
import logging
import traceback
from typing import NamedTuple

from anabranch._files.text import decode
from anabranch._objects import canonical
from anabranch._secrets import scrub, scrub_bytes
from anabranch._session.attachment import File
from anabranch._session.values import dump
from anabranch._text import printable
from anabranch._tracebacks import shorten
from anabranch.errors import (
    BudgetExceeded,
    Diverged,
    MissingExtra,
    RunBusy,
    SandboxError,
    StoreError,
)

REJECTED = "A person rejected this call."
"""How the result of such a call begins."""

BEYOND_THE_MODEL = (BudgetExceeded, Diverged, MissingExtra, RunBusy, SandboxError, StoreError)
"""Failures that no change of arguments can mend. They end the agent instead of being a result."""


class ToolResult(NamedTuple):
    text: str
    """What a model is shown."""
    value: str | None = None
    """The output as JSON. None if it is the text itself, and empty if the text is that JSON."""
    failed: bool = False
    files: tuple[File, ...] = ()

    @classmethod
    def of(cls, value: object) -> ToolResult:
        """From what a tool returned. A value that cannot arrive whole makes it a failure."""
        try:
            return cls._of(value)
        except Exception as error:  # writing it runs its own code, such as a `__str__`
            text = f"The call was made, but its result cannot be given. {error}"
            logging.getLogger("anabranch.tools").warning("%s", printable(scrub(text)))
            return cls.failure(canonical(text))

    @classmethod
    def _of(cls, value: object) -> ToolResult:
        if isinstance(value, File):
            data = _scrubbed(value.data)
            file = File(data, media_type=value.media_type, name=scrub(value.name))
            return cls(f"{file.name} is attached.", files=(file,))
        if type(value) is str:
            return cls(scrub(value))
        has_words_of_its_own = type(value).__str__ is not object.__str__
        if hasattr(value, "__dataclass_fields__") and has_words_of_its_own:
            return cls(scrub(str(value)), dump(value))
        return cls(dump(value), "")

    @classmethod
    def of_json(cls, text: str) -> ToolResult:
        """From what a person supplied."""
        value = json.loads(text)
        return cls(value) if isinstance(value, str) else cls(text, "")

    @classmethod
    def failure(cls, text: str) -> ToolResult:
        return cls(scrub(text), failed=True)

    @property
    def json(self) -> str:
        return dump(self.text) if self.value is None else self.value or self.text

    def with_note(self, note: str) -> ToolResult:
        """The same output, with something that the model must know about the call."""
        return self._replace(text=f"({note})\n{self.text}", value=self.json)


def _scrubbed(data: bytes) -> bytes:
    text = decode(data)
    if text is not None and text.mark:  # in UTF-16 a secret has other bytes
        return text.encode(scrub(text.content))
    return scrub_bytes(data)


def log_exception(tool: str, error: BaseException) -> None:
    """Only the model is told of a tool's exception, so its author would not learn of a bug."""
    likely_bug = isinstance(error, NameError | AttributeError | TypeError | ImportError)
    level = logging.WARNING if likely_bug else logging.INFO
    log = logging.getLogger("anabranch.tools")
    if log.isEnabledFor(level):
        shorten(error)
        trace = printable(scrub("".join(traceback.format_exception(error)).rstrip()))
        log.log(level, "The tool %s raised, and the model was told so.\n%s", tool, trace)
