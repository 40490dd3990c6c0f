"""A private virtual environment on top of the user's, for commands that nothing confines.

There the user's environment cannot be made read-only, and `pip install -e .` would point it at a
temporary folder. So commands get an empty one that imports from the user's. Installers write to
the one that they run in, and uninstall nothing outside it.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path

_MAX_SCRIPT_BYTES = 1 << 16
_PYTHON_SHEBANG = re.compile(rb"\A#!/.*/(?:python|pypy)[\d.]*t?(?=\s)")


def make_overlay(folder: str, venv: str | None) -> None:
    """Makes it in `folder`, on top of a virtual environment or else the running interpreter."""
    programs = Path(folder, "bin")
    programs.mkdir(parents=True)
    python = os.path.realpath(f"{venv}/bin/python" if venv else sys.executable)
    if venv:
        configuration = Path(venv, "pyvenv.cfg").read_bytes()
        _borrow_packages(folder, venv)
        _borrow_programs(folder, venv)
    else:
        home = os.path.dirname(python)
        configuration = os.fsencode(f"home = {home}\ninclude-system-site-packages = true\n")
    Path(folder, "pyvenv.cfg").write_bytes(configuration)
    for name in ("python", "python3"):
        if not os.path.lexists(programs / name):
            (programs / name).symlink_to(python)
    # Or one further along the PATH would be found, and install into its own environment.
    run_pip = f'#!/bin/sh\nexec {shlex.quote(f"{programs}/python")} -m pip "$@"\n'
    for name in ("pip", "pip3"):
        if not os.path.lexists(programs / name):
            _write_script(programs / name, os.fsencode(run_pip))


def _borrow_packages(folder: str, venv: str) -> None:
    for theirs in Path(venv).glob("lib/*/site-packages"):
        ours = Path(folder, theirs.relative_to(venv))
        ours.mkdir(parents=True)
        # Named to be read last, so that what a command installs comes first.
        line = f"import site; site.addsitedir({str(theirs)!a})\n"
        (ours / "zz_project_environment.pth").write_text(line)


def _borrow_programs(folder: str, venv: str) -> None:
    """A script names its environment, so it is copied with the new name. The rest are linked."""
    shebang = os.fsencode(f"#!{folder}/bin/python")
    for theirs in Path(venv, "bin").iterdir():
        if not (theirs.is_file() and os.access(theirs, os.R_OK)):
            continue
        ours = Path(folder, "bin", theirs.name)
        with theirs.open("rb") as file:
            data = file.read(_MAX_SCRIPT_BYTES)
        if len(data) == _MAX_SCRIPT_BYTES or b"\0" in data:
            ours.symlink_to(theirs.resolve())
            continue
        for spelling in (os.path.realpath(venv), venv):
            data = data.replace(os.fsencode(spelling), os.fsencode(folder))
        _write_script(ours, _PYTHON_SHEBANG.sub(lambda _: shebang, data))


def _write_script(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    path.chmod(0o755)
