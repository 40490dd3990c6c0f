"""A model as the user names it: a spec and settings, with no connection behind it yet."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from anabranch._secrets import Secret, hide
from anabranch.errors import UsageError
from anabranch.models import _presets, _settings

if TYPE_CHECKING:
    from anabranch.models._caller import Caller
    from anabranch.models._protocol import Emit, Reply, Request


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
        api_key: str | Secret | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(spec, str) or len(spec.partition(":")[0].split()) != 1:
            raise UsageError(
                f'A model is named as "provider:name", such as "openai:gpt-5", not as {spec!r}.'
            )
        if not isinstance(api_key, str | Secret | None):
            raise UsageError("A model's api_key is text or an ab.Secret.")
        if isinstance(api_key, str):
            hide(api_key.strip())
        _presets.hide_keys()
        if base_url is not None:
            _settings.check_url(base_url, "base_url")
        given = settings.pop("fallbacks", None) or []
        fallbacks: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        self._fallbacks = tuple(map(Model._of, fallbacks))
        self.spec = spec
        self.base_url = base_url
        self.settings: Mapping[str, Any] = MappingProxyType(_settings.checked(settings))
        self._key = api_key
        self._key_withheld = False
        self._notice = ""
        self._caller: Caller | None = None
        self._identity: Any = [spec, _settings.of_answer(self.settings)]

    @property
    def api_key(self) -> str | None:
        """The key that this Model was given, if any. Environment variables are not consulted."""
        return self._key.reveal() if isinstance(self._key, Secret) else self._key

    async def complete(self, request: Request, emit: Emit | None = None) -> Reply:
        """Answers one request, with retries, the endpoint's limit, fallbacks and a price."""
        if self._caller is None:
            from anabranch.models._caller import Caller

            if self._notice:
                print(self._notice, file=sys.stderr)
                self._notice = ""
            self._caller = Caller(self)
        return await self._caller.complete(request, emit)

    def __repr__(self) -> str:
        return f"Model({self.spec!r})"

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Model._restore, (self._describe(),)

    @staticmethod
    def _is_spec(text: str) -> bool:
        """Whether this can only be the name of a provider's model."""
        prefix, _, name = text.partition(":")
        return prefix in _presets.PRESETS and name.split() == [name]

    @staticmethod
    def _of(value: str | Model | None) -> Model:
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

    def _describe(self) -> dict[str, Any]:
        """What a run records of its model. It holds no credential."""
        record: dict[str, Any] = {"spec": self.spec}
        if settings := _settings.of_record(self.settings):
            record["settings"] = settings
        if self._fallbacks:
            record["fallbacks"] = [model._describe() for model in self._fallbacks]
        if self.base_url:
            record["base_url"] = _settings.public_url(self.base_url)
        if isinstance(self._key, Secret) and self._key.variable:
            record["key_variable"] = self._key.variable
        elif self.base_url and (self._key is not None or self._key_withheld):
            # This server had a key of its own, so it must not get the provider's in its place.
            record["key_withheld"] = True
        return record

    @staticmethod
    def _restore(record: Mapping[str, Any]) -> Model:
        if len(record) == 1:
            return _named(record["spec"])
        variable = record.get("key_variable")
        model = Model(
            record["spec"],
            base_url=record.get("base_url"),
            api_key=Secret.env(variable) if variable else None,
            fallbacks=[Model._restore(other) for other in record.get("fallbacks", ())],
            **record.get("settings", {}),
        )
        model._key_withheld = record.get("key_withheld", False)
        return model


@cache
def _named(spec: str) -> Model:
    return Model(spec)


@cache
def _default() -> Model:
    model = Model("local")
    model._notice = (
        "No model was chosen, so the small embedded one is used. For a stronger one, set "
        "ANABRANCH_MODEL or pass a model, such as anthropic:claude-sonnet-4-5."
    )
    return model
