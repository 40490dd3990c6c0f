"""Pydantic models that their own class cannot read back, recorded as their fields.

A validator that splits a text or doubles a number has done its work by the time a tool returns the
model. Run again on the result, it fails or changes it. So such a model is put together again from
its fields, each read by its bare type, and none of its validators runs.
"""

from __future__ import annotations

import json
from functools import lru_cache, partial
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_MARK = "$unvalidated"


def written(value: object) -> object:
    """The value as data that says how it is to be read."""
    return {_MARK: _as_fields(value)}


def is_marked(text: str) -> bool:
    return text.startswith(f'{{"{_MARK}":')


def read(annotation: Any, text: str) -> Any:
    """The value that `written` was given. Raises Pydantic's `ValidationError`."""
    return _read(annotation, json.loads(text)[_MARK])


def _is_a_model(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_construct")


def _as_fields(value: Any) -> object:
    if _is_a_model(type(value)):
        return _as_fields({**vars(value), **(value.model_extra or {})})
    if isinstance(value, dict):
        return {key: _as_fields(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # whose order differs by process
        return sorted(map(_as_fields, value), key=repr)
    if isinstance(value, list | tuple):
        return [_as_fields(item) for item in value]
    # A character for each byte, so that a secret in it can still be scrubbed.
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _read(annotation: Any, data: object) -> Any:
    return _adapter(_bare(annotation)).validate_json(json.dumps(data))


@lru_cache(maxsize=512)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)


def _bare(annotation: Any) -> Any:
    """The type without its validators, at any depth."""
    origin = get_origin(annotation)
    inner = get_args(annotation)
    if origin is Annotated:
        return _bare(inner[0])
    if annotation is bytes or _is_a_model(annotation):
        return _built_by_us(annotation)
    if origin is Literal or not inner:
        return annotation
    holder: Any = Union if origin is UnionType else origin
    return holder[tuple(map(_bare, inner))]


@lru_cache(maxsize=512)
def _built_by_us(kind: type) -> Any:
    from pydantic import AfterValidator

    if kind is bytes:
        return Annotated[str, AfterValidator(lambda text: text.encode("latin-1"))]
    return Annotated[dict[str, Any], AfterValidator(partial(_model, kind))]


def _model(kind: Any, data: dict[str, Any]) -> Any:
    fields = kind.model_fields
    if missing := fields.keys() - data.keys():
        raise ValueError(f"{min(missing)} is missing")
    values = {name: _read(field.annotation, data[name]) for name, field in fields.items()}
    return kind.model_construct(**data | values)
