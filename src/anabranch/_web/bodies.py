"""What a client of the service may send, and what it is told of a run."""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import from_json

from anabranch._audit.report import Spent
from anabranch._run.states import Topic
from anabranch._run.summary import Summary, output_of
from anabranch._session.attachment import File
from anabranch._session.placement import Sandbox
from anabranch._session.session import Session, node_of
from anabranch.errors import UsageError
from anabranch.stores import Status


def _plain(value: Any) -> Any:
    """Python's parser also takes NaN, lone surrogates and any depth, which no record can hold."""
    try:
        from_json(json.dumps(value), allow_inf_nan=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not plain JSON: {error}") from None
    return value


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Binary(_Body):
    """Content that is not text."""

    base64: str

    def decoded(self, name: str) -> bytes:
        try:
            return base64.b64decode(self.base64, validate=True)
        except ValueError as error:
            raise UsageError(f"The content of {name[:300]!r} is not Base64: {error}.") from None


class Attachment(Binary):
    """An image, a PDF or another file that is part of the first turn."""

    name: Annotated[str, Field(min_length=1, max_length=255)]
    media_type: Annotated[str, Field(pattern=r"^[a-z]{1,20}/[a-z0-9.+-]{1,100}$")]


class Start(_Body):
    """A run's input: the first turn, and the files of its workspace by path."""

    prompt: str = ""
    files: dict[str, str | Binary] = {}
    attachments: list[Attachment] = []

    def session(self, sandbox: str | Sandbox | None) -> Session:
        parts: list[str | File] = [self.prompt] if self.prompt else []
        for one in self.attachments:
            parts.append(File(one.decoded(one.name), media_type=one.media_type, name=one.name))
        files = {
            path: content if isinstance(content, str) else content.decoded(path)
            for path, content in self.files.items()
        }
        return Session(*parts, files=files or None, sandbox=sandbox)


class _Word(_Body):
    by: Annotated[str, Field(max_length=200)] | None = None


class Approve(_Word):
    """Lets a call run, or run again. `args` replace those of the same name."""

    action: Literal["approve"]
    args: Annotated[dict[str, Any], AfterValidator(_plain)] | None = None


class Reject(_Word):
    """Refuses a call. The agent gets the reason as the tool's error."""

    action: Literal["reject"]
    reason: str = ""


class Answer(_Word):
    """Answers a question, or gives the result of a call whose outcome is unknown."""

    action: Literal["answer"]
    value: Annotated[Any, AfterValidator(_plain)]


Word: TypeAlias = Approve | Reject | Answer


@dataclass(frozen=True)
class Pending:
    """Something that the run waits for. An answer, or changed arguments, must match `schema`."""

    id: str
    kind: Topic
    agent: str
    tool: str | None
    args: dict[str, Any] | None
    question: str | None
    schema: dict[str, Any] | None


@dataclass(frozen=True)
class Result:
    """The Session that the workflow returned. `changed` and `deleted` compare it with the input."""

    id: str
    text: str
    output: Any
    changed: list[str]
    deleted: list[str]
    conflicts: list[str]


@dataclass(frozen=True)
class Run:
    """A run as it stands."""

    id: str
    status: Status
    flow: str
    created: str
    usage: Spent
    error: str | None
    pending: list[Pending]
    result: Result | None


def describe(run: Summary) -> Run:
    """It blocks, to read the result."""
    pending = [
        Pending(item.id, item.kind, item.agent, item.tool, item.args, item.question, item.schema)
        for item in run.pending
    ]
    return Run(
        id=run.id,
        status=run.status,
        flow=run.state.flow,
        created=run.created_at.isoformat(),
        usage=run.usage,
        error=run.error,
        pending=pending,
        result=None if run.result is None else _result(run.result, run.input),
    )


def _result(session: Session, given: Session) -> Result:
    changes = list(node_of(session).tree.changes(node_of(given).tree))
    return Result(
        id=session.id,
        text=session.text,
        output=output_of(session),
        changed=sorted(path for path, _, new in changes if new is not None),
        deleted=sorted(path for path, _, new in changes if new is None),
        conflicts=list(session.conflicts),
    )
