"""A private virtual environment on top of the user's, for commands that may install packages.

The user's is read-only where commands are confined. Elsewhere `pip install -e .` would point it at
a temporary folder. So commands get an empty one that imports from the user's. Installers write to
the one that they run in, and uninstall nothing outside it.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
import sysconfig
from pathlib import Path

from anabranch.sandboxes._local.environment import Environment

_MAX_SCRIPT_BYTES = 1 << 16
_SYSTEM_WHEELS = Path("/usr/share/python-wheels")
_PYTHON_SHEBANG = re.compile(rb"\A#!/.*/(?:python|pypy)[\d.]*t?(?=\s)")


def make_overlay(folder: str, inside: str, project: Environment, *, is_clean: bool) -> None:
    """Makes it in `folder`, which commands see as `inside`.

    It is on top of a virtual environment, or else the running interpreter. A clean one takes only
    the interpreter.
    """
    venv = project.venv
    programs = Path(folder, "bin")
    programs.mkdir(parents=True)
    python = os.path.realpath(f"{venv}/bin/python" if venv else sys.executable)
    if venv and not is_clean:
        configuration = Path(venv, "pyvenv.cfg").read_bytes()
        _borrow_packages(folder, venv, project.sources)
        _borrow_programs(folder, inside, venv)
    else:
        home = os.path.dirname(python)
        borrows = "false" if is_clean else "true"
        configuration = os.fsencode(f"home = {home}\ninclude-system-site-packages = {borrows}\n")
        _site_of(folder).mkdir(parents=True)
    _provide_pip(folder, python, venv)
    Path(folder, "pyvenv.cfg").write_bytes(configuration)
    for name in ("python", "python3"):
        if not os.path.lexists(programs / name):
            (programs / name).symlink_to(python)
    # Or one further along the PATH would be found, and install into its own environment.
    run_pip = f'#!/bin/sh\nexec {shlex.quote(f"{inside}/bin/python")} -m pip "$@"\n'
    for name in ("pip", "pip3"):
        if not os.path.lexists(programs / name):
            _write_script(programs / name, os.fsencode(run_pip))


def _site_of(prefix: str) -> Path:
    """Where an environment of the running interpreter has its packages."""
    return Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))


def _provide_pip(folder: str, python: str, venv: str | None) -> None:
    """uv makes environments without pip. Python itself carries it as a wheel, which can be run."""
    for site in Path(folder).glob("lib/*/site-packages"):
        installed = Path(venv or sys.prefix, site.relative_to(folder), "pip")
        library = Path(python).parent.parent / "lib" / site.parent.name
        wheels = [*library.glob("ensurepip/_bundled/pip-*.whl"), *_SYSTEM_WHEELS.glob("pip-*.whl")]
        if installed.is_dir():
            # A folder with only this in it. The path is relative, so that it can be moved.
            (site / "borrowed-pip").mkdir()
            (site / "borrowed-pip/pip").symlink_to(installed)
            (site / "zzz_pip.pth").write_text("borrowed-pip\n")
        elif wheels:
            (site / "zzz_pip.pth").write_bytes(os.fsencode(wheels[0]) + b"\n")


def _borrow_packages(folder: str, venv: str, sources: list[str]) -> None:
    for theirs in Path(venv).glob("lib/*/site-packages"):
        ours = Path(folder, theirs.relative_to(venv))
        ours.mkdir(parents=True)
        # Named to be read last, so that what a command installs comes first.
        line = f"import site, sys; site.addsitedir({str(theirs)!a}); "
        # An installer fails on a folder that it may not read, as the user's own code may be.
        line += f"sys.path[:] = [path for path in sys.path if path not in {sources!a}]\n"
        (ours / "zz_project_environment.pth").write_text(line)


def _borrow_programs(folder: str, inside: str, venv: str) -> None:
    """A script names its environment, so it is copied with the new name. The rest are linked."""
    shebang = os.fsencode(f"#!{inside}/bin/python")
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
            data = data.replace(os.fsencode(spelling), os.fsencode(inside))
        _write_script(ours, _PYTHON_SHEBANG.sub(lambda _: shebang, data))


def _write_script(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    path.chmod(0o755)
