"""Loaded by each Python that the tests start under Wine.

Wine 8 loses about one in 4,000 of the wake-ups that a thread sends to an idle asyncio loop, also in
a program that uses only the standard library. So no loop here sleeps for long.
"""

from asyncio.windows_events import IocpProactor

LONGEST_SECONDS = 0.1
select = IocpProactor.select


def select_briefly(self, timeout=None):
    return select(self, LONGEST_SECONDS if timeout is None else min(timeout, LONGEST_SECONDS))


IocpProactor.select = select_briefly
