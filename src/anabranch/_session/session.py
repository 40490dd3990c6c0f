"""The state of the work: one immutable node in a graph of conversation and files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self

import msgspec
from typing_extensions import TypeVar

from anabranch import _objects
from anabranch._files.tree import EMPTY, Tree
from anabranch._objects import Stored, canonical
from anabranch._session import graph
from anabranch._session.attachment import File
from anabranch._session.chunk import PLAIN, Chunk, Detail
from anabranch._session.placement import LOCAL, Sandbox
from anabranch._session.step import Step, encode_node
from anabranch._session.usage import NOTHING, Usage
from anabranch.errors import UsageError

if TYPE_CHECKING:
    from anabranch._files.view import Files
    from anabranch._session.blame import Line

T_co = TypeVar("T_co", covariant=True, default=object)
U = TypeVar("U")

MAIN = "main"
_GIVES_OUTPUT = frozenset({"answer", "tool", "ask"})
_ENDS_OUTPUT = frozenset({"say", "merge", "delegate", "feedback"})
_NO_META: Mapping[str, Any] = {}


class Session(Stored, Generic[T_co]):
    """Conversation, files, placement, usage and lineage. Every method returns a new Session.

    Args:
        *parts: The first turn: text and `ab.File` attachments.
        files: A folder to import, or a mapping of path to text or bytes.
        sandbox: Where commands run; `local` by default.
    """

    __slots__ = (
        "__weakref__",
        "_branch",
        "_decode",
        "_entries",
        "_generation",
        "_made",
        "_output",
        "_owner",
        "_parents",
        "_prompt",
        "_root",
        "_sandbox",
        "_scratch",
        "_tree",
        "_uses",
    )

    _parents: tuple[Session, ...]
    _made: Step
    _root: Step
    """The step at the start of the chain of first parents."""
    _generation: int
    _tree: Tree
    _branch: str
    _sandbox: Sandbox
    _entries: tuple[graph.Entry, ...] | None
    _output: Chunk | None
    # The rest is no part of the value: it serves the process that holds this object.
    _decode: Callable[[str], Any] | None
    _scratch: str | None
    _owner: Any
    _prompt: Any
    _uses: int
    """How many children were made from it. More than one makes it a fork point."""

    def __init__(
        self,
        *parts: str | File,
        files: str | os.PathLike[str] | Mapping[str, str | bytes] | None = None,
        sandbox: str | Sandbox | None = None,
    ) -> None:
        chunks = (turn(parts, "user"),) if parts else ()
        tree, base, meta = _import(files)
        self._join((), Step("root", chunks, tree, "", None, meta, None, Sandbox._of(sandbox), base))

    def _join(self, parents: tuple[Session, ...], step: Step, id: str | None = None) -> Self:
        self._parents, self._made = parents, step
        self._home = self._prompt = None
        self._uses = 0
        if parents:
            first = parents[0]
            self._generation = 1 + max([parent._generation for parent in parents])
            self._root, self._tree, self._branch = first._root, first._tree, first._branch
            self._sandbox, self._scratch, self._owner = first._sandbox, first._scratch, first._owner
            self._output, self._decode = first._output, first._decode
        else:
            self._generation, self._root, self._tree, self._branch = 0, step, EMPTY, MAIN
            self._sandbox = LOCAL
            self._scratch = self._owner = self._output = self._decode = None
        if step.tree is not None:
            self._tree = step.tree
        if step.branch is not None:
            self._branch, self._scratch = step.branch, None
        if step.sandbox is not None:
            self._sandbox, self._scratch = step.sandbox, None
        if step.op in _GIVES_OUTPUT:
            self._output, self._decode = step.chunks[-1], None
        elif step.op in _ENDS_OUTPUT:
            self._output = self._decode = None
        elif step.op == "detach" and self._meta["output"] is not None:
            self._output = step.chunks[self._meta["output"]]
        self.id = id or _objects.digest(self._encode())
        self._entries = graph.special_entries(self)
        return self

    def _apply(self, step: Step, *others: Session) -> Session[Any]:
        """The child that this step makes."""
        self._uses += 1
        return Session.__new__(Session)._join((self, *others), step)

    def _step(self, op: str, *chunks: Chunk, **fields: Any) -> Session[Any]:
        return self._apply(Step(op, chunks, **fields))

    @property
    def _meta(self) -> Mapping[str, Any]:
        return self._made.meta or _NO_META

    @property
    def _folder(self) -> str | None:
        """Where the files were imported from."""
        return (self._root.meta or _NO_META).get("folder")

    def _encode(self) -> bytes:
        return encode_node([parent.id for parent in self._parents], self._made)

    def _links(self) -> Iterable[Stored]:
        step = self._made
        trees = [tree for tree in (step.tree, step.base) if tree is not None]
        return [*self._parents, *step.chunks, *trees]

    @classmethod
    def from_messages(cls, messages: Iterable[Mapping[str, object]]) -> Session:
        """A Session from a list of messages in OpenAI's or Anthropic's style."""
        from anabranch._session.importing import read_messages

        session: Session = Session()
        for chunk in read_messages(messages):
            session = session._step("answer" if chunk.kind == "answer" else "say", chunk)
        return session

    def to_messages(self) -> list[dict[str, object]]:
        """The conversation as OpenAI-style messages."""
        from anabranch._session.exporting import write_messages

        return write_messages(graph.conversation(self))

    def say(self, *parts: str | File, author: str = "user") -> Session:
        """Adds a turn. One whose author is `assistant` counts as every agent's own."""
        return self._apply(Step("say", (turn(parts, author),)))

    def write(self, path: str, data: str | bytes) -> Session[T_co]:
        """Sets a file."""
        return self._step("write", tree=self._tree.write(path, data))

    def to(self, sandbox: str | Sandbox) -> Session[T_co]:
        """Changes where commands run."""
        return self._step("to", sandbox=Sandbox._of(sandbox))

    def fork(self, name: str | None = None) -> Session[T_co]:
        """Starts a labelled branch. Using one Session twice is a fork too, without the label."""
        if name is not None and not isinstance(name, str):
            raise UsageError(f"A branch's name is text, not {type(name).__name__}.")
        return self._apply(Step("fork", branch=canonical(name or "fork")))

    def merge(
        self,
        *branches: Session,
        files: Literal["merge", "ours"] | Session = "merge",
        chunks: Literal["all", "answers"] = "all",
    ) -> Session:
        """Joins branches into this Session. What they share with it appears once.

        Args:
            *branches: The Sessions to bring in.
            files: `"merge"` for a three-way merge, `"ours"`, or the branch whose files to take.
            chunks: `"answers"` shows later agents only each branch's last answer.
        """
        from anabranch._session.merge_files import merge_files

        for branch in branches:
            if not isinstance(branch, Session):
                raise UsageError(
                    f"merge takes Sessions, not {type(branch).__name__}. Spread a list with "
                    "merge(*branches), and leave out any ab.Failure."
                )
        if chunks not in ("all", "answers"):
            raise UsageError(f'chunks is "all" or "answers", not {chunks!r}.')
        if isinstance(files, Session) and files in (self, *branches):
            tree = files._tree
        elif files == "ours":
            tree = self._tree
        elif files == "merge":
            tree = merge_files(self, branches) if branches else self._tree
        else:
            raise UsageError('files is "merge", "ours" or one of the Sessions being merged.')
        changed = tree if tree.id != self._tree.id else None
        return self._apply(Step("merge", tree=changed, meta={"chunks": chunks}), *branches)

    def detach(self) -> Session[T_co]:
        """The same content with no ancestry and no usage. Stored history is not erased."""
        entries = graph.conversation(self)
        chunks = tuple(entry.chunk for entry in entries)
        meta = {
            "blocks": [entry.block for entry in entries],
            "output": chunks.index(self._output) if self._output in chunks else None,
            "folder": self._folder,
        }
        step = Step(
            "detach", chunks, self._tree, "", None, meta, None, self._sandbox, self._root.base
        )
        detached: Session[T_co] = Session.__new__(Session)._join((), step)
        detached._decode, detached._owner = self._decode, self._owner
        return detached

    @property
    def text(self) -> str:
        """The last chunk's text."""
        node: Session | None = self
        while node is not None:
            if entries := graph.added(node):
                return entries[-1].chunk.text
            node = graph.before(node)
        return ""

    def _output_json(self) -> str:
        if self._output is None:
            raise UsageError(
                "This Session has no output: its latest step is not an agent, a tool or a "
                "question. Read `.output` before `say` or `merge`, or use `.text`.",
                session=self,
            )
        value, text = self._output._detail.value, self._output.text
        return msgspec.json.encode(text).decode() if value is None else value or text

    @property
    def output(self) -> T_co:
        """The latest step's value: a typed answer, a plain agent's text or a tool's result.

        In a loaded Session it is plain JSON data; `output_as` gives it its type again.
        """
        # Decoded afresh each time, so that nobody can change the Session through it.
        output: T_co = (self._decode or msgspec.json.decode)(self._output_json())
        return output

    def output_as(self, type: type[U]) -> U:
        """The output, validated as this type."""
        from anabranch._session.values import Codec

        value: U = Codec.of(type).load(self._output_json())
        return value

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        """The conversation, oldest first."""
        return tuple(entry.chunk for entry in graph.conversation(self))

    @property
    def files(self) -> Files:
        """The workspace: a read-only mapping of path to bytes, with `diff` and `export`."""
        from anabranch._files.view import Files
        from anabranch._session.versions import versions

        base = self._root.base
        return Files(self._tree, EMPTY if base is None else base, partial(versions, self))

    @property
    def conflicts(self) -> tuple[str, ...]:
        """The paths that a merge left unresolved."""
        return self._tree.conflicts

    @property
    def sandbox(self) -> str | Sandbox:
        """Where commands run: its name, or the `ab.Sandbox` if it has settings."""
        described = self._sandbox._described
        return described if isinstance(described, str) else self._sandbox

    @property
    def branch(self) -> str:
        """The label of the latest fork, or `main`."""
        return self._branch

    @property
    def usage(self) -> Usage:
        """What the model calls in this Session's lineage spent, each counted once."""
        steps = (node._made for node in graph.ancestors([self]))
        return sum({s.receipt: s.usage for s in steps if s.usage is not None}.values(), NOTHING)

    @property
    def parents(self) -> tuple[Session, ...]:
        """The Sessions that this one was made from."""
        return self._parents

    def lineage(self) -> list[Session]:
        """Every ancestor and then this Session, parents before children."""
        return graph.ancestors([self])

    def blame(self, path: str) -> list[Line]:
        """Each line of a file, with the author, tool and branch that wrote it."""
        from anabranch._session.blame import blame

        return blame(self, path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from anabranch._session.loading import flatten, unflatten

        return unflatten, (self.id, flatten(self))

    def _repr_html_(self) -> str:
        from anabranch._session.notebook import session_html

        return session_html(self)

    def __repr__(self) -> str:
        chunks = self.chunks
        conflicts = f", {len(self.conflicts)} in conflict" if self.conflicts else ""
        lines = [
            f"<Session {self.id[:15]} on {self._branch!r}: {len(chunks):,} chunks, "
            f"{len(self.files):,} files{conflicts}, {self.usage.tokens:,} tokens"
        ]
        if len(chunks) > 4:
            lines.append("...")
        return "\n  ".join([*lines, *map(repr, chunks[-4:])]) + ">"


def require_session(value: object) -> Session:
    if not isinstance(value, Session):
        hint = " Wrap text in one: ab.Session(text)." if isinstance(value, str) else ""
        raise UsageError(f"Expected a Session, not {type(value).__name__}.{hint}")
    return value


def turn(parts: Sequence[str | File], author: str) -> Chunk:
    """The chunk for something that was said."""
    texts = [part for part in parts if isinstance(part, str)]
    files = tuple([part for part in parts if isinstance(part, File)])
    if not parts or len(texts) + len(files) < len(parts):
        given = ", ".join(type(part).__name__ for part in parts) or "nothing"
        raise UsageError(
            f"A turn is made of text and ab.File attachments, not {given}. "
            "For a list of messages, use Session.from_messages."
        )
    if not isinstance(author, str) or not author:
        raise UsageError(f"A turn's author is a name, not {author!r}.")
    if author == "assistant" and not files:
        return Chunk("answer", author, "\n\n".join(texts), Detail(imported=True))
    return Chunk("message", author, "\n\n".join(texts), PLAIN, files)


def _import(files: object) -> tuple[Tree | None, Tree | None, dict[str, Any] | None]:
    """A root's tree, its base for export, and its notes."""
    if files is None:
        return None, None, None
    if isinstance(files, str | os.PathLike):
        from anabranch._files.folder import import_folder

        tree = import_folder(files)
        return tree, tree, {"folder": canonical(os.path.abspath(os.path.expanduser(files)))}
    if not isinstance(files, Mapping):
        raise UsageError(f"files is a folder or a mapping of path to content, not {files!r:.80}.")
    from anabranch._files.view import Files

    return (files._tree if isinstance(files, Files) else Tree.of(files)), None, None
