"""Counting work, since no test may depend on the machine being quick."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def lines_run():
    """Counts the lines of Python that this thread runs."""
    tally = SimpleNamespace(count=0)

    def trace(frame, event, arg):
        tally.count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield tally
    finally:
        sys.settrace(before)


def work_of(function, *args):
    with lines_run() as tally:
        function(*args)
    return tally.count
