"""Locks on one byte of an open file. They end with their process, however that ends."""

from __future__ import annotations

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    # `msvcrt.locking` has no shared locks.
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _FAIL_IMMEDIATELY = 1
    _EXCLUSIVE = 2
    _LOCK_VIOLATION = 33

    class _Overlapped(ctypes.Structure):
        _fields_ = (
            ("internal", ctypes.c_void_p * 2),
            ("offset", ctypes.c_uint64),
            ("event", wintypes.HANDLE),
        )

    def try_lock(descriptor: int, offset: int, *, shared: bool = False) -> bool:
        """False if another process is in the way."""
        file = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        flags = _FAIL_IMMEDIATELY | (0 if shared else _EXCLUSIVE)
        if _kernel.LockFileEx(file, flags, 0, 1, 0, ctypes.byref(_Overlapped(offset=offset))):
            return True
        if ctypes.get_last_error() == _LOCK_VIOLATION:
            return False
        raise ctypes.WinError(ctypes.get_last_error())

    def unlock(descriptor: int, offset: int) -> None:
        file = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        _kernel.UnlockFileEx(file, 0, 1, 0, ctypes.byref(_Overlapped(offset=offset)))

else:
    import fcntl

    def try_lock(descriptor: int, offset: int, *, shared: bool = False) -> bool:
        """False if another process is in the way."""
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.lockf(descriptor, mode | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(descriptor: int, offset: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)
