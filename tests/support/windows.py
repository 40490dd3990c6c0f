"""What tests need in order to run on Windows too, which in CI is Windows' Python under Wine."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"

only_on_windows = pytest.mark.skipif(not WINDOWS, reason="tests/windows/test_wine.py runs it.")


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


needs_fork = not_on_windows("Windows has no fork.")
slow_on_windows = not_on_windows("It repeats one path many times, which is slow under Wine.")
needs_sh = not_on_windows("Its commands are for sh, in a sandbox that confines.")
needs_modes = not_on_windows("A Windows folder has no executable bits, links or named pipes.")

_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def interruptible(command, **how):
    """A process for `ctrl_c`, even if this one ignores that, as a job in the background does."""
    if not WINDOWS:
        return subprocess.Popen(["env", "--default-signal=INT", *command], **how)
    import ctypes

    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    return subprocess.Popen(command, creationflags=subprocess.CREATE_NO_WINDOW, **how)


def ctrl_c(process):
    if WINDOWS:  # where only a process on the same console can press it
        subprocess.run([sys.executable, "-S", "-c", _CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def terminate(process):
    """Asks it to stop, as a supervisor does. Those for Windows press Ctrl-C."""
    ctrl_c(process) if WINDOWS else process.terminate()


def lend_linux_git():
    """Under Wine, has `subprocess.run` of git start Linux's, set up as Git for Windows is."""
    run = subprocess.run

    def run_or_lend(command, **how):
        is_git = isinstance(command, list | tuple) and command[0] == "git"
        return _linux_git(command, **how) if is_git else run(command, **how)

    subprocess.run = run_or_lend


def _linux_git(command, cwd=None, env=None, input=None, check=False, text=False, **_):
    """Wine starts a Linux program, but gives it no pipes and cannot wait for it. So: files."""
    import _winapi

    def linux(word):
        word = os.fspath(word)
        return word[2:].replace("\\", "/") if re.match(r"Z:[\\/]", word) else word

    given = {name: linux(value) for name, value in (env or os.environ).items()}
    variables = [f"{name}={given[name]}" for name in given if re.match("GIT_|XDG_|HOME$", name)]
    settings = ["-c", "core.fileMode=false", "-c", "core.symlinks=false"]
    words = ["env", "-i", *variables, "/usr/bin/git", *settings, *map(linux, command[1:])]
    folder = Path(tempfile.mkdtemp())
    here = shlex.quote(linux(folder))
    script = (
        f"(cd {shlex.quote(linux(os.path.abspath(cwd or '.')))} && {shlex.join(words)}) "
        f"<{here}/in >{here}/out 2>{here}/err; echo $? >{here}/new; mv {here}/new {here}/code"
    )
    (folder / "in").write_bytes(input.encode() if isinstance(input, str) else input or b"")
    (folder / "script").write_bytes(script.encode())
    line = f'/bin/sh "{linux(folder)}/script"'
    _winapi.CreateProcess(r"Z:\bin\sh", line, None, None, False, 0, None, None, None)
    while not (folder / "code").exists():
        time.sleep(0.002)
    streams = [(folder / name).read_bytes() for name in ("out", "err")]
    streams = [data.decode() for data in streams] if text else streams
    done = subprocess.CompletedProcess(command, int((folder / "code").read_text()), *streams)
    if check:
        done.check_returncode()
    return done
