"""Questions that a stored run answers, without its workflow's code.

Each function takes a `Run` and returns typed data. `str()` of it is for a terminal, with control
characters escaped, and `.to_json()` is for a program.
"""

from __future__ import annotations

from anabranch._audit import blame as _blame
from anabranch._audit import calls as _calls
from anabranch._audit import compare as _compare
from anabranch._audit import evidence as _evidence
from anabranch._audit import lineage as _lineage
from anabranch._audit import why as _why
from anabranch._audit.blame import Blame
from anabranch._audit.calls import Request, Spending, Timeline
from anabranch._audit.compare import Comparison
from anabranch._audit.evidence import Dropped, Recalled
from anabranch._audit.lineage import Lineage
from anabranch._audit.trace import Trace as _Trace
from anabranch._audit.why import Why
from anabranch._run.run import Run

__all__ = [
    "Blame",
    "Comparison",
    "Dropped",
    "Lineage",
    "Recalled",
    "Request",
    "Spending",
    "Timeline",
    "Why",
    "blame",
    "compare",
    "dropped",
    "lineage",
    "recalled",
    "request",
    "spending",
    "timeline",
    "why",
]


def why(run: Run) -> Why:
    """The agents, decisions and approvals behind the result, and the discarded branches' cost."""
    return _why.why(_Trace(run))


def blame(run: Run, path: str, *, node: str | None = None) -> Blame:
    """The tool call behind each line of a file.

    Args:
        node: The id of a Session of the run, or the start of one. By default the result or,
            while there is none, where the run stopped.
    """
    return _blame.blame(_Trace(run), path, node)


def recalled(run: Run) -> Recalled:
    """The memories that were recalled or committed, and where each came from."""
    return _evidence.recalled(_Trace(run))


def dropped(run: Run) -> Dropped:
    """What summaries, views and merges kept from models, with its original text."""
    return _evidence.dropped(_Trace(run))


def request(run: Run, call: str) -> Request:
    """What a model was sent, rebuilt from the graph and checked against the record.

    Args:
        call: A call's id from `timeline`, or the id of the Session that holds the reply.
    """
    return _calls.request(_Trace(run), call)


def timeline(run: Run) -> Timeline:
    """Every model call, tool call and step, with its time and usage."""
    return _calls.timeline(_Trace(run))


def spending(run: Run) -> Spending:
    """Tokens, cost and time, by agent and by branch."""
    return _calls.spending(_Trace(run))


def lineage(run: Run) -> Lineage:
    """The whole graph, with `to_jsonl()` and `to_mermaid()`."""
    return _lineage.lineage(_Trace(run))


def compare(a: Run, b: Run) -> Comparison:
    """Where two runs first part and why, then their conversations, files and costs side by side.

    They may be in different stores.
    """
    return _compare.compare(_Trace(a), _Trace(b))
