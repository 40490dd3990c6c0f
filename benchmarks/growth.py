"""Whether cost follows what changed, and not what has piled up. All figures are CPU time.

Usage: python benchmarks/growth.py [merges] [files] [chat] [tools]

It uses only the public API, so with PYTHONPATH it measures another version too. One that has no
`ab.Thread` keeps its chat by `ab.load_session` and `ab.run`.
"""

import gc
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from functools import reduce

import anabranch as ab
from anabranch.testing import ScriptedModel

QUESTION = "What should I know about this, and what would you do next? " * 2
ANSWER = "Here is what matters most, and then what I would do about it. " * 5


def seconds(work, repeat=3):
    """The least of a few tries."""
    times = []
    for _ in range(repeat):
        gc.collect()
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def show(name, sizes, figures, unit="s"):
    scale = {"s": 1, "ms": 1000}[unit]
    cells = [f"{size:,}: {f * scale:.3g} {unit}" for size, f in zip(sizes, figures, strict=True)]
    ratio = f" ({figures[1] / figures[0]:.1f} times)" if len(figures) == 2 else ""
    print(f"{name:<48}{', '.join(cells)}{ratio}", flush=True)


def talkers(count):
    base = ab.Session("Begin.")
    return base, [base.fork(f"b{n}").say(f"Finding {n}.") for n in range(count)]


def writers(count):
    base = ab.Session("Begin.", files={f"src/{n}.py": f"x = {n}\n" for n in range(count)})
    return base, [base.fork(f"b{n}").write(f"src/{n}.py", f"y = {n}\n") for n in range(count)]


def editors(count, every=3):
    """Each changes one line of a file that has `every` lines for each of them."""
    lines = [f"value_{n} = {n}\n" for n in range(count * every)]
    base = ab.Session("Begin.", files={"a.py": "".join(lines)})
    branches = []
    for n in range(count):
        at = n * every + every // 2
        edited = "".join([*lines[:at], f"edited_{n} = True\n", *lines[at + 1 :]])
        branches.append(base.fork(f"b{n}").write("a.py", edited))
    return base, branches


def one_at_a_time(base, branches):
    merged = reduce(ab.Session.merge, branches, base)
    assert not merged.conflicts
    return merged


def merges():
    for name, make, sizes in [
        ("Merges one at a time", talkers, (200, 2000)),
        ("  each with an edit of its own file", writers, (100, 1000)),
        ("  each with an edit of one file", editors, (100, 1000)),
    ]:
        cases = [make(size) for size in sizes]
        show(name, sizes, [seconds(lambda case=case: one_at_a_time(*case)) for case in cases])
    merged = one_at_a_time(*cases[-1])
    assert len({line.branch for line in merged.blame("a.py")}) == 1001
    show("Blame after those", [1000], [seconds(lambda: merged.blame("a.py"))])


def files():
    base, branches = editors(1000)
    show(
        "One merge of branches that edit one file", [1000], [seconds(lambda: base.merge(*branches))]
    )
    base, branches = editors(2, every=250_000)
    show("Two edits of a file, by its lines", [500_000], [seconds(lambda: base.merge(*branches))])


def chat_flow(compressed):
    model = ScriptedModel(lambda request: f"{uuid.uuid4()} {ANSWER}")
    agent = ab.Agent("Answer.", model=model, name="desk")
    if not compressed:
        return agent
    return ab.Sequential(ab.Compressor(model, max_tokens=2000), agent)


def turn(flow, store, name, head):
    """One turn, by a caller that holds only names. Gives the id of its result."""
    if hasattr(ab, "Thread"):
        return ab.Thread(name, store=store).send(flow, f"{head} {QUESTION}").result.id
    return ab.run(
        flow, ab.load_session(head, store=store).say(f"{head} {QUESTION}"), store=store
    ).result.id


def stored_chat(flow, store, name, turns):
    """All turns but the last are bare calls, which are quicker to make."""
    session = ab.Session()
    for number in range(turns - 1):
        session = flow(session.say(f"{number}. {QUESTION}"))
    if hasattr(ab, "Thread"):
        ab.Thread(name, store=store).rewind(session)
    return turn(flow, store, name, ab.save_session(session, store=store))


def later_turns(store, name, head, compressed):
    """Run in a new process. Prints the cost of a chat's first turn there, and of the next 20."""
    flow = chat_flow(compressed == "True")
    turn(flow, store, f"{head}/imports", stored_chat(flow, store, f"{head}/imports", 30))
    times = []
    for _ in range(21):
        began = time.process_time()
        head = turn(flow, store, name, head)
        times.append(time.process_time() - began)
    print(times[0], statistics.mean(times[1:]))


def chat():
    sizes = (200, 2000)
    for compressed in (True, False):
        figures = []
        for size in sizes:
            with tempfile.TemporaryDirectory() as store:
                head = stored_chat(chat_flow(compressed), store, "chat", size)
                command = [
                    sys.executable,
                    __file__,
                    "--turns",
                    store,
                    "chat",
                    head,
                    str(compressed),
                ]
                figures.append([float(word) for word in subprocess.check_output(command).split()])
        first, later = zip(*figures, strict=True)
        how = "with" if compressed else "without"
        show(f"A turn of a stored chat, {how} a Compressor", sizes, later, "ms")
        show("  its first in a process", sizes, first, "ms")


@ab.tool(repeatable=True)
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


class Calculator:
    @ab.tool(repeatable=True)
    def add(self, a: int, b: int) -> int:
        """Adds."""
        return a + b


def tools():
    session = ab.Session("Begin.")

    def calls(tool):
        """In milliseconds each."""
        spent = seconds(lambda: [tool().call(session, a=n, b=1) for n in range(200)], repeat=1)
        return spent * 1000 / 200

    # In turns, so that both meet the same load.
    rounds = [(calls(lambda: add), calls(lambda: Calculator().add)) for _ in range(25)]
    function, method = map(statistics.median, zip(*rounds, strict=True))
    print(f"{'A call of a tool':<48}function: {function:.3g} ms, method: {method:.3g} ms")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--turns"]:
        later_turns(*sys.argv[2:])
    else:
        for part in (merges, files, chat, tools):
            if part.__name__ in sys.argv or not sys.argv[1:]:
                part()
