"""Plain asyncio in a workflow: `gather`, `TaskGroup`, `wait_for` and the rest.

Async code sees more of its calls than their results. It learns in which order they end, and it can
cancel them. Both depend on timing, and both steer it. So each call that it makes runs in a task of
its own, behind a stand-in that the code awaits, and the stand-ins of one scope take turns:

- One call ends at a time, which is recorded, and the code gets a few rounds of the loop to react.
- On a resume or a replay, the recorded ends come first, in their order.
- A call that the code cancelled is recorded as stopped. It never runs again: it only waits to be
  cancelled as before, by the same failure or by the code's own timer. Only an idle worker repeats
  its recorded calls first, since the code may wait for those, as `Queue.join` does.
- A call that pauses keeps that to itself until the others have ended or paused too. A `TaskGroup`
  would take the pause for a failure, and cancel them.

`floor.py` keeps the order between scopes, and between ends and the code's own timers.
"""

from __future__ import annotations

import asyncio
import heapq
import time
from collections.abc import Awaitable
from contextvars import Context
from typing import Any, TypeVar

from anabranch._bridge import caught, outlast, running_loop, stop
from anabranch._run import divergence, faults
from anabranch._run.effect import Effect
from anabranch._run.ends import End, end_of, end_value
from anabranch._run.floor import ROUNDS_TO_REACT, floor_of
from anabranch._run.retry import Setback, Source
from anabranch._run.scope import HELD, Body, Paused, Scope
from anabranch._run.states import Kind, ScopeState
from anabranch._run.timers import Timer, Timers, observer
from anabranch.errors import Timeout

T = TypeVar("T")

PATIENCE_SECONDS = 10.0
"""Changed code may never do what a recorded end waits for, such as cancel its call. This much later
than it did so before, we conclude that the code has changed."""


class _StandIn:
    """One call, from the side of the code that awaits it."""

    def __init__(self, scope: Scope, recorded: End | None, failures: int) -> None:
        self.scope = scope
        self.recorded = recorded
        self.failures = failures
        """How many of its siblings had failed when it began."""
        self.began = time.monotonic()
        self.work: asyncio.Task[Any] | None = None
        self.retracing: asyncio.Task[Any] | None = None
        """In place of `work`, for a worker that was stopped while idle."""
        self.turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def release(self) -> None:
        if not self.turn.done():
            self.turn.set_result(None)


class Turns:
    """The calls of one scope whose code is a user's, and async."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.ends: list[str] = []
        """The keys of the ends that the code has learned of, in that order."""
        self._failures = 0
        self._began = time.monotonic()
        self.timers = Timers()
        self._tied: list[Timer] = []
        """Those that fell due while the code was learning of an end."""
        self._floor = None if scope.loose else floor_of(scope.context)
        self._host: asyncio.Task[Any] | None = None
        """The task in which the code runs, while it does."""
        self._has_left = False
        self._pauses_too = False

        self._due: list[End] = []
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
            for end in filter(None, map(end_of, ended)):
                self._expect(end)

    def _expect(self, end: End) -> None:
        assert self._floor is not None
        heapq.heappush(self._due, end)
        self._floor.expect(self, end)

    def expects(self, position: int) -> bool:
        may_be_called = not self._has_left or position in self._attended
        return may_be_called and position not in self._gone

    @property
    def has_paused_calls(self) -> bool:
        return bool(self._paused)

    @property
    def awaits_one_call(self) -> bool:
        return len(self._attended) == 1 and not self.timers.pending()

    async def host(self, code: Awaitable[T]) -> T:
        """Runs the scope's own code."""
        if self._floor is None:
            return await code
        task = self._host = asyncio.current_task()
        assert task is not None
        self._has_left = False
        self._floor.join(self)
        outer = observer.get()
        observer.set(self)
        try:
            return await code
        except asyncio.CancelledError:
            if self._pauses_too and not task.uncancel():
                raise Paused from None
            raise
        finally:
            observer.set(outer)
            self._host = None
            self._has_left = True
            if running_loop():  # else the collector is closing a forgotten coroutine
                self._floor.leave(self)

    def pause_too(self) -> None:
        """Unwinds code that waits for something that only a paused task would do."""
        if self._host is None or self._attended:
            return
        if self._pauses_too:  # it has swallowed the last cancellation
            self._host.uncancel()
        self._pauses_too = True
        self.scope.paused_on(HELD)
        self._host.cancel()

    def timer_set(self, timer: Timer) -> None:
        assert self._floor is not None
        self._floor.timer_set(self, timer)

    def timer_due(self, timer: Timer) -> None:
        assert self._floor is not None
        if self._has_left:
            timer.ring()
        elif self._has_turn is not None or self._reacting:  # a tie could not be replayed
            self._tied.append(timer)
        else:
            self._floor.timer_due(self, timer)

    def task_done(self, task: asyncio.Task[Any]) -> None:
        """Code that is being unwound cannot collect its tasks, so asyncio must not blame it."""
        context = self.scope.context
        is_rehearsal = context.checking or context.translation is not None
        if not task.cancelled() and (is_rehearsal or self._is_overtaken()):
            task.exception()

    @property
    def _follows_the_record(self) -> bool:
        """Whether the code is expected to make the recorded calls at the recorded positions."""
        return not self.scope.loose and self.scope.context.translation is None

    def called(self, child: Scope) -> None:
        if not self._due:
            return
        if self._recorded_names.get(child.position, child.path) != child.path:
            self._gone.update(self._recorded_names)  # other code, so the old order says nothing
            self._stir()
        self.advance()

    async def attend(self, child: Scope, body: Body[T]) -> T:
        """Makes a call, and gives its result or raises its exception when its turn comes."""
        task = asyncio.current_task()
        assert task is not None
        if self.scope.has_ended:  # a task that nobody awaited, and that had not started
            raise asyncio.CancelledError
        if self._is_beyond_its_stop(child):
            await asyncio.get_running_loop().create_future()
        if task is not self._host and self.scope.place is not None:
            self.scope.place.tasks.add(child.position)
        call = _StandIn(child, self._recorded_end(child), self._failures)
        self._attended[child.position] = call
        self.scope.running.add(task)
        self._stir()
        outer = observer.get()
        observer.set(None)
        try:
            outcome = await self._outcome(call, body)
        except asyncio.CancelledError as cancellation:
            await self._stop(call, cancellation)
            raise
        finally:
            self.scope.running.discard(task)
            self._leave(call)
            observer.set(outer)
        if isinstance(outcome, BaseException):
            raise outcome
        result: T = outcome
        return result

    def _is_beyond_its_stop(self, child: Scope) -> bool:
        end = end_of(self.scope.place)
        is_on_record = child.place is not None and not child.place.is_empty
        if end is None or not end.was_idle or is_on_record:
            return False
        translation = self.scope.context.translation
        return translation is None or not translation.is_inserted(child.path)

    @property
    def is_idle(self) -> bool:
        """Whether the code waits for neither a call, a person nor a timer."""
        is_waiting = self._attended or self.scope.waiting or self.timers.pending()
        return self._host is not None and not is_waiting

    def _recorded_end(self, child: Scope) -> End | None:
        end = None if self.scope.loose else end_of(child.place)
        if end is not None and not self._follows_the_record:
            # An upgrade has matched it by name, and the code may have gained or lost calls.
            end = end._replace(position=child.position, calls=0, age=end.seconds)
            self._expect(end)
        return end

    async def _outcome(self, call: _StandIn, body: Body[Any]) -> Any:
        child = call.scope
        if call.recorded is not None and call.recorded.stopped:
            return await self._stay_stopped(call, body)
        call.work = asyncio.create_task(caught(child.run(body, attended=True)))
        self.advance()
        await self._until(call.work, call)
        outcome = asyncio.CancelledError() if call.work.cancelled() else call.work.result()

        if isinstance(outcome, Paused):
            self._note_pause(call)
        elif self._is_recordable(outcome):
            self._ended[child.position] = call
        else:
            return outcome
        self.advance()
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
        return not is_exit and self.scope.context.fatal is None

    async def _stay_stopped(self, call: _StandIn, body: Body[Any]) -> BaseException:
        """Waits to be cancelled. It returns only under code that no longer does so."""
        if self._may_retrace(call):
            call.retracing = asyncio.create_task(self._retrace(call, body))
        else:
            call.scope.close()
        self.advance()
        await self._until(call.turn, call)
        await self._stop_retracing(call)
        if (fatal := self.scope.context.fatal) is not None:
            return fatal
        if call.scope.state is ScopeState.PAUSED:
            return Paused()
        error = Timeout("This call was stopped before it ended, and so it stays.")
        self._record_stop(call, error)
        return error

    def _may_retrace(self, call: _StandIn) -> bool:
        """Not if its clean-up made calls, which a second cancellation would come to again."""
        journal = self.scope.context.journal
        place = call.scope.place
        if journal is None or place is None or not (call.recorded and call.recorded.was_idle):
            return False
        marks = (one for one in journal.trails.values() if one.record.kind is Kind.CLEANUP)
        return all(mark.scope != place.path for mark in marks)

    async def _retrace(self, call: _StandIn, body: Body[Any]) -> None:
        outcome = await caught(call.scope.run(body, attended=True))
        if self.scope.context.fatal is not None:
            call.release()
        elif isinstance(outcome, Paused) and call.scope.position in self._attended:
            self._note_pause(call)
            self.advance()

    def _note_pause(self, call: _StandIn) -> None:
        self._gone.add(call.scope.position)
        self._paused[call.scope.position] = call
        self._stir()

    async def _stop_retracing(self, call: _StandIn) -> None:
        if call.retracing is not None:
            call.scope.mark(ScopeState.CANCELLED)
            await stop({call.retracing})

    async def _until(self, future: asyncio.Future[Any], call: _StandIn) -> None:
        """A call that ended in time before does so again, in any slow replay or upgrade."""
        ended_before = call.recorded is not None and not call.recorded.stopped
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError:
                was_in_time = ended_before or self._replays_a_pause(call)
                insists = was_in_time and not self.scope.has_ended
                if not insists or self._is_overtaken():
                    raise

    def _replays_a_pause(self, call: _StandIn) -> bool:
        """Whether the call has no end on record because the run is waiting inside it."""
        context = self.scope.context
        if not context.replaying or context.finished or call.recorded is not None:
            return False
        assert context.journal is not None
        waiting = (t for t in context.journal.trails.values() if t.waits_on and t.result is None)
        return any(trail.scope.startswith(call.scope.path) for trail in waiting)

    def _is_overtaken(self) -> bool:
        """Whether the scope's code is itself being stopped, so that it has no choice now."""
        scope = self.scope
        context = scope.context
        is_cut_off = scope.was_told_to_stop or scope.state is ScopeState.STOPPED
        return bool(is_cut_off or scope.waiting or context.fatal or context.is_interrupted())

    async def _stop(self, call: _StandIn, cancellation: BaseException) -> None:
        self._record_stop(call, cancellation)
        self._ended.pop(call.scope.position, None)
        self._paused.pop(call.scope.position, None)
        if call.work is None:
            await self._stop_retracing(call)
            return
        follows_a_failure = self._failures > call.failures or self.scope.state is ScopeState.FAILED
        try:
            if follows_a_failure and not call.work.done():
                await call.scope.halt()
        finally:
            call.scope.mark(ScopeState.CANCELLED)
            await self._unwind(call.work)
        fell_short = call.scope.state in (ScopeState.FAILED, ScopeState.STOPPED)
        if fell_short and (follows_a_failure or self.scope.is_being_stopped):
            call.scope.report(unseen=True)

    async def _unwind(self, work: asyncio.Task[Any]) -> None:
        """Cancels a call, and waits for its clean-up. Only a further cancellation cuts that short.

        The scope's end is none: it cancels whatever is left, as after a `gather` that was stopped.
        """
        if work.cancel() and not self.scope.has_ended:
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:
                if not self.scope.has_ended:
                    work.cancel()
        await outlast([work])

    def _record_stop(self, call: _StandIn, error: BaseException) -> None:
        self.scope.suffer(Setback(error, source=Source.STOP))
        self._record(call, ScopeState.STOPPED, error)

    def _record(
        self, call: _StandIn, state: ScopeState, error: BaseException | None = None
    ) -> None:
        if self.scope.loose or self._is_overtaken():
            return
        effect = Effect(call.scope, Kind.END)
        self.ends.append(effect.key)
        if (translation := self.scope.context.translation) is not None:
            translation.note_end(call.scope.path, effect.key)
        rings = self._floor.take_rings() if self._floor else []
        if call.recorded is None or not self._follows_the_record:
            effect.record.seconds = time.monotonic() - call.began
            # A lone call that returned had no rival, so the next effect need not wait for its row.
            decisive = state is not ScopeState.RETURNED or len(self._attended) > 1 or bool(rings)
            effect.record.fault = faults.capture(error) if isinstance(error, Timeout) else None
            if state is ScopeState.STOPPED and self._was_idle(call):
                effect.record.info = {"idle": True}
            value = end_value(state, self.scope.calls, time.monotonic() - self._began, rings)
            effect.put_aside(value, decisive=decisive)

    def _was_idle(self, call: _StandIn) -> bool:
        if call.recorded is not None and call.recorded.stopped:
            return call.recorded.was_idle
        inner = call.scope.attendant
        return isinstance(inner, Turns) and inner.is_idle

    def _leave(self, call: _StandIn) -> None:
        position = call.scope.position
        del self._attended[position]
        self._ended.pop(position, None)
        self._paused.pop(position, None)
        if call.recorded is not None:
            self._gone.add(position)
        if self._has_turn is call:
            self._has_turn = None
        self._stir()
        self._reacting += 1
        self._react(ROUNDS_TO_REACT if self._attended else 0)

    def _stir(self) -> None:
        if self._floor is not None:
            self._floor.stir()

    def _is_admitted(self, seq: int | None = None) -> bool:
        return self._floor is None or self._floor.admits(self, seq)

    def _react(self, rounds: int) -> None:
        if rounds:
            asyncio.get_running_loop().call_soon(self._react, rounds - 1)
        else:
            self._reacting -= 1
            self.advance()

    def advance(self) -> None:
        """Lets the next call end or start, if any may."""
        if self._impatience is not None:
            self._impatience.cancel()
            self._impatience = None
        if self._has_turn is not None or self._reacting:
            return
        while self._tied:
            self.timer_due(self._tied.pop(0))
        while self._due and self._due[0].position in self._gone:
            heapq.heappop(self._due)
        if self._due:
            self._follow(self._due[0])
        elif self._ended:
            if self._is_admitted():
                self._give_turn(next(iter(self._ended.values())))
        elif self._paused and len(self._paused) == len(self._attended):
            self._pause()

    def _follow(self, due: End) -> None:
        call = self._attended.get(due.position)
        has_ended = due.position in self._ended
        if call is not None and (has_ended or due.stops_itself) and self.scope.calls >= due.calls:
            if self._is_admitted(due.seq):
                self._give_turn(call)
            return
        is_at_work = call is not None and call.work is not None and not has_ended
        if self._attended and not is_at_work:
            loop = asyncio.get_running_loop()
            patience = due.age + PATIENCE_SECONDS
            self._impatience = loop.call_later(patience, self._give_up, due, context=Context())

    def _give_up(self, due: End) -> None:
        context = self.scope.context
        if context.translation is not None:
            self._give_turn(self._attended[due.position])
            return
        context.refuse(divergence.out_of_order(context, self.scope.agent), mismatch=True)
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
