"""Runs one command, under Landlock if asked, and ends every process that it starts.

This is a script for `python -I -S`. It starts for every command, so it imports next to nothing.
Its arguments are two descriptors. From the first it reads what to do; a further byte, or the
death of the writer, stops the command. To the second it writes why the command could not start.
"""

import marshal
import os
import select
import sys

LINUX = sys.platform == "linux"
if LINUX:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_SET_SECCOMP, _SET_SUBREAPER, _NO_NEW_PRIVILEGES = 22, 36, 38
_EXECUTE, _WRITE, _READ, _LIST, _TRUNCATE, _IOCTL = 1, 2, 4, 8, 1 << 14, 1 << 15
_MAKE_DEVICE, _CONNECT = 1 << 6 | 1 << 11, 1 << 16
_FOR_FILES = _EXECUTE | _WRITE | _READ | _TRUNCATE | _IOCTL
_SCOPES = 3  # Abstract sockets and signals.
_KILL, _PIPE, _FILE_SIZE = 9, 13, 25


def call(function: str, *arguments: "int | bytes") -> int:
    wide = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = getattr(libc, function)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def landlock_version() -> int:
    try:
        return call("syscall", _CREATE_RULESET, 0, 0, 1) if LINUX else 0
    except OSError:
        return 0


def word(value: int, size: int = 8) -> bytes:
    return value.to_bytes(size, sys.byteorder)


def confine(readable: "list[str]", writable: "list[str]", seccomp: bytes) -> None:
    version = landlock_version()
    handled = (1 << 15) - 1 | (_IOCTL if version >= 5 else 0) | (_CONNECT if version >= 9 else 0)
    attributes = word(handled) + word(0) + word(_SCOPES if version >= 6 else 0)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for paths, rights in ((readable, _EXECUTE | _READ | _LIST), (writable, ~_MAKE_DEVICE)):
        for path in filter(os.path.exists, paths):
            allowed = rights & handled & (-1 if os.path.isdir(path) else _FOR_FILES)
            rule = word(allowed) + word(os.open(path, os.O_PATH), 4)
            call("syscall", _ADD_RULE, ruleset, 1, rule, 0)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    call("capset", word(0x20080522, 4) + word(0, 4), bytes(24))
    steps = ctypes.create_string_buffer(seccomp)
    call("prctl", _SET_SECCOMP, 2, word(len(seccomp) // 8) + word(ctypes.addressof(steps)), 0, 0)


def children() -> "list[int]":
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if LINUX else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def kill(pid: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, _KILL)
    except OSError:
        pass


def end_descendants() -> None:
    """Orphans become our children, so there are no descendants once there are no children."""
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in (living := children()):
                    kill(-pid)
                    kill(pid)
                for pid in living:
                    os.waitpid(pid, 0)
    except ChildProcessError:
        return


def read(descriptor: int, size: int) -> bytes:
    """Unbuffered, so that an order to stop stays in the pipe."""
    data = b""
    while len(data) < size and (more := os.read(descriptor, size - len(data))):
        data += more
    return data


def main(orders: int, faults: int) -> int:
    signals = __import__("_signal")  # `signal` imports enum, which doubles the time to start.
    argv, env, folder, confinement = marshal.loads(read(orders, int.from_bytes(read(orders, 4))))
    os.set_inheritable(orders, False)
    os.set_inheritable(faults, False)
    if LINUX:
        call("prctl", _SET_SUBREAPER, 1, 0, 0, 0)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signals.set_wakeup_fd(wake)
    signals.signal(signals.SIGCHLD, lambda *_: None)
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            os.chdir(folder)
            for number in (_PIPE, _FILE_SIZE):  # Python ignores these, and that is inherited.
                signals.signal(number, signals.SIG_DFL)
            if confinement:
                confine(*confinement)
            os.execve(argv[0], argv, env)
        except BaseException as error:
            os.write(faults, repr(error).encode())
        finally:
            os._exit(127)
    pid = status = 0
    while pid != child:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            if orders in select.select([orders, woken], [], [])[0]:
                kill(child)
                pid, status = os.waitpid(child, 0)
            else:
                os.read(woken, 4096)
    kill(-child)
    end_descendants()
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), int(sys.argv[2])))
