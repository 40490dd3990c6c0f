"""How far each file tool reaches into what only the sandbox has, such as `node_modules`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from anabranch._flow.tools.forms import surrounds_calls_of
from anabranch.sandboxes import Workspace
from anabranch.sandboxes._ignored import Need, reaching
from anabranch.tools._find import list_files, search_files
from anabranch.tools._text import edit_file, read_file, write_file


def _reach(
    need: Need, workspace: Workspace, args: Mapping[str, Any]
) -> AbstractAsyncContextManager[None]:
    return reaching(workspace, args.get("path", "."), need)


surrounds_calls_of(read_file)(partial(_reach, "file"))
surrounds_calls_of(edit_file)(partial(_reach, "file"))
surrounds_calls_of(write_file)(partial(_reach, "nothing"))
surrounds_calls_of(list_files)(partial(_reach, "folder"))
surrounds_calls_of(search_files)(partial(_reach, "folder"))
