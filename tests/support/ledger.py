"""Tools that leave a trace outside the store, and ways to settle and compare runs."""

import anabranch as ab
from anabranch.stores import open_store

GO = ab.Session("go")


def effect(log, name="pay", *, raises=None, **options):
    """A tool that is not repeatable. Each call adds its name and amount to the log."""

    def work(amount: int = 1) -> str:
        log.append(f"{name} {amount}")
        if raises is not None:
            raise raises
        return f"{name} done"

    return ab.tool(work, name=name, **options)


def broken(error=KeyError):
    """A function that raises until its `mend` is called."""
    mended = []

    def check():
        if not mended:
            raise error("broken")

    check.mend = lambda: mended.append(True)
    return check


def settle(run, answer="yes"):
    for item in run.pending:
        run.answer(item.id, answer) if item.kind == "question" else run.approve(item.id)
    return run.id


def all_of(id):
    """Everything that the store holds about a run."""
    store = open_store(None)
    return store.run(id), store.rows(id)


def texts(run):
    return [chunk.text for chunk in run.result.chunks]
