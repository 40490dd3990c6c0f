"""What a client of the service may send, and what it is told of a run."""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import from_json

from anabranch._audit.report import Spent
from anabranch._run import faults
from anabranch._run.run import stored_of
from anabranch._run.states import Topic as Kind
from anabranch._session.attachment import File
from anabranch._session.session import Session, node_of
from anabranch._web.runner import Runner, Snapshot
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

    def session(self, sandbox: str | None) -> Session:
        parts: list[str | File] = [self.prompt] if self.prompt else []
        for one in self.attachments:
            parts.append(File(one.decoded(one.name), media_type=one.media_type, name=one.name))
        files = {p: c if isinstance(c, str) else c.decoded(p) for p, c in self.files.items()}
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
    kind: Kind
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


def describe(runner: Runner, run: Snapshot) -> Run:
    # The items before the status, or one that is settled in between leaves it paused for nothing.
    items = [Pending(*[getattr(i, name) for name in Pending.__annotations__]) for i in run.pending]
    status = runner.status(run)
    refusal = runner.refusal(run)
    fault = stored_of(run).state.fault if refusal is None else faults.capture(refusal)
    return Run(
        run.id,
        status,
        run.flow,
        run.created.isoformat(),
        run.usage,
        None if fault is None else f"{fault.type.rpartition(':')[2]}: {fault.message}",
        items,
        _result(run.result, run.input) if status == "done" else None,
    )


def _result(session: Session[Any], given: Session) -> Result:
    changed = node_of(session).tree.changes(node_of(given).tree)
    changes = sorted((path, new is None) for path, _, new in changed)
    return Result(
        session.id,
        session.text,
        json.loads(node_of(session).output_json or "null"),
        [path for path, gone in changes if not gone],
        [path for path, gone in changes if gone],
        list(session.conflicts),
    )
