"""A system call filter for what neither namespaces nor Landlock cover."""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Iterable

UNIX, INET, INET6, NETLINK = 1, 2, 10, 16

_IO_URING = (425, 426, 427)  # It opens sockets without the system call.
_MACHINES = {
    # The audit architecture, socket, socketpair, the keyring calls, System V IPC.
    "x86_64": (0xC000003E, 41, 53, (248, 249, 250), (29, 30, 31, 64, 65, 66, 68, 69, 70, 71, 220)),
    "aarch64": (0xC00000B7, 198, 199, (217, 218, 219), tuple(range(186, 197))),
}
_LOAD, _AND, _EQUAL, _AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_X32, _STREAM, _SEQPACKET = 0x40000000, 1, 5


def _step(code: int, value: int, if_so: int = 0, if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_so, if_not, value)


_ALLOW = _step(_RETURN, 0x7FFF0000)
_DENY = _step(_RETURN, 0x50000 | errno.EACCES)
_ABSENT = _step(_RETURN, 0x50000 | errno.ENOSYS)


def _when(value: int, *steps: bytes) -> bytes:
    body = b"".join(steps)
    return _step(_EQUAL, value, 0, len(body) // 8) + body


def program(families: Iterable[int], *, ipc: bool) -> bytes | None:
    """Allows only these families of sockets. None on a processor that we have no table for."""
    if os.uname().machine not in _MACHINES or struct.calcsize("P") != 8:
        return None
    architecture, socket, socketpair, keyring, system_v = _MACHINES[os.uname().machine]
    families = tuple(families)
    absent = (*_IO_URING, *keyring, *(() if ipc else system_v))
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
