"""The driver side of the benchmark: inputs, the stopwatch and the result checks.

Standard library only, because it is imported inside every driver's environment.
"""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import json
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

API_KEY = "unused"
SYSTEM_PROMPT = "You are a benchmark agent."
LOOP_PROMPT = "Call lookup until there is nothing left to look up."
LOOP_ANSWER = "done"
MESSAGE_BYTES = 200
TOOL_RESULT_BYTES = 1024
WARM_UP_MODEL = "warmup"


class _Stopwatch:
    def __init__(self) -> None:
        self._start: tuple[float, float] | None = None

    def start(self) -> None:
        if "rss_before_bytes" in _report:
            raise RuntimeError("job.timed() can be used once")
        _report["rss_before_bytes"] = _peak_rss_bytes()
        self._start = (time.perf_counter(), _cpu_seconds())

    def stop(self) -> None:
        if self._start:
            _report["wall_s"] = time.perf_counter() - self._start[0]
            _report["cpu_s"] = _cpu_seconds() - self._start[1]
            _report["rss_bytes"] = _peak_rss_bytes()
            self._start = None


_report: dict[str, Any] = {}
_stopwatch = _Stopwatch()


class Unsupported(Exception):
    """Raised by a driver whose system cannot run the workload. Printed as "n/a"."""


def _text(seed: str, size: int) -> str:
    """Text that is the same on every run, differs by seed and needs no JSON escaping."""
    return hashlib.shake_128(seed.encode()).hexdigest(size // 2)


def tool_result(step: int) -> str:
    return _text(f"tool {step}", TOOL_RESULT_BYTES)


def history_text(index: int) -> str:
    return _text(f"message {index}", MESSAGE_BYTES)


def chat_prompt(thread: str, turn: int) -> str:
    return f"{thread} {_text(f'{thread} {turn}', MESSAGE_BYTES)}"[:MESSAGE_BYTES]


def answer_to(prompt: str) -> str:
    return f"answer to {prompt}"


@dataclass
class Job:
    """One workload for one driver."""

    function: str
    """The driver function to call: "loop", "fanout", "fork" or "chat"."""
    size: int
    """The number of tool steps, agents, forks or threads."""
    history_size: int
    base_url: str
    model: str
    data_dir: Path | None
    """An empty directory to persist into, or None to stay in memory."""
    variant: str
    """Selects a configuration when one driver file serves several table rows."""
    fork_seconds: float
    """How long `prompts()` keeps handing out forks."""
    stream: bool = False
    """Whether `loop` must stream its replies, and read what is streamed."""
    turns: int = 0
    """How many messages each thread of `chat` is sent."""

    def history(self) -> list[dict[str, str]]:
        """Chat messages that alternate user and assistant, ending with the assistant."""
        roles = ("user", "assistant")
        return [
            {"role": roles[i % 2], "content": history_text(i)} for i in range(self.history_size)
        ]

    def prompts(self) -> Iterator[str]:
        """One user message for each agent or fork. Forks end early when their time is up."""
        deadline = time.perf_counter() + self.fork_seconds
        for i in range(self.size):
            _report["prompts"] = i + 1
            yield f"task {i}"
            if self.function == "fork" and time.perf_counter() >= deadline:
                return

    def messages(self) -> Iterator[tuple[str, str]]:
        """A thread's name and its next message. Every thread has a turn before any has another."""
        for turn in range(self.turns):
            for i in range(self.size):
                yield f"thread-{i}", chat_prompt(f"thread-{i}", turn)

    @property
    def sample(self) -> tuple[int, ...]:
        """The forks to read back once the stopwatch has stopped."""
        forks = _report.get("prompts", self.size)
        return (0, forks // 2, forks - 1)

    def lookup(self, step: int) -> str:
        """The body of the one tool. It also notes whether the run is saved as it goes."""
        if self.data_dir and step in (0, self.size - 1):
            _report.setdefault("disk_during_run", []).append(_disk_bytes(self.data_dir))
        return tool_result(step)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Measure the enclosed block. Imports and set-up stay outside it."""
        if self.model != WARM_UP_MODEL:
            _stopwatch.start()
        yield
        _stopwatch.stop()


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _peak_rss_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts from the parent's size, which would hide a small driver's.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def _disk_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def _problem(job: Job, result: object) -> str | None:
    """Say what is wrong with the driver's result, if anything."""
    expected: object
    if job.function == "loop":
        expected = LOOP_ANSWER
    elif job.function == "fanout":
        expected = [answer_to(prompt) for prompt in job.prompts()]
    elif job.function == "chat":
        expected = [answer_to(prompt) for _, prompt in job.messages()]
    else:
        shared = [message["content"] for message in job.history()]
        expected = [[*shared, f"task {i}"] for i in job.sample]
    if "wall_s" not in _report:
        return "job.timed() was not used"
    if result != expected:
        return f"wrong result: {result!r:.100}"
    if job.function == "loop" and job.data_dir:
        sizes = _report.get("disk_during_run", [0])
        if sizes[-1] - sizes[0] < job.size * TOOL_RESULT_BYTES // 4:
            return "steps were not written to disk as the run went"
    return None


def _run(driver_path: str, job: Job) -> object:
    # Loaded under a fixed name, so that drivers/agno.py does not shadow the package agno.
    spec = importlib.util.spec_from_file_location("bench_driver", driver_path)
    assert spec and spec.loader
    driver = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(driver)
    if not hasattr(driver, job.function):
        raise Unsupported(f"the driver has no {job.function}()")
    function = getattr(driver, job.function)
    # Imports that wait for the first call are counted once, in `cold`, which has no size.
    warm_up = replace(job, size=1, history_size=2, model=WARM_UP_MODEL, data_dir=None)
    if job.function == "chat":  # which has no form without a store
        warm_up = replace(warm_up, turns=2, data_dir=Path("warm-up").absolute())
        Path("warm-up").mkdir()
    jobs = [warm_up, job] if job.size else [job]
    if not inspect.iscoroutinefunction(function):
        return [function(one) for one in jobs][-1]
    import asyncio

    async def in_one_loop() -> object:
        return [await function(one) for one in jobs][-1]

    return asyncio.run(in_one_loop())


def main() -> None:
    """Entry point of a driver process: DRIVER_PATH JOB_JSON REPORT_PATH."""
    driver_path, job_json, report_path = sys.argv[1:]
    fields = json.loads(job_json)
    job = Job(**{**fields, "data_dir": fields["data_dir"] and Path(fields["data_dir"])})

    def finish(status: str, note: str = "") -> None:
        _stopwatch.stop()
        Path(report_path).write_text(json.dumps({**_report, "status": status, "note": note}))

    def on_timeout(*_: object) -> None:
        finish("timeout")
        os._exit(1)

    signal.signal(signal.SIGTERM, on_timeout)
    try:
        problem = _problem(job, _run(driver_path, job))
    except Unsupported as reason:
        finish("n/a", str(reason))
    else:
        finish("invalid" if problem else "ok", problem or "")
