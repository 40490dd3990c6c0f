"""Running a command so that all of its processes can be ended.

Windows has no process groups to signal, and a child outlives its parent. A job object holds a
process and all that it starts, and ends them when its handle closes, so also if we are killed.
"""

from __future__ import annotations

import ctypes
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from ctypes import wintypes
from typing import IO

from anabranch.sandboxes._protocol import Command, Output

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE
_kernel.OpenProcess.restype = wintypes.HANDLE

_SUSPENDED = 0x4
_ALL_ACCESS = 0x1FFFFF
_ACCOUNTING = 1
_EXTENDED_LIMITS = 9
_LIMIT_PROCESS_MEMORY = 0x100
_KILL_ON_CLOSE = 0x2000
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10.0


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION"""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("priorities", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("process_memory", ctypes.c_size_t),
        ("other_memory", ctypes.c_size_t * 3),
    )


class _Accounting(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION"""

    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("totals", wintypes.DWORD * 2),
        ("active", wintypes.DWORD),
        ("terminated", wintypes.DWORD),
    )


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class _Job:
    def __init__(self, memory: int) -> None:
        self._handle = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        limits = _Limits(flags=_KILL_ON_CLOSE | _LIMIT_PROCESS_MEMORY, process_memory=memory)
        given = ctypes.byref(limits), ctypes.sizeof(limits)
        _checked(_kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, *given))

    def adopt(self, pid: int) -> None:
        """Takes in a process that was started suspended, and lets it run."""
        process = wintypes.HANDLE(_checked(_kernel.OpenProcess(_ALL_ACCESS, False, pid)))
        try:
            _checked(_kernel.AssignProcessToJobObject(self._handle, process))
            ctypes.windll.ntdll.NtResumeProcess(process)
        finally:
            _kernel.CloseHandle(process)

    def end(self) -> None:
        """Waits too: until a process has gone, its files cannot be moved or removed."""
        _kernel.TerminateJobObject(self._handle, 1)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._active() and time.monotonic() < deadline:
            time.sleep(0.005)
        _kernel.CloseHandle(self._handle)

    def _active(self) -> int:
        found = _Accounting()
        place = ctypes.byref(found), ctypes.sizeof(found)
        _kernel.QueryInformationJobObject(self._handle, _ACCOUNTING, *place, None)
        return int(found.active)


def run(
    line: str, folder: str, env: Mapping[str, str], memory: int, command: Command
) -> int | None:
    """The exit code, or None if it timed out or was stopped."""
    with tempfile.TemporaryFile() as stdin:
        stdin.write(command.stdin)
        stdin.seek(0)
        # With a console of its own, it does not get the user's Ctrl-C.
        process = subprocess.Popen(
            line,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            cwd=folder,
            env=env,
            creationflags=_SUSPENDED | subprocess.CREATE_NO_WINDOW,
        )
        streams = (process.stdout, command.stdout), (process.stderr, command.stderr)
        readers = [threading.Thread(target=_drain, args=pair, daemon=True) for pair in streams]
        for reader in readers:
            reader.start()
        try:
            return _supervise(process, _Job(memory), command)
        finally:
            process.kill()  # if it never came into the job
            for reader in readers:
                reader.join(_GRACE_SECONDS)


def _supervise(process: subprocess.Popen[bytes], job: _Job, command: Command) -> int | None:
    deadline = time.monotonic() + command.timeout
    try:
        job.adopt(process.pid)
        while time.monotonic() < deadline and not command.stop.is_set():
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_SECONDS)
        return None
    finally:
        job.end()


def _drain(pipe: IO[bytes], output: Output) -> None:
    with pipe:
        while data := pipe.read(65_536):
            output.write(data)
