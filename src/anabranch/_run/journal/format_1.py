"""Reading rows that format 1 wrote, which left to inference some facts that are now recorded.

All such inference is here, and applies to no row of a later format.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from anabranch._run.journal import paths
from anabranch._run.journal.trails import Trail
from anabranch._run.record import Record, State, label_of, normal_arguments
from anabranch._run.states import VOID, Kind


def add_labels(trails: Iterable[Trail]) -> None:
    """Works labels out from the arguments that were kept for the audit, which may be cut short."""
    for trail in trails:
        item = trail.record
        if item.label or item.kind not in (Kind.TOOL, Kind.STEP, Kind.ASK):
            continue
        asked = trail.first.record.info or item.info or {}
        if item.kind is Kind.ASK:
            item.label = label_of(asked["question"])
        elif "args" in asked:
            item.label = label_of(normal_arguments(asked["args"]))


def is_its_void(note: Record) -> bool:
    return note.value is None


def possible_cleanup(trails: Collection[Trail]) -> set[str]:
    """The keys of all that finished between a failure and its retry, clean-up or not."""
    windows = [
        (trail.result.seq, trail.notes[VOID].seq)
        for trail in trails
        if trail.result and VOID in trail.notes and is_its_void(trail.notes[VOID].record)
    ]
    return {
        trail.key
        for trail in (trails if windows else ())
        if trail.result and any(start < trail.result.seq < end for start, end in windows)
    }


def abandoned(trails: Collection[Trail], replaying: bool) -> list[str]:
    """The scopes that stopped some of their calls for good. Which ones was not recorded.

    The same note was written when a run paused or was interrupted, and those calls must go on. So
    for a resume it counts only if the run is seen to have moved past that scope.
    """
    noted = [trail for trail in trails if trail.record.kind is Kind.SCOPE]
    if replaying:
        return [trail.scope for trail in noted]
    return [trail.scope for trail in noted if _moved_past(trail, trails)]


def _moved_past(note: Trail, trails: Collection[Trail]) -> bool:
    above, position, _ = paths.split(note.scope)
    depth = above.count("/")
    moved = False
    for trail in trails:
        if trail.scope.startswith(note.scope):
            asked = trail.waits_on
            waited_then = asked is not None and asked.seq < note.first.seq and not trail.result
            if VOID in trail.notes or waited_then:
                return False
        elif trail.first.seq > note.first.seq and trail.scope.startswith(above):
            moved = moved or paths.positions(trail.scope)[depth:][:1] > [position]
    return moved


def ended_the_run(trail: Trail, state: State) -> bool:
    """Whether a tool's own error is the run's. Format 1 also listed ones that the code caught."""
    faults = [state.fault, *state.fault.members] if state.fault else []
    own = f"{trail.record.name} failed: "
    return any(own in fault.message or fault == trail.record.fault for fault in faults)


def timed_out(text: str) -> bool:
    """Whether a tool's recorded error starts with the name of a time-out's class."""
    name = text.partition(":")[0]
    return name.isidentifier() and "timeout" in name.lower()
