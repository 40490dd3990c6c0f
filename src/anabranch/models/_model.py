"""A model as the user names it: a spec and settings, with no connection behind it yet.

Users subclass `Model`, so every name on it is a promise. What the rest of the library needs from
a model is therefore in the functions below the class.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from anabranch._net.urls import check_url
from anabranch._secrets import Secret, hide, public_url
from anabranch.errors import UsageError
from anabranch.models import _presets, _settings

if TYPE_CHECKING:
    from anabranch.models._caller import Caller
    from anabranch.models._credential import Credential
    from anabranch.models._protocol import Emit, Reply, Request


class _Internals:
    """What a Model holds besides its public attributes."""

    def __init__(
        self,
        key: str | Secret | Credential | None,
        fallbacks: tuple[Model, ...],
        identity: list[Any],
    ) -> None:
        self.key = key
        self.fallbacks = fallbacks
        self.identity = identity
        self.key_withheld = False
        """It was restored from a run, which did not record the key that it had."""
        self.notice = ""
        """Printed at the first call."""
        self.caller: Caller | None = None


class Model:
    """A model, named as "provider:name", with its settings.

    Building one needs no key and no network. A setting that Anabranch does not know goes into
    the request's body as it is.
    """

    def __init__(
        self,
        spec: str,
        *,
        base_url: str | None = None,
        api_key: str | Secret | Callable[[], str | Awaitable[str]] | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(spec, str) or len(spec.partition(":")[0].split()) != 1:
            raise UsageError(
                f'A model is named as "provider:name", such as "openai:gpt-5", not as {spec!r}.'
            )
        key = _as_key(api_key)
        _presets.hide_keys()
        if base_url is not None:
            check_url(base_url, "base_url")
        fallbacks = _as_models(settings.pop("fallbacks", None) or [])
        self.spec = spec
        self.base_url = base_url
        self.settings: Mapping[str, Any] = MappingProxyType(_settings.checked(settings))
        identity = [spec, _settings.of_answer(self.settings)]
        self._internals = _Internals(key, fallbacks, identity)

    @property
    def api_key(self) -> str | None:
        """The key that this Model was given, if any. Environment variables are not consulted."""
        key = self._internals.key
        if isinstance(key, Secret):
            return key.reveal()
        return key if isinstance(key, str | None) else key.key

    async def complete(self, request: Request, emit: Emit | None = None) -> Reply:
        """Answers one request, with retries, the endpoint's limit, fallbacks and a price."""
        internals = self._internals
        if internals.caller is None:
            if internals.notice:
                print(internals.notice, file=sys.stderr)
                internals.notice = ""
            internals.caller = _new_caller(self)
        return await internals.caller.complete(request, emit)

    def __repr__(self) -> str:
        return f"Model({self.spec!r})"

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Model._restore, (describe_model(self),)

    @staticmethod
    def _restore(record: Mapping[str, Any]) -> Model:
        """Pickles name this method, so it stays."""
        return restore_model(record)


def _internals(model: Model) -> _Internals:
    return model._internals  # noqa: SLF001 - the one way in, for the functions of this module


def as_model(value: str | Model | None) -> Model:
    """The Model that an argument stands for. None is `ANABRANCH_MODEL`, else the embedded one."""
    if isinstance(value, Model):
        return value
    if value is None:
        spec = os.environ.get("ANABRANCH_MODEL", "").strip()
        return _named(spec) if spec else _default()
    if not isinstance(value, str):
        raise UsageError(
            f'A model is an ab.Model or a name such as "openai:gpt-5", '
            f"not a {type(value).__name__}."
        )
    return _named(value)


def is_model_spec(text: str) -> bool:
    """Whether this can only be the name of a provider's model."""
    prefix, _, name = text.partition(":")
    is_one_word = name.split() == [name]
    return prefix in _presets.PRESETS and is_one_word


def check_provider(model: Model) -> None:
    """Refuses a model whose provider is unknown, which its first call would do otherwise."""
    _new_caller(model)


def model_identity(model: Model) -> list[Any]:
    """The spec and the settings that can change an answer. It goes into request digests."""
    return _internals(model).identity


def key_is_withheld(model: Model) -> bool:
    """Whether the model was restored from a run without the key that its server was given."""
    return _internals(model).key_withheld


def describe_model(model: Model) -> dict[str, Any]:
    """What a run records of its model. It holds no credential."""
    internals = _internals(model)
    record: dict[str, Any] = {"spec": model.spec}
    if settings := _settings.of_record(model.settings):
        record["settings"] = settings
    if variables := _settings.header_variables(model.settings):
        record["header_variables"] = variables
    if internals.fallbacks:
        record["fallbacks"] = [describe_model(other) for other in internals.fallbacks]
    if model.base_url:
        record["base_url"] = public_url(model.base_url)
    had_own_key = internals.key is not None or internals.key_withheld
    if isinstance(internals.key, Secret) and internals.key.variable:
        record["key_variable"] = internals.key.variable
    elif model.base_url and had_own_key:
        # This server must not get the provider's key in place of its own.
        record["key_withheld"] = True
    return record


ITS_KEY = "an api_key"


def beyond_the_record(model: Model) -> str | None:
    """What `restore_model` cannot give this model back, in words: a class, or else `ITS_KEY`."""
    models = [model]
    for one in models:
        if type(one) is not Model:
            return f"a class of its own, {type(one).__qualname__}"
        models += _internals(one).fallbacks
    keys = (_internals(one).key for one in models)
    literal = (key for key in keys if not (isinstance(key, Secret) and key.variable))
    return ITS_KEY if any(key is not None for key in literal) else None


def restore_model(record: Mapping[str, Any]) -> Model:
    """The Model that `describe_model` described. A spec alone gives the one shared Model."""
    if len(record) == 1:
        return _named(record["spec"])
    variable = record.get("key_variable")
    settings = dict(record.get("settings", {}))
    for header, name in record.get("header_variables", {}).items():
        settings["headers"] = {**settings.get("headers", {}), header: Secret.env(name)}
    model = Model(
        record["spec"],
        base_url=record.get("base_url"),
        api_key=Secret.env(variable) if variable else None,
        fallbacks=[restore_model(other) for other in record.get("fallbacks", ())],
        **settings,
    )
    _internals(model).key_withheld = record.get("key_withheld", False)
    return model


def _as_key(given: Any) -> str | Secret | Credential | None:
    if isinstance(given, str):
        hide(given.strip())
    if isinstance(given, str | Secret | None):
        return given
    if not callable(given):
        raise UsageError(
            "A model's api_key is text or an ab.Secret, or a function that gives text."
        )
    from anabranch.models._credential import Credential

    return Credential(given)


def credential_of(model: Model) -> Credential | None:
    """What gives the model its key, if that is a function."""
    key = _internals(model).key
    return None if isinstance(key, str | Secret | None) else key


def _as_models(given: Any) -> tuple[Model, ...]:
    several = given if isinstance(given, list | tuple) else [given]
    return tuple(map(as_model, several))


def _new_caller(model: Model) -> Caller:
    from anabranch.models._caller import Caller

    return Caller(model, _internals(model).fallbacks, credential_of(model))


@cache
def _named(spec: str) -> Model:
    return Model(spec)


@cache
def _default() -> Model:
    model = Model("local")
    _internals(model).notice = (
        "No model was chosen, so the small embedded one is used. For a stronger one, set "
        f"ANABRANCH_MODEL or pass a model, such as {_presets.RECOMMENDED}."
    )
    return model
