"""A sandbox that is only a temporary folder. It confines nothing: its spec is `toy:unconfined`."""

import os
import shutil
import signal
import stat
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path


class Folders:
    concurrency, keeps_scratch = 4, False

    def __init__(self, argument):
        pass

    def confinement(self, sandbox):
        return "none"

    def open(self, sandbox):
        return Folder()


def state(path):
    found = path.lstat()
    return found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def erase(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Folder:
    def __init__(self):
        self.top = Path(tempfile.mkdtemp(prefix="toybox-")).resolve()
        self.work, self.home = self.top / "work", self.top / "home"
        self.work.mkdir()

    def ready(self, sandbox):
        pass

    def switch(self, chain, scratch):
        for path in (self.home, *(self.work / name for name in scratch)):
            erase(path)
        self.home.mkdir()

    def put(self, remove, write):
        for name in remove:
            erase(self.work / name)
            with suppress(OSError):
                for folder in Path(name).parents[:-1]:
                    (self.work / folder).rmdir()
        written = {}
        for name, mode, data in write:
            for folder in (self.work / part for part in reversed(Path(name).parents)):
                if folder.is_symlink() or not folder.is_dir():
                    erase(folder)
                    folder.mkdir()
            erase(path := self.work / name)
            if stat.S_ISLNK(mode):
                path.symlink_to(os.fsdecode(data))
            else:
                path.write_bytes(data)
                path.chmod(stat.S_IMODE(mode))
            written[name] = state(path)
        return written

    def execute(self, command):
        time.sleep(0.02)  # A tick of the file system's clock, so that every edit shows in a ctime.
        env = {"PATH": os.defpath, "HOME": self.home, "TMPDIR": self.home, **command.env}
        stdin, stdout, stderr = (self.top / name for name in ("stdin", "stdout", "stderr"))
        stdin.write_bytes(command.stdin)
        with stdin.open("rb") as given, stdout.open("wb") as out, stderr.open("wb") as err:
            streams = {"stdin": given, "stdout": out, "stderr": err}
            process = subprocess.Popen(
                ["sh", "-c", command.text], cwd=self.work, env=env, **streams
            )
        deadline = time.monotonic() + command.timeout
        while (code := process.poll()) is None and time.monotonic() < deadline:
            if command.stop.wait(0.005):
                break
        process.kill()
        process.wait()
        while self._kill_descendants():
            pass
        for path, output in ((stdout, command.stdout), (stderr, command.stderr)):
            output.write(path.read_bytes().replace(bytes(self.work), b"/workspace"))
        if any(not (p.is_symlink() or os.access(p, os.R_OK)) for p in self.work.rglob("*")):
            subprocess.run(["chmod", "-R", "u+rX", self.work], check=True)
        return code if code is None or code >= 0 else 128 - code

    def _kill_descendants(self):
        """They are the processes that inherited this box's own home folder."""
        killed = False
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if b"HOME=" + bytes(self.home) in environ.read_bytes().split(b"\0"):
                    os.kill(int(environ.parent.name), signal.SIGKILL)
                    killed = True
        return killed

    def list(self, folder):
        return {path.name: state(path) for path in (self.work / folder).iterdir()}

    def get(self, paths):
        for path in (self.work / name for name in paths):
            yield os.readlink(bytes(path)) if path.is_symlink() else path.read_bytes()

    def close(self):
        shutil.rmtree(self.top)
