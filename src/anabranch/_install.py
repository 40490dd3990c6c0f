"""The command that adds an extra to this copy of Anabranch, or upgrades it.

Anabranch is in no package index, so asking an installer for it by name finds nothing, or somebody
else's package. Installers note where they took a package from, in `direct_url.json` (PEP 610), and
these commands go back there.
"""

from __future__ import annotations

import json
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_NAME = "anabranch"


def install_hint(extra: str | None = None) -> str:
    """A sentence that says how to install `extra`, or without one how to upgrade."""
    from importlib.metadata import distributions

    installed = next(iter(distributions(name=_NAME)), None)
    if installed is None:
        command = f'pip install ".[{extra}]"' if extra else "pip install ."
        return f"{'Install it' if extra else 'Upgrade it'} from a clone of Anabranch: {command}"
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if extra is None:
        return _upgrade_hint(installed, origin)
    if _is_reachable(origin):
        commit = origin.get("vcs_info", {}).get("commit_id")
        wanted = _requirement(origin, f"[{extra}]", commit)
    else:
        wanted = _dependencies(installed, extra)
    return f"Install it: {_command(installed, wanted)}"


def _upgrade_hint(installed: Distribution, origin: dict[str, Any]) -> str:
    # Two commits may have one version number, and an installer would then do nothing.
    again = "--force-reinstall"
    if not _is_reachable(origin) or "archive_info" in origin:
        return f"Upgrade with a newer wheel: {_command(installed, [again, 'NEWER.whl'])}"
    command = _command(installed, [again, *_requirement(origin, "", None)])
    if "dir_info" in origin:
        return f"Upgrade the source in {_path(origin)}, then run: {command}"
    return f"Upgrade: {command}"


def _path(origin: dict[str, Any]) -> str:
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    return url2pathname(urlsplit(origin["url"]).path)


def _is_reachable(origin: dict[str, Any]) -> bool:
    """A wheel or a clone is often deleted once it is installed."""
    if not origin:
        return False
    return not origin["url"].startswith("file:") or Path(_path(origin)).exists()


def _requirement(origin: dict[str, Any], extras: str, commit: str | None) -> list[str]:
    if origin.get("dir_info", {}).get("editable"):
        return ["-e", _path(origin) + extras]
    url = origin["url"]
    if "vcs_info" in origin:
        url = f"{origin['vcs_info']['vcs']}+{url}"
    if commit:
        url += f"@{commit}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return [f"{_NAME}{extras} @ {url}"]


def _dependencies(installed: Distribution, extra: str) -> list[str]:
    """What the extra stands for. The build has already spelled out an extra within an extra."""
    marker = re.compile(rf"extra == ['\"]{re.escape(extra)}['\"]")
    return [line.partition(";")[0] for line in installed.requires or () if marker.search(line)]


def _command(installed: Distribution, arguments: list[str]) -> str:
    """It names this Python, since the `pip` on the path may belong to another."""
    if find_spec("pip") is not None:
        installer = [sys.executable, "-m", "pip", "install"]
    elif (installed.read_text("INSTALLER") or "").strip() == "uv":
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["pip", "--python", sys.executable, "install"]
    if sys.platform == "win32":
        # Unless it is quoted, cmd reads the `>` of a version as a redirection.
        quoted = [word if word.startswith("-") else f'"{word}"' for word in arguments]
        return " ".join([subprocess.list2cmdline(installer), *quoted])
    return shlex.join([*installer, *arguments])
