"""Users' typed values, to and from the JSON that is recorded.

Code must get the same value live as on replay, and nothing may be unpickled from a store. So a
value always reaches code through its recorded JSON, and a `Codec` gives it its type again. Where
that would lose something, `Codec.holds` says so.

Pydantic does the work, and is imported only when a value needs it, since it is slow to import.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin
from weakref import WeakValueDictionary

import msgspec

from anabranch._objects import canonical
from anabranch._secrets import scrub
from anabranch._session import unvalidated
from anabranch._session.foreign import NoContent, as_input, content_of, is_missing, is_numpy_scalar
from anabranch.errors import UsageError

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

_SCALARS = (str, int, bool, type(None))


class Invalid(UsageError):
    """A value does not fit its type."""


class Codec:
    """Converts the values of one type."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.name = _spell(annotation)
        self.key = repr(annotation)
        """Names the type in another process that has the same code."""
        if isinstance(annotation, type):
            self.key = f"{annotation.__module__}:{annotation.__qualname__}"
        first_of_its_name = _by_key.setdefault(self.key, self)
        if first_of_its_name.annotation != annotation:
            _ambiguous.add(self.key)

    @staticmethod
    def of(annotation: Any) -> Codec:
        try:
            return _cached(annotation, repr(annotation))
        except TypeError:  # an annotation with unhashable metadata
            return Codec(annotation)

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec.of, (self.annotation,)

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            return TypeAdapter(self.annotation)
        except PydanticUserError as error:
            raise UsageError(
                f"{self.name} cannot be recorded as JSON. Use plain data, a dataclass or a "
                f"Pydantic model. ({str(error).splitlines()[0]})"
            ) from None

    def load(self, text: str) -> Any:
        if self.annotation is Any:
            return json.loads(text)
        if self.annotation is str and text.startswith('"'):
            return msgspec.json.decode(text)
        from pydantic import ValidationError

        try:
            return self.adapter.validate_json(text)
        except ValidationError as error:
            raise Invalid(f"That is not a valid {self.name}: {problems(error)}") from None

    def restore(self, text: str) -> Any:
        """As `load`, for what `kept` gave. Not for checking what a model or a person says."""
        if not unvalidated.is_marked(text):
            return self.load(text)
        from pydantic import ValidationError

        try:
            return unvalidated.read(self.annotation, text)
        except ValidationError as error:
            raise Invalid(f"That is not a valid {self.name}: {problems(error)}") from None

    def holds(self, text: str, value: object) -> bool:
        """Whether loading this JSON gives the value back, with the same types throughout."""
        try:
            return same(self.load(text), value)
        except Exception:  # a validator may not expect its own result, and can raise anything
            return False

    def recorded(self, text: str, value: object) -> str | None:
        """JSON that gives the value back, if there is any. `text` is how it writes itself."""
        if self.holds(text, value):
            return text
        # Aliases, serialisers and computed fields make a model write what its class cannot read.
        for write in (as_input, self._for_a_round_trip):
            with suppress(UsageError, ValueError, RecursionError):
                if self.holds(text := dump(write(value)), value):
                    return text
        return None

    def kept(self, text: str, value: object) -> str | None:
        """As `recorded`, for `restore`, which can also do without a model's validators."""
        recorded = self.recorded(text, value)
        if recorded and not unvalidated.is_marked(recorded):
            return recorded
        with suppress(Exception):
            text = dump(unvalidated.written(value))
            restored = self.restore(text)
            # `same` does not see private attributes, which a validator may have set.
            if same(restored, value) and restored == value:
                return text
        return None

    def _for_a_round_trip(self, value: object) -> object:
        return self.adapter.dump_python(value, by_alias=True, round_trip=True, warnings=False)


def _spell(annotation: Any) -> str:
    """A type's name, the same in every process: no module, such as `__main__`, and no address.

    A model is told it after a wrong answer, so it is part of a recorded request.
    """
    origin = get_origin(annotation)
    inner = get_args(annotation)
    if origin is Annotated:
        return _spell(inner[0])
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, inner))}]"
    if origin in (Union, UnionType):
        return " | ".join(map(_spell, inner))
    if inner:
        return f"{_spell(origin)}[{', '.join(map(_spell, inner))}]"
    if annotation is type(None):
        return "None"
    if annotation is ...:
        return "..."
    return str(getattr(annotation, "__name__", annotation))


_by_key: WeakValueDictionary[str, Codec] = WeakValueDictionary()
_ambiguous: set[str] = set()
"""Names that several types go by, such as those that one function makes."""


def type_key(decode: Callable[[str], Any] | None) -> str | None:
    """The name of the type that a Session decodes its output to."""
    # A typed decoder is a method of a Codec, or of something that has one.
    owner = getattr(decode, "__self__", None)
    codec = getattr(owner, "codec", owner)
    return canonical(codec.key) if isinstance(codec, Codec) else None


def decoder(key: str | None) -> Callable[[str], Any] | None:
    """Decodes to the type with this name, if it is defined here. A record causes no import."""
    module, _, name = (key or "").partition(":")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(kind, type):
        return Codec.of(kind).restore
    codec = None if key in _ambiguous else _by_key.get(key or "")
    return None if codec is None else codec.restore


@lru_cache(maxsize=512)
def _cached(annotation: Any, spelling: str) -> Codec:
    # The spelling is in the key since `A | B == B | A`, and order shows in a schema.
    return Codec(annotation)


def dump(value: object) -> str:
    """Any value as JSON, scrubbed of secrets. Raises `Invalid` if a part would be lost."""
    if isinstance(value, str):
        return msgspec.json.encode(scrub(canonical(str.__str__(value)))).decode()
    if type(value) in _SCALARS:
        return msgspec.json.encode(value).decode()
    from pydantic_core import to_json, to_jsonable_python

    refusals: list[NoContent] = []

    def content(part: object) -> object:
        try:
            return content_of(part)
        except NoContent as refusal:  # Pydantic would put an error of its own in its place
            refusals.append(refusal)
            return ""

    def plain(part: object) -> object:
        if is_missing(part):
            return None
        try:
            return to_jsonable_python(part, by_alias=True, fallback=content, bytes_mode="base64")
        except ValueError:
            if not hasattr(part, "model_dump"):
                raise
            return part.model_dump(by_alias=True)  # a model takes its bytes for UTF-8

    try:
        text = to_json(value, by_alias=True, fallback=content).decode()
    except (TypeError, ValueError):  # lone surrogates, bytes that are not UTF-8, NaT, or a cycle
        text = _written_with_care(value, plain)
    if refusals:
        raise Invalid(str(refusals[0]))
    return scrub(text)


def dump_as_input(value: object) -> str:
    """A person's value as JSON, with each Pydantic model in it as its own class reads it."""
    with suppress(RecursionError):  # `dump` refuses it in words
        value = _readable(value)
    return dump(value)


def _readable(value: object) -> object:
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_readable(item) for item in value]
    if not hasattr(type(value), "__pydantic_fields__"):
        return value
    text = dump(value)
    return json.loads(Codec.of(type(value)).recorded(text, value) or text)


def _written_with_care(value: object, plain: Callable[[object], object]) -> str:
    with suppress(TypeError, ValueError):
        value = plain(value)
    try:
        return canonical(json.dumps(value, ensure_ascii=False, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise Invalid(
            f"That is not a valid {type(value).__qualname__} to record, since it does not come "
            f"back from JSON: {error}"
        ) from None


def same(loaded: Any, value: Any) -> bool:
    """Equality that also tells a tuple from a list and an enum from its value."""
    if is_numpy_scalar(value):
        value = content_of(value)
    if type(loaded) is not type(value):
        return type(loaded) is float and type(value) is int and loaded == value
    if isinstance(value, str):
        return bool(loaded == value or loaded == scrub(canonical(value)))
    if isinstance(value, float):
        return bool(loaded == value or (math.isnan(loaded) and math.isnan(value)))
    if isinstance(value, dict):
        return same(list(loaded.items()), list(value.items()))
    if isinstance(value, list | tuple):
        return len(loaded) == len(value) and all(map(same, loaded, value))
    if hasattr(value, "__dataclass_fields__"):
        names = value.__dataclass_fields__
        return all(same(getattr(loaded, n, None), getattr(value, n, None)) for n in names)
    if hasattr(value, "__pydantic_fields__"):
        return same(dict(loaded), dict(value))
    return bool(loaded == value)


def problems(error: ValidationError) -> str:
    """A validation error in one line that a model can act on."""
    found = [
        f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ")
        for item in error.errors(include_url=False, include_input=False)[:10]
    ]
    return "; ".join(found)
