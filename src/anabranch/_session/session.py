"""The state of the work as users hold it, and the library's way in behind it.

Every attribute of `Session` is a promise to users, so it shows none of its workings. Those are a
`Node`, the value itself, and a `ProcessLocal`, what only this process knows. The library reaches
both through the functions at the end of this module, and never changes a Session.

A Session also holds the Sessions that it was made from, though its node holds their nodes. That
keeps their outputs' types, and makes `child.parents[0]` the very object that the user had.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, Self

import msgspec
from msgspec.structs import replace
from typing_extensions import TypeVar

from anabranch._files import paths
from anabranch._files.tree import EMPTY, Tree
from anabranch._files.view import Files, tree_of
from anabranch._objects import canonical
from anabranch._session import graph
from anabranch._session.attachment import File
from anabranch._session.chunk import Chunk, turn
from anabranch._session.decoding import flatten, load_graph
from anabranch._session.exported import NodeHistory, warn_of_stashes
from anabranch._session.graph import Node
from anabranch._session.placement import Sandbox, as_sandbox, describe_sandbox
from anabranch._session.process_local import Decode, Owner, ProcessLocal, Scratch
from anabranch._session.state import clashes_in, noted, value_in, with_value
from anabranch._session.step import Step
from anabranch._session.usage import Usage
from anabranch._session.values import Codec
from anabranch.errors import UsageError

if TYPE_CHECKING:
    from anabranch._session.blame import Line

T_co = TypeVar("T_co", covariant=True, default=object)
U = TypeVar("U")

_NOTHING_KNOWN = ProcessLocal()


class Session(Generic[T_co]):
    """Conversation, files, placement, usage and lineage. Every method returns a new Session.

    Args:
        *parts: The first turn: text and `ab.File` attachments.
        files: A folder to import, or a mapping of path to text or bytes.
        sandbox: Where commands run; `local` by default.
    """

    __slots__ = ("__weakref__", "_local", "_node", "_parents")

    def __init__(
        self,
        *parts: str | File,
        files: str | os.PathLike[str] | Mapping[str, str | bytes] | None = None,
        sandbox: str | Sandbox | None = None,
    ) -> None:
        chunks = (turn(parts, "user"),) if parts else ()
        step = replace(_root_step(files), chunks=chunks, sandbox=as_sandbox(sandbox))
        self._hold(Node((), step), (), _NOTHING_KNOWN)

    def _hold(self, node: Node, parents: tuple[Session, ...] | None, local: ProcessLocal) -> None:
        self._node = node
        self._parents = parents  # None until they are asked for, if only their nodes exist
        self._local = local

    @property
    def id(self) -> str:
        """The digest of its content and history."""
        return self._node.id

    @classmethod
    def from_messages(cls, messages: Iterable[Mapping[str, object]]) -> Session:
        """A Session from a list of messages in OpenAI's or Anthropic's style."""
        from anabranch._session.importing import read_messages

        session: Session = Session()
        for chunk in read_messages(messages):
            op = "answer" if chunk.kind == "answer" else "say"
            session = apply(session, Step(op, (chunk,)))
        return session

    def to_messages(self) -> list[dict[str, object]]:
        """The conversation as OpenAI-style messages."""
        from anabranch._session.exporting import write_messages

        return write_messages(graph.conversation(self._node))

    def say(self, *parts: str | File, author: str = "user") -> Session:
        """Adds a turn. One whose author is `assistant` counts as every agent's own."""
        return apply(self, Step("say", (turn(parts, author),)))

    def write(self, path: str, data: str | bytes) -> Session[T_co]:
        """Sets a file."""
        return apply(self, Step("write", tree=self._node.tree.write(path, data)))

    def set(self, value: object) -> Session[T_co]:
        """Keeps a dataclass or a Pydantic model as the state of its type. No model sees it."""
        state = self._node.state
        return apply(self, Step("set", meta=noted(state, with_value(state, value)) or None))

    def get(self, type: type[U]) -> U | None:
        """A copy of the state of this type, or None if none was set."""
        return value_in(self._node.state, type)

    def delete(self, path: str) -> Session[T_co]:
        """Removes a file, or a folder with all that is in it."""
        return apply(self, Step("write", tree=paths.delete(self._node.tree, path)))

    def move(self, old: str, new: str) -> Session[T_co]:
        """Renames a file or a folder. Nothing may be at `new` yet."""
        return apply(self, Step("write", tree=paths.move(self._node.tree, old, new)))

    def commit(self, repository: str | os.PathLike[str], *, branch: str, message: str) -> str:
        """Commits the work on a new git branch, on top of the commit that was imported.

        Returns the commit's id. The working tree, the index and `HEAD` stay as they are.
        """
        from anabranch._files.commit import commit

        node = self._node
        base = EMPTY if node.root.base is None else node.root.base
        warn_of_stashes(node.stashes, "the commit")
        return commit(node.tree, base, node.folder, repository, branch, message)

    def to(self, sandbox: str | Sandbox) -> Session[T_co]:
        """Changes where commands run."""
        return apply(self, Step("to", sandbox=as_sandbox(sandbox)))

    def fork(self, name: str | None = None) -> Session[T_co]:
        """Starts a labelled branch. Using one Session twice is a fork too, without the label."""
        if name is not None and not isinstance(name, str):
            raise UsageError(f"A branch's name is text, not {type(name).__name__}.")
        return apply(self, Step("fork", branch=canonical(name or "fork")))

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
        from anabranch._session.merge_state import merge_state

        for branch in branches:
            if not isinstance(branch, Session):
                raise UsageError(
                    f"merge takes Sessions, not {type(branch).__name__}. Spread a list with "
                    "merge(*branches), and leave out any ab.Failure."
                )
        if chunks not in ("all", "answers"):
            raise UsageError(f'chunks is "all" or "answers", not {chunks!r}.')
        ours = self._node.tree
        if isinstance(files, Session) and files in (self, *branches):
            tree = node_of(files).tree
        elif files == "merge" and branches:
            tree = merge_files(self._node, [node_of(branch) for branch in branches])
        elif files in ("ours", "merge"):
            tree = ours
        else:
            raise UsageError('files is "merge", "ours" or one of the Sessions being merged.')
        changed = tree if tree.id != ours.id else None
        stashes = {stash for branch in branches for stash in node_of(branch).stashes}
        warn_of_stashes(sorted(stashes - {*self._node.stashes}), "the merge")
        state = merge_state(self._node, [node_of(branch) for branch in branches])
        meta = {"chunks": chunks, **noted(self._node.state, state)}
        for scratch in {local_of(branch).scratch for branch in branches} - {self._local.scratch}:
            if isinstance(scratch, Scratch):
                scratch.end_processes()
        return apply(self, Step("merge", tree=changed, meta=meta), *branches)

    def detach(self) -> Session[T_co]:
        """The same content with no ancestry and no usage. Stored history is not erased."""
        return _assemble(graph.detached(self._node), (), replace(self._local, scratch=None))

    @property
    def text(self) -> str:
        """The last chunk's text."""
        return graph.last_text(self._node)

    def _output_json(self) -> str:
        text = self._node.output_json
        if text is None:
            raise UsageError(
                "This Session has no output: its latest step is not an agent, a tool or a "
                "question. Read `.output` before `say` or `merge`, or use `.text`.",
                session=self,
            )
        return text

    @property
    def output(self) -> T_co:
        """The latest step's value: a typed answer, a plain agent's text or a tool's result.

        In a loaded Session it is plain JSON data; `output_as` gives it its type again.
        """
        # Decoded afresh each time, so that nobody can change the Session through it.
        decode = self._local.decode or msgspec.json.decode
        output: T_co = decode(self._output_json())
        return output

    def output_as(self, type: type[U]) -> U:
        """The output, validated as this type."""
        value: U = Codec.of(type).restore(self._output_json())
        return value

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        """The conversation, oldest first."""
        return tuple([Chunk(entry.chunk) for entry in graph.conversation(self._node)])

    @property
    def files(self) -> Files:
        """The workspace: a read-only mapping of path to bytes, with `diff` and `export`."""
        node = self._node
        base = EMPTY if node.root.base is None else node.root.base
        return Files(node.tree, base, NodeHistory(node))

    @property
    def conflicts(self) -> tuple[str, ...]:
        """The paths that a merge left unresolved, then such fields of state, as `Type.field`."""
        return self._node.tree.conflicts + clashes_in(self._node.state)

    @property
    def sandbox(self) -> str | Sandbox:
        """Where commands run: its name, or the `ab.Sandbox` if it has settings."""
        described = describe_sandbox(self._node.sandbox)
        return described if isinstance(described, str) else self._node.sandbox

    @property
    def branch(self) -> str:
        """The label of the latest fork, or `main`."""
        return self._node.branch

    @property
    def usage(self) -> Usage:
        """What the model calls in this Session's lineage spent, each counted once."""
        return graph.usage(self._node)

    @property
    def parents(self) -> tuple[Session, ...]:
        """The Sessions that this one was made from."""
        if self._parents is None:
            self._parents = _parents_of(self._node)
        return self._parents

    def lineage(self) -> list[Session]:
        """Every ancestor and then this Session, parents before children."""
        sessions: list[Session] = graph.reachable([self])
        return sorted(sessions, key=lambda session: node_of(session).generation)

    def blame(self, path: str) -> list[Line]:
        """Each line of a file, with the author, tool and branch that wrote it."""
        from anabranch._session.blame import blame

        return blame(self._node, path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (self.id, flatten(self._node))

    def _repr_html_(self) -> str:
        from anabranch._session.notebook import session_html

        return session_html(self._node)

    def __repr__(self) -> str:
        chunks = self.chunks
        conflicts = f", {len(self.conflicts)} in conflict" if self.conflicts else ""
        lines = [
            f"<Session {self.id[:15]} on {self.branch!r}: {len(chunks):,} chunks, "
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


def node_of(session: Session) -> Node:
    """The value behind a Session."""
    return session._node  # noqa: SLF001 - the one way from a Session to its node


def local_of(session: Session) -> ProcessLocal:
    """What this process knows of a Session beyond its value."""
    return session._local  # noqa: SLF001 - the one way to what is no part of the node


def session_of(node: Node) -> Session[Any]:
    """A Session for a node of which this process knows nothing more, such as a loaded one."""
    return _assemble(node, None, _NOTHING_KNOWN)


def apply(session: Session, step: Step, *others: Session) -> Session[Any]:
    """The child that a step makes. `others` are its further parents."""
    first = node_of(session)
    first.uses += 1
    parents = (first, *map(node_of, others)) if others else (first,)
    return _assemble(Node(parents, step), (session, *others), local_of(session).after(step))


def with_decoder(session: Session, decode: Decode | None) -> Session[Any]:
    """An equal Session, whose output is decoded in this way."""
    return _copy(session, node_of(session), replace(local_of(session), decode=decode))


def with_scratch(session: Session[U], scratch: str | None) -> Session[U]:
    """An equal Session, whose next command finds the scratch that this token stands for."""
    return _copy(session, node_of(session), replace(local_of(session), scratch=scratch))


def with_owner(session: Session[U], owner: Owner) -> Session[U]:
    """An equal Session for a run to start from, which leaves the original free for other uses.

    It has no scratch, and a node of its own, so that no other run's children make it a fork point.
    """
    node = node_of(session)
    fresh = Node(node.parents, node.step, node.id, node.home)
    return _copy(session, fresh, ProcessLocal(local_of(session).decode, None, owner))


def unpickle(id: str, objects: dict[str, bytes]) -> Session:
    """Pickles name this function, so it must stay where it is."""
    nodes = load_graph([id], lambda ids: {id: objects[id] for id in ids}, None)
    return session_of(nodes[id])


def _assemble(node: Node, parents: tuple[Session, ...] | None, local: ProcessLocal) -> Session[Any]:
    session: Session[Any] = Session.__new__(Session)
    session._hold(node, parents, local)  # noqa: SLF001 - the public constructor makes roots
    return session


def _copy(session: Session, node: Node, local: ProcessLocal) -> Session[Any]:
    parents = session._parents  # noqa: SLF001 - the property would build a loaded lineage
    return _assemble(node, parents, local)


def _parents_of(tip: Node) -> tuple[Session, ...]:
    """Sessions for a node's parents. A shared ancestor becomes one Session, so all are made now."""
    made: dict[str, Session] = {}
    for node in graph.ancestors(tip.parents):
        parents = tuple([made[parent.id] for parent in node.parents])
        made[node.id] = _assemble(node, parents, _NOTHING_KNOWN)
    return tuple([made[parent.id] for parent in tip.parents])


def _root_step(files: object) -> Step:
    """The step of a root with these files. Only a folder has a base that `export` compares with."""
    if files is None:
        return Step("root")
    if isinstance(files, str | os.PathLike):
        from anabranch._files.folder import import_folder

        tree = import_folder(files)
        folder = canonical(os.path.abspath(os.path.expanduser(files)))
        return Step("root", tree=tree, base=tree, meta={"folder": folder})
    if isinstance(files, Files):
        return Step("root", tree=tree_of(files))
    if isinstance(files, Mapping):
        return Step("root", tree=Tree.of(files))
    raise UsageError(f"files is a folder or a mapping of path to content, not {files!r:.80}.")
