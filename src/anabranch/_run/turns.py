"""Plain asyncio in a workflow: `gather`, `TaskGroup`, `wait_for` and the rest.

Async code sees more of its calls than their results. It learns in which order they end, and it can
cancel them. Both depend on timing, and both steer it. So each call that it makes runs in a task of
its own, behind a stand-in that the code awaits, and the stand-ins of one scope take turns:

- One call ends at a time, which is recorded, and the code gets a few rounds of the loop to react.
- On a resume or a replay, the recorded ends come first, in their order.
- A call that the code cancelled is recorded as stopped. It never runs again: it only waits to be
  cancelled as before, by the same failure or by the code's own timer.
- A call that pauses keeps that to itself until the others have ended or paused too. A `TaskGroup`
  would take the pause for a failure, and cancel them.
"""

from __future__ import annotations

import asyncio
import heapq
import time
from typing import Any, NamedTuple, TypeVar

from anabranch._bridge import caught, stop
from anabranch._run import divergence, faults
from anabranch._run.effect import Effect
from anabranch._run.journal.places import Place
from anabranch._run.retry import Setback, Source
from anabranch._run.scope import Body, Paused, Scope
from anabranch._run.states import Kind, ScopeState
from anabranch.errors import Timeout

T = TypeVar("T")

_ROUNDS_TO_REACT = 10
"""A result takes two rounds of the loop through each `gather`, `wait` or `wait_for` around it."""

PATIENCE_SECONDS = 10.0
"""Changed code may never do what a recorded end waits for, such as cancel its call. This much later
than it did so before, we conclude that the code has changed."""


class _End(NamedTuple):
    """A recorded end."""

    seq: int
    position: int
    stopped: bool
    calls: int
    """How many calls the scope had made by then."""
    seconds: float
    """How long the call took."""
    age: float
    """How long the scope's code had been running, which is the longest that its timers had."""
    stops_itself: bool
    """Whether it was stopped by older code, and raises `Timeout` since this code would not."""


def _end_of(place: Place | None) -> _End | None:
    if place is None or place.end is None:
        return None
    item = place.end.record
    state, calls, age = item.value
    return _End(
        seq=place.end.first.seq,
        position=place.position,
        stopped=state == ScopeState.STOPPED,
        calls=calls,
        seconds=item.seconds,
        age=age,
        stops_itself=item.fault is not None,
    )


class _StandIn:
    """One call, from the side of the code that awaits it."""

    def __init__(self, scope: Scope, recorded: _End | None, failures: int) -> None:
        self.scope = scope
        self.recorded = recorded
        self.failures = failures
        """How many of its siblings had failed when it began."""
        self.began = time.monotonic()
        self.work: asyncio.Task[Any] | None = None
        self.turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def release(self) -> None:
        if not self.turn.done():
            self.turn.set_result(None)


class Turns:
    """The calls of one scope whose code is a user's, and async."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.ends: list[str] = []
        """The keys of the ends that the code has learned of, in that order."""
        self._failures = 0
        self._began = time.monotonic()

        self._due: list[_End] = []
        """The recorded ends that are still to come, as a heap."""
        self._gone: set[int] = set()
        self._attended: dict[int, _StandIn] = {}
        self._ended: dict[int, _StandIn] = {}
        self._paused: dict[int, _StandIn] = {}

        self._has_turn: _StandIn | None = None
        self._reacting = 0
        self._impatience: asyncio.TimerHandle | None = None

        self._recorded_names: dict[int, str] = {}
        if scope.place is not None and self._follows_the_record:
            ended = [place for place in scope.place.children if place.end and not place.called]
            self._recorded_names = {place.position: place.path for place in ended}
            self._due = sorted(filter(None, map(_end_of, ended)))

    @property
    def _follows_the_record(self) -> bool:
        """Whether the code is expected to make the recorded calls at the recorded positions."""
        return not self._scope.loose and self._scope.context.translation is None

    def called(self, child: Scope) -> None:
        if not self._due:
            return
        if self._recorded_names.get(child.position, child.path) != child.path:
            self._due.clear()  # other code, so the old order says nothing
        self._advance()

    async def attend(self, child: Scope, body: Body[T]) -> T:
        """Makes a call, and gives its result or raises its exception when its turn comes."""
        task = asyncio.current_task()
        assert task is not None
        if self._scope.has_ended:  # a task that nobody awaited, and that had not started
            raise asyncio.CancelledError
        call = _StandIn(child, self._recorded_end(child), self._failures)
        self._attended[child.position] = call
        self._scope.running.add(task)
        try:
            outcome = await self._outcome(call, body)
        except asyncio.CancelledError as cancellation:
            await self._stop(call, cancellation)
            raise
        finally:
            self._scope.running.discard(task)
            self._leave(call)
        if isinstance(outcome, BaseException):
            raise outcome
        result: T = outcome
        return result

    def _recorded_end(self, child: Scope) -> _End | None:
        end = None if self._scope.loose else _end_of(child.place)
        if end is not None and not self._follows_the_record:
            # An upgrade has matched it by name, and the code may have gained or lost calls.
            end = end._replace(position=child.position, calls=0, age=end.seconds)
            heapq.heappush(self._due, end)
        return end

    async def _outcome(self, call: _StandIn, body: Body[Any]) -> Any:
        child = call.scope
        if call.recorded is not None and call.recorded.stopped:
            return await self._stay_stopped(call)
        call.work = asyncio.create_task(caught(child.run(body, attended=True)))
        self._advance()
        await self._until(call.work, call)
        outcome = asyncio.CancelledError() if call.work.cancelled() else call.work.result()

        if isinstance(outcome, Paused):
            self._gone.add(child.position)
            self._paused[child.position] = call
        elif self._is_recordable(outcome):
            self._ended[child.position] = call
        else:
            return outcome
        self._advance()
        await self._until(call.turn, call)
        if not isinstance(outcome, Paused):
            child.report()
            failed = isinstance(outcome, BaseException)
            self._failures += failed
            self._record(call, ScopeState.FAILED if failed else ScopeState.RETURNED)
        return outcome

    def _is_recordable(self, outcome: object) -> bool:
        """Whether this is how the call itself ended, and not the end of the run or the process."""
        ordinary = Exception | asyncio.CancelledError
        is_exit = isinstance(outcome, BaseException) and not isinstance(outcome, ordinary)
        return not is_exit and self._scope.context.fatal is None

    async def _stay_stopped(self, call: _StandIn) -> BaseException:
        """Waits to be cancelled. It returns only under code that no longer does so."""
        call.scope.close()
        self._advance()
        await self._until(call.turn, call)
        if (fatal := self._scope.context.fatal) is not None:
            return fatal
        error = Timeout("This call was stopped before it ended, and so it stays.")
        self._record_stop(call, error)
        return error

    async def _until(self, future: asyncio.Future[Any], call: _StandIn) -> None:
        """A call that ended in time before does so again, however slowly it is replayed."""
        ended_before = call.recorded is not None and not call.recorded.stopped
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError:
                insists = ended_before and self._follows_the_record and not self._scope.has_ended
                if not insists or self._is_overtaken():
                    raise

    def _is_overtaken(self) -> bool:
        """Whether the scope's code is itself being stopped, so that it has no choice now."""
        scope = self._scope
        context = scope.context
        is_cut_off = scope.is_being_stopped or scope.state is ScopeState.STOPPED
        return bool(is_cut_off or scope.waiting or context.fatal or context.is_interrupted())

    async def _stop(self, call: _StandIn, cancellation: BaseException) -> None:
        self._record_stop(call, cancellation)
        self._ended.pop(call.scope.position, None)
        self._paused.pop(call.scope.position, None)
        if call.work is None:
            return
        follows_a_failure = self._failures > call.failures or self._scope.state is ScopeState.FAILED
        try:
            if follows_a_failure and not call.work.done():
                await call.scope.halt()
        finally:
            call.scope.mark(ScopeState.CANCELLED)
            await stop({call.work})
        fell_short = call.scope.state in (ScopeState.FAILED, ScopeState.STOPPED)
        if fell_short and (follows_a_failure or self._scope.is_being_stopped):
            call.scope.report(unseen=True)

    def _record_stop(self, call: _StandIn, error: BaseException) -> None:
        self._scope.suffer(Setback(error, source=Source.STOP))
        self._record(call, ScopeState.STOPPED, error)

    def _record(
        self, call: _StandIn, state: ScopeState, error: BaseException | None = None
    ) -> None:
        if self._scope.loose or self._is_overtaken():
            return
        effect = Effect(call.scope, Kind.END)
        self.ends.append(effect.key)
        if call.recorded is None or not self._follows_the_record:
            effect.record.seconds = time.monotonic() - call.began
            # A lone call that returned had no rival, so the next effect need not wait for its row.
            decisive = state is not ScopeState.RETURNED or len(self._attended) > 1
            effect.record.fault = faults.capture(error) if isinstance(error, Timeout) else None
            age = round(time.monotonic() - self._began, 3)
            effect.put_aside([state.value, self._scope.calls, age], decisive=decisive)

    def _leave(self, call: _StandIn) -> None:
        position = call.scope.position
        del self._attended[position]
        self._ended.pop(position, None)
        self._paused.pop(position, None)
        if call.recorded is not None:
            self._gone.add(position)
        if self._has_turn is call:
            self._has_turn = None
        self._reacting += 1
        self._react(_ROUNDS_TO_REACT if self._attended else 0)

    def _react(self, rounds: int) -> None:
        if rounds:
            asyncio.get_running_loop().call_soon(self._react, rounds - 1)
        else:
            self._reacting -= 1
            self._advance()

    def _advance(self) -> None:
        """Lets the next call end or start, if any may."""
        if self._impatience is not None:
            self._impatience.cancel()
            self._impatience = None
        if self._has_turn is not None or self._reacting:
            return
        while self._due and self._due[0].position in self._gone:
            heapq.heappop(self._due)
        if self._due:
            self._follow(self._due[0])
        elif self._ended:
            self._give_turn(next(iter(self._ended.values())))
        elif self._paused and len(self._paused) == len(self._attended):
            self._pause()

    def _follow(self, due: _End) -> None:
        call = self._attended.get(due.position)
        has_ended = due.position in self._ended
        if call is not None and (has_ended or due.stops_itself) and self._scope.calls >= due.calls:
            self._give_turn(call)
            return
        is_at_work = call is not None and call.work is not None and not has_ended
        if self._attended and not is_at_work:
            loop = asyncio.get_running_loop()
            self._impatience = loop.call_later(due.age + PATIENCE_SECONDS, self._give_up, due)

    def _give_up(self, due: _End) -> None:
        context = self._scope.context
        if context.translation is not None:
            self._give_turn(self._attended[due.position])
            return
        context.refuse(divergence.out_of_order(context, self._scope.agent), mismatch=True)
        context.abort()
        for call in self._attended.values():  # a replay has nothing to abort it with
            call.release()

    def _give_turn(self, call: _StandIn) -> None:
        self._has_turn = call
        call.release()

    def _pause(self) -> None:
        paused = list(self._paused.values())
        self._paused.clear()
        for call in paused:
            call.scope.report()
            call.release()
