"""A system call filter for what neither namespaces nor Landlock cover."""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Iterable

UNIX = 1
INET = 2
INET6 = 10
NETLINK = 16


_IO_URING = (425, 426, 427)  # It opens sockets without the system call.
_MACHINES = {
    # The audit architecture, socket, socketpair, the keyring calls, System V IPC.
    "x86_64": (0xC000003E, 41, 53, (248, 249, 250), (29, 30, 31, 64, 65, 66, 68, 69, 70, 71, 220)),
    "aarch64": (0xC00000B7, 198, 199, (217, 218, 219), tuple(range(186, 197))),
}
_NEWER = (463, 466, 469)  # setxattrat, removexattrat, file_setattr: programs fall back.

# The calls that set a mode, an owner, a time or an attribute. For each, which argument is the
# descriptor, which the path, and which the flags or else whether links are followed.
_Shape = tuple[int | None, int | None, int | bool]
_PATH = (None, 0, True)
_LINK = (None, 0, False)
_FILE = (0, None, True)
_AT = (0, 1, True)

_SETTERS: dict[str, tuple[int, dict[_Shape, tuple[int, ...]]]] = {
    "x86_64": (
        317,
        {
            _PATH: (90, 92, 132, 235, 188, 197),
            _LINK: (94, 189, 198),
            _FILE: (91, 93, 190, 199),
            _AT: (261, 268),
            (0, 1, 3): (280, 452),
            (0, 1, 4): (260,),
        },
    ),
    "aarch64": (
        277,
        {
            _PATH: (5, 14),
            _LINK: (6, 15),
            _FILE: (52, 55, 7, 16),
            _AT: (53,),
            (0, 1, 3): (88, 452),
            (0, 1, 4): (54,),
        },
    ),
}
# BPF instructions.
_LOAD = 0x20
_AND = 0x54
_EQUAL = 0x15
_AT_LEAST = 0x35
_RETURN = 0x06

# Offsets in `struct seccomp_data`.
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16
_SECOND_ARGUMENT = 24

_X32 = 0x40000000

# Types of socket.
_STREAM = 1
_SEQPACKET = 5


def _step(code: int, value: int, if_so: int = 0, if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_so, if_not, value)


_ALLOW = _step(_RETURN, 0x7FFF0000)
_DENY = _step(_RETURN, 0x50000 | errno.EACCES)
_ASK = _step(_RETURN, 0x7FC00000)
_ABSENT = _step(_RETURN, 0x50000 | errno.ENOSYS)


def _when(value: int, *steps: bytes) -> bytes:
    """Steps that are skipped unless the loaded word is this value."""
    body = b"".join(steps)
    return _step(_EQUAL, value, 0, len(body) // 8) + body


def program(families: Iterable[int], *, ipc: bool) -> bytes | None:
    """Allows only these families of sockets. None on a processor that we have no table for."""
    if os.uname().machine not in _MACHINES or struct.calcsize("P") != 8:
        return None
    architecture, socket, socketpair, keyring, system_v = _MACHINES[os.uname().machine]
    families = tuple(families)
    absent = (*_IO_URING, *_NEWER, *keyring, *(() if ipc else system_v))
    # One end of a datagram pair can send to any named socket.
    pairs = [_step(_LOAD, _SECOND_ARGUMENT), _step(_AND, 0xF)]
    pairs += [_when(_STREAM, _ALLOW), _when(_SEQPACKET, _ALLOW), _DENY]
    steps = [
        _step(_LOAD, _ARCHITECTURE),
        _step(_EQUAL, architecture, 1, 0),
        _ABSENT,
        _step(_LOAD, _NUMBER),
        _step(_AT_LEAST, _X32, 0, 1),
        _ABSENT,
        *(_when(number, _ABSENT) for number in absent),
        _when(socket, _step(_LOAD, _FIRST_ARGUMENT), *(_when(f, _ALLOW) for f in families), _DENY),
        b"" if UNIX in families else _when(socketpair, *pairs),
        _ALLOW,
    ]
    return b"".join(steps)


def watch() -> tuple[int, bytes, dict[int, _Shape]]:
    """The number of the seccomp call, a filter that refers setters to us, and their shapes."""
    number, groups = _SETTERS[os.uname().machine]
    shapes = {call: shape for shape, calls in groups.items() for call in calls}
    steps = [_step(_LOAD, _NUMBER), *(_when(call, _ASK) for call in shapes), _ALLOW]
    return number, b"".join(steps), shapes
