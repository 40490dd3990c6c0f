"""Lends boxes to commands: few of them, kept warm, and replaced when they die.

A run may have a thousand branches, and a box is dear to open. So a branch owns no box. It borrows
one for each command, preferably the one that still has its chain's scratch. Only a box with
background processes is set aside for its chain, and it is closed when that cannot go on.

Boxes block, so each command has a thread, and a thread cannot be cancelled. A caller that is
cancelled asks it to stop instead. It waits only if the command has begun, since then there are
changes to collect; a box that is still being opened is left to finish on its own.
"""

from __future__ import annotations

import asyncio
import atexit
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from anabranch import _bridge, _plugins
from anabranch._net.gate import Gate
from anabranch._platform import WINDOWS, around_fork
from anabranch._session.placement import Sandbox
from anabranch.sandboxes._furnish import Belongings
from anabranch.sandboxes._mirror import Mirror
from anabranch.sandboxes._options import Limits
from anabranch.sandboxes._protocol import Backend, Chain, Nearby

T = TypeVar("T")

BUILTIN = {
    "local": f"anabranch.sandboxes.{'_windows' if WINDOWS else '_local'}.backend:Local",
    "docker": "anabranch.sandboxes._docker.backend:Docker",
    "opensandbox": "anabranch.sandboxes._opensandbox:OpenSandbox",
}

MAX_SET_ASIDE = 64

_lock = threading.Lock()
_pools: dict[Sandbox, BoxPool] = {}
_belongings: weakref.WeakKeyDictionary[Chain, Belongings] = weakref.WeakKeyDictionary()


class Loan:
    """One use of a slot, as both its thread and its caller see it."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.began = False
        self.ended: Future[None] = Future()

    def begin(self) -> bool:
        """Whether to start the command. If so, a caller that cancels will wait for its end."""
        self.began = True
        return not self.stop.is_set()


class BoxSlot:
    """One of a pool's places for a box."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._mirror: Mirror | None = None
        self._served: weakref.ref[Chain] | None = None
        self.loan: Loan | None = None
        self.switched = threading.Event()
        """Set once the current loan has put the scratch of the chain before it aside."""

    @property
    def chain(self) -> Chain | None:
        """The chain whose scratch is here, if it can still go on."""
        return self._served() if self._served else None

    @property
    def has_processes(self) -> bool:
        chain = self.chain
        has = _belongings.get(chain) if chain else None
        return bool(has and has.processes.labels)

    def enter(self, chain: Chain, sandbox: Sandbox) -> tuple[Mirror, Belongings]:
        """The box, opened if need be, with the scratch of this chain and no other."""
        if self._mirror is None:
            self._mirror = Mirror(self.backend.open(sandbox))
        box = self._mirror.box
        box.ready(sandbox)
        if self.chain is not chain:
            self._mirror.switch(chain)
            self._served = weakref.ref(chain)
            is_kept = box.has_scratch() if isinstance(box, Nearby) else self.backend.keeps_scratch
            if not is_kept:
                _belongings.pop(chain, None)
        self.switched.set()
        return self._mirror, _belongings.setdefault(chain, Belongings())

    def let_go(self) -> None:
        """From now on the chain has nothing here."""
        if chain := self.chain:
            _belongings.pop(chain, None)
        self._served = None

    def close(self) -> None:
        self.let_go()
        mirror = self._mirror
        self._mirror = None
        if mirror is not None:
            # A box that cannot be closed has usually died, and the cause of that matters more.
            with suppress(Exception):
                mirror.box.close()


class BoxPool:
    """The boxes of one back end."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._gate = Gate(backend.concurrency)
        self._lock = threading.Lock()
        self._latest: weakref.WeakKeyDictionary[Chain, Loan] = weakref.WeakKeyDictionary()
        self._slots: list[BoxSlot] = []
        self._idle: list[BoxSlot] = []
        """Longest unused first."""
        self._aside: dict[BoxSlot, weakref.ref[Chain]] = {}
        """Those with background processes, longest unused first. They are not among `_slots`."""
        self._orphans: SimpleQueue[BoxSlot | weakref.ref[Chain] | None] = SimpleQueue()
        self._reaper = threading.Thread(target=self._reap, name="anabranch-reaper", daemon=True)

    async def use(self, chain: Chain, loan: Loan, work: Callable[[BoxSlot], T]) -> T:
        """Runs `work` on a thread. Cancelling stops it, and waits if its command has begun."""
        await self._gate.acquire()
        try:
            return await _bridge.in_thread(lambda: self._work(chain, loan, work))
        except asyncio.CancelledError:
            loan.stop.set()
            while loan.began and not loan.ended.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(asyncio.wrap_future(loan.ended))
            raise

    def _work(self, chain: Chain, loan: Loan, work: Callable[[BoxSlot], T]) -> T:
        with self._lock:
            earlier = self._latest.get(chain)
            self._latest[chain] = loan
        if earlier:  # If it was cancelled, it may still be making its box ready.
            earlier.ended.result()
        with self._lock:
            slot = self._choose(chain)
            slot.loan = loan
            slot.switched = threading.Event()
            evicting = [s.switched for s in self._slots if s.chain is chain and s is not slot]
        try:
            for switched in evicting:  # Its scratch is being put aside this very moment.
                switched.wait()
            return work(slot)
        except BaseException:
            slot.close()  # Nobody knows what it holds now.
            raise
        finally:
            slot.switched.set()
            self._give_back(slot, chain)
            self._gate.release()
            loan.ended.set_result(None)

    def _give_back(self, slot: BoxSlot, chain: Chain) -> None:
        with self._lock:
            is_surplus = len(self._slots) > self.backend.concurrency
            if not slot.has_processes:
                # One that is back from being set aside may be one too many.
                spare = [each for each in self._idle if is_surplus and each.chain is None]
                if spare:
                    self._idle.remove(spare[0])
                    self._slots.remove(spare[0])
                    spare[0].close()
                self._idle.append(slot)
                return
            if self._reaper.ident is None:
                self._reaper.start()
            self._slots.remove(slot)
            # A chain may be freed at any point of any thread, where only this queue is safe to use.
            self._aside[slot] = weakref.ref(chain, self._orphans.put)
            oldest = next(iter(self._aside)).chain
            is_crowded = len(self._aside) > MAX_SET_ASIDE
        if is_crowded:
            self.retire(oldest)

    def retire(self, chain: Chain | None) -> None:
        """Has the box closed that is set aside for a chain; with None, those of freed chains."""
        with self._lock:
            for slot in [each for each in self._aside if each.chain is chain]:
                del self._aside[slot]
                slot.let_go()
                self._orphans.put(slot)

    def _reap(self) -> None:
        while orphan := self._orphans.get():
            if isinstance(orphan, BoxSlot):
                orphan.close()
            else:
                self.retire(None)

    def _choose(self, chain: Chain) -> BoxSlot:
        """The chain's own box, else one that no chain needs, else another chain's or a new one."""
        for slot in self._aside:
            if slot.chain is chain:
                del self._aside[slot]
                self._slots.append(slot)
                return slot
        own = [slot for slot in self._idle if slot.chain is chain]
        spare = [slot for slot in reversed(self._idle) if slot.chain is None]
        full = len(self._slots) >= self.backend.concurrency
        # Another chain's box is taken if that costs it nothing, or if there is no choice.
        taken = self._idle if self.backend.keeps_scratch or full else []
        if candidates := own or spare or taken:
            slot = candidates[0]
            self._idle.remove(slot)
            return slot
        self._slots.append(BoxSlot(self.backend))
        return self._slots[-1]

    def close(self) -> None:
        loans = [slot.loan for slot in self._slots if slot.loan]
        for loan in loans:
            loan.stop.set()
        wait([loan.ended for loan in loans], timeout=10)
        with self._lock:
            slots = [*self._slots, *self._aside]
            self._aside.clear()
        for slot in slots:
            slot.close()
        if self._reaper.ident is not None:
            self._orphans.put(None)
            self._reaper.join()


def pool_for(sandbox: Sandbox) -> BoxPool:
    """Placements that differ only in what each command is told share their boxes."""
    options = {k: v for k, v in sandbox.options.items() if k not in Limits.__struct_fields__}
    key = Sandbox(sandbox.spec, **options)  # type: ignore[arg-type]
    with _lock:
        if key not in _pools:
            name, _, argument = sandbox.spec.partition(":")
            make_backend = _plugins.find("sandboxes", name, BUILTIN)
            _pools[key] = BoxPool(make_backend(argument, **options))
        return _pools[key]


def end_processes_of(chain: Chain) -> None:
    """It does not wait for them. The chain's scratch goes with them, if there are any."""
    for pool in list(_pools.values()):
        pool.retire(chain)


@atexit.register
def close_pools() -> None:
    while _pools:
        _pools.popitem()[1].close()


def _disown() -> None:
    """A forked child must neither use nor close its parent's boxes."""
    global _lock
    _lock = threading.Lock()
    _pools.clear()


around_fork(after_in_child=_disown)
