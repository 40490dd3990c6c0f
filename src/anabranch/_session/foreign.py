"""The content of values that Pydantic has no JSON for, and the JSON that a model's class reads.

Other libraries' types are known by their module or their methods, so none of them is imported.
Their `str` is no substitute: an array or a table prints only its corners.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import msgspec

from anabranch._session.attachment import File

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+[>;, ]")


class NoContent(Exception):
    """A value has neither data nor text. The message says which, and what to do."""


def has_text(value: object) -> bool:
    """Whether its `str` says more than what it is and where it is in memory."""
    text = str(value)
    return not (text.startswith("<") and _ADDRESS.search(text))


def is_numpy_scalar(value: object) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0


def is_missing(value: object) -> bool:
    """Whether it is one of pandas's marks for a missing value."""
    return type(value).__name__ in ("NAType", "NaTType")


def content_of(value: Any) -> Any:
    """Plainer data with the same content, or else the value's own text. Raises `NoContent`."""
    kind = type(value)
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if is_missing(value):
        return None
    if isinstance(value, File):
        raise NoContent("An ab.File cannot be part of another value. Give it by itself.")
    if "pandas" in libraries and hasattr(value, "to_dict"):
        return _of_pandas(value)
    if "numpy" in libraries and hasattr(value, "tolist"):
        return _of_numpy(value)
    for method in ("to_dicts", "to_pylist", "tolist", "to_list"):  # Polars, Arrow, tensors
        if hasattr(kind, method):
            return getattr(value, method)()
    if hasattr(kind, "itertext") and hasattr(kind, "attrib"):  # an element of XML
        from xml.etree.ElementTree import tostring

        return tostring(value, encoding="unicode")
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in kind.__attrs_attrs__}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    is_row = hasattr(kind, "keys") and hasattr(kind, "__getitem__") and not has_text(value)
    if isinstance(value, Mapping) or is_row:
        return dict(value)
    has_words = any("__str__" in vars(base) for base in kind.__mro__[:-1])
    if isinstance(value, Collection) and not has_words and "anabranch" not in libraries:
        return list(value)
    if not has_text(value):
        raise NoContent(
            f"A value of type {kind.__qualname__} has no JSON form and no text of its own. "
            "Use plain data, a dataclass or a Pydantic model, or give the class a __str__."
        )
    return str(value)


def _of_numpy(value: Any) -> Any:
    if names := value.dtype.names:  # records
        return list(value) if value.ndim else {name: value[name] for name in names}
    # Times would become bare integers, and a short float would gain digits that it never had.
    if value.dtype.kind in "mM":
        return value.astype(str).tolist()
    if value.dtype.kind == "f" and value.dtype.itemsize != 8:
        return value.astype(str).astype(float).tolist()
    return value.tolist()


def _of_pandas(value: Any) -> Any:
    """A table as its rows, and a series by its labels. Labels that only count are left out."""
    labels = value.index
    only_counts = labels.names == [None] and list(labels) == list(range(len(labels)))
    value = value.astype(object).where(value.notna(), None)
    if value.ndim == 1 and only_counts:
        return value.tolist()
    if value.ndim == 1 and labels.is_unique:
        return value.to_dict()
    table = value.to_frame() if value.ndim == 1 else value
    if not only_counts:
        table = table.reset_index(allow_duplicates=True)
    if table.columns.is_unique:
        return table.to_dict("records")
    return [list(table.columns), *table.to_numpy().tolist()]


def as_input(value: Any) -> Any:
    """The value with each model as its class reads it, which may not be how it writes itself."""
    if isinstance(value, dict):
        return {key: as_input(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # whose order differs by process
        return sorted(map(as_input, value), key=repr)
    if isinstance(value, list | tuple):
        return [as_input(item) for item in value]
    kind = type(value)
    if getattr(kind, "__pydantic_root_model__", False):
        return as_input(value.root)
    if hasattr(kind, "__pydantic_fields__"):
        given = as_input(getattr(value, "__pydantic_extra__", None) or {})
        for name in kind.__pydantic_fields__:
            given = _placed(given, input_path(kind, name), as_input(getattr(value, name)))
        return given
    if hasattr(kind, "__dataclass_fields__"):
        return {name: as_input(getattr(value, name, None)) for name in kind.__dataclass_fields__}
    return value


def input_path(kind: Any, name: str) -> list[str | int]:
    """The keys and positions at which a class reads one of its fields."""
    field = getattr(kind, "__pydantic_fields__", {}).get(name)
    by_alias = getattr(kind, "model_config", {}).get("validate_by_alias", True)
    alias = (by_alias and field is not None and field.validation_alias) or name
    alias = getattr(alias, "choices", [alias])[0]
    return getattr(alias, "path", [alias])


def _placed(holder: Any, path: list[str | int], item: object) -> Any:
    """The holder, made if there is none, with the item at this path of keys and positions."""
    if not path:
        return item
    step, *rest = path
    if isinstance(step, str):
        holder = holder if isinstance(holder, dict) else {}
        holder.setdefault(step, None)
    else:
        holder = holder if isinstance(holder, list) else []
        holder += [None] * (max(step + 1, -step) - len(holder))
    holder[step] = _placed(holder[step], rest, item)
    return holder
