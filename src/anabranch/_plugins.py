"""Finding a back end by name, and importing what an extra installs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from anabranch._install import install_hint
from anabranch.errors import MissingExtra, UsageError


@contextmanager
def extra(name: str, feature: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency, so that its absence names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f'{feature} needs the "{name}" extra ({error.name} is not installed). '
            + install_hint(name)
        ) from None


def load(place: str) -> Any:
    """Imports "module:attribute"."""
    module, _, attribute = place.partition(":")
    return getattr(import_module(module), attribute)


def find(group: str, name: str, builtin: Mapping[str, str]) -> Any:
    """The factory called `name`: one of ours, as "module:attribute", or else an entry point.

    `group` is "models", "sandboxes", "memory" or "stores".
    """
    if name in builtin:
        return load(builtin[name])
    from importlib.metadata import entry_points

    installed = entry_points(group=f"anabranch.{group}")
    if name in installed.names:
        return installed[name].load()
    known = ", ".join(sorted({*builtin, *installed.names}))
    raise UsageError(f"{name!r} is not a known back end for {group}. Use one of: {known}.")
