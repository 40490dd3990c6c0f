"""Where a Session's commands run. This is only the description; `sandboxes` acts on it.

The description is stored with the Session and is part of its id, yet it may hold secrets. So a
secret from the environment is described by its variable's name, and a literal one by a token that
only a process which was given the same secret can resolve.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from anabranch._objects import Json
from anabranch._secrets import Secret
from anabranch.errors import UsageError

_given: dict[str, Secret] = {}
"""Literal secrets by the token that stands for them in a Session, which may be stored."""

MAX_LISTED = 1000
_OUR_BACK_ENDS = ("local", "docker", "opensandbox")


class Sandbox:
    """A placement with settings: `Sandbox("local", network=True, env={"TOKEN": secret})`.

    Args:
        spec: `local`, `docker:IMAGE`, `local:unconfined`, `opensandbox:IMAGE`, or a plugin's name.
        network: Whether commands may use the network. If so, they are not repeatable.
        env: Variables for commands. A plain string is recorded; an `ab.Secret` is not.
        read_only: Further folders of this machine that commands may read.
        setup: A command that installs what the project needs. It runs once, with the network, and
            every branch gets the result privately.
        path: Folders of programs, to put first on the PATH.
        inherit: Names of this process's variables to pass on. Their values are not recorded.
        **options: Limits and settings of the back end: JSON values or `ab.Secret`s.
    """

    __slots__ = (
        "_described",
        "env",
        "inherit",
        "network",
        "options",
        "path",
        "read_only",
        "setup",
        "spec",
    )

    def __init__(
        self,
        spec: str = "local",
        *,
        network: bool = False,
        env: Mapping[str, str | Secret] | None = None,
        read_only: Sequence[str | os.PathLike[str]] = (),
        setup: str | None = None,
        path: Sequence[str | os.PathLike[str]] | None = None,
        inherit: Sequence[str] | None = None,
        **options: object,
    ) -> None:
        if not isinstance(spec, str) or not spec:
            raise UsageError(f'A sandbox is a name such as "local" or an ab.Sandbox, not {spec!r}.')
        if isinstance(read_only, str | os.PathLike):
            raise UsageError(f"read_only is a list of folders. Write read_only=[{read_only!r}].")
        self.env: Mapping[str, str | Secret] = dict(env or {})
        self.read_only = tuple(os.path.abspath(os.path.expanduser(path)) for path in read_only)
        back_end = spec.partition(":")[0]
        if back_end not in _OUR_BACK_ENDS:
            # A plugin may have options of these names, with meanings of its own.
            named = {"setup": setup, "path": path, "inherit": inherit}
            options |= {name: value for name, value in named.items() if value is not None}
            setup = path = inherit = None
        self.setup = _checked_setup(setup)
        self.inherit = _texts("inherit", inherit)
        self.path = _texts("path", path)
        if back_end == "local":
            self.path = tuple(os.path.abspath(os.path.expanduser(each)) for each in self.path)
        self.options: Mapping[str, object] = options
        self.spec = spec
        self.network = bool(network)
        if not all(isinstance(value, str | Secret) for value in self.env.values()):
            raise UsageError("Each value of a sandbox's env is a string or an ab.Secret.")
        settings = settings_of(self)
        try:
            plain = msgspec.json.encode(settings, enc_hook=_describe_secret, order="sorted")
            msgspec.json.decode(plain)  # Python can write deeper than it reads
        except (TypeError, RecursionError) as error:
            raise UsageError(f"A sandbox's settings must be JSON or ab.Secret: {error}") from None
        self._described: Json = [spec, plain.decode()] if settings else spec

    @classmethod
    def _restore(cls, described: Json) -> Sandbox:
        """Pickles name this method, so it must stay."""
        return restore_sandbox(described)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sandbox._restore, (self._described,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sandbox) and self._described == other._described

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        settings = "" if isinstance(self._described, str) else f", **{self._described[1]}"
        return f"Sandbox({self.spec!r}{settings})"


def _checked_setup(setup: object) -> str | None:
    if setup is None or (isinstance(setup, str) and setup.strip() and "\0" not in setup):
        return setup
    raise UsageError(f'setup is one shell command, such as "npm ci", not {setup!r:.80}.')


def _texts(name: str, given: Iterable[str | os.PathLike[str]] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise UsageError(f"{name} is a list. Write {name}=[...], not a {type(given).__name__}.")
    texts = tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in given)
    if len(texts) > MAX_LISTED:
        raise UsageError(f"A sandbox's {name} list has at most {MAX_LISTED:,} items. Give fewer.")
    for text in texts:
        if not isinstance(text, str) or not text or "\0" in text:
            raise UsageError(f"{text!r:.80} cannot be in a sandbox's {name} list.")
    return texts


def settings_of(sandbox: Sandbox) -> dict[str, Any]:
    """The keywords that make this sandbox. A default is left out, so a new one changes no id."""
    names = ("network", "env", "read_only", "setup", "path", "inherit")
    given = {name: value for name in names if (value := getattr(sandbox, name))}
    return {**given, **sandbox.options}


def as_sandbox(value: str | Sandbox | None) -> Sandbox:
    """The placement that a `sandbox=` argument means."""
    if value is None:
        return LOCAL
    return value if isinstance(value, Sandbox) else Sandbox(value)


def describe_sandbox(sandbox: Sandbox) -> Json:
    """What is stored of a sandbox: its name, or its name and its settings as JSON text."""
    return sandbox._described  # noqa: SLF001 - a stored form, which is no promise to users


def restore_sandbox(described: Json) -> Sandbox:
    """The inverse of `describe_sandbox`."""
    if isinstance(described, str):
        return Sandbox(described)
    spec, settings = described
    sandbox = Sandbox(spec, **_revive(msgspec.json.decode(settings)))
    sandbox._described = described  # noqa: SLF001 - ids cover the text exactly as it was stored
    return sandbox


class _StoredSecret(Secret):
    """A literal secret of a stored Session. This process may not have been given its value."""

    __slots__ = ("token",)

    def __init__(self, token: str) -> None:
        self.token = token
        self.variable = None

    def reveal(self) -> str:
        if self.token in _given:
            return _given[self.token].reveal()
        raise UsageError(
            "This Session's sandbox needs a secret, and secrets are never stored. Build the same "
            'ab.Sandbox in this process first, or use ab.Secret.env("NAME").'
        )


def _describe_secret(value: object) -> Json:
    if not isinstance(value, Secret):
        raise TypeError(f"{type(value).__name__} is neither")
    if value.variable:
        return {"$env": value.variable}
    if isinstance(value, _StoredSecret):
        return {"$secret": value.token}
    from hashlib import pbkdf2_hmac

    # Slow and short, so that the token tells secrets apart without helping to guess one.
    token = pbkdf2_hmac("sha256", os.fsencode(value.reveal()), b"anabranch", 20_000, 6).hex()
    _given[token] = value
    return {"$secret": token}


def _revive(value: Json) -> Any:
    """Stored settings, with a Secret wherever one was described."""
    if isinstance(value, list):
        return [_revive(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$env" in value:
        return Secret.env(value["$env"])
    if "$secret" in value:
        return _StoredSecret(value["$secret"])
    return {name: _revive(item) for name, item in value.items()}


LOCAL = Sandbox()
