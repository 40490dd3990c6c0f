"""A function's parameters as a schema for the model, and as a check on what it sends."""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_origin

from anabranch._flow import identity
from anabranch._flow.output import schema_of
from anabranch._session.values import Codec, Invalid, problems
from anabranch.errors import UsageError

_WITHOUT_FILES = frozenset({"deps", "run_id", "idempotency_key"})


class Signature:
    """Built on first use, since it imports Pydantic."""

    def __init__(self, function: Callable[..., Any], name: str, context_type: type) -> None:
        import docstring_parser
        from pydantic import ConfigDict, Field, create_model

        hints = identity.hints(function)
        self.returns = Codec.of(hints.get("return", Any))
        text = inspect.getdoc(identity.underlying(function)) or ""
        parsed = docstring_parser.parse(text) if "\n" in text else None
        notes = {p.arg_name: p.description for p in parsed.params} if parsed else {}
        self.description = (parsed.description or "").strip() if parsed and notes else text
        self.context: str | None = None
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for parameter in inspect.signature(function).parameters.values():
            key, hint = parameter.name, hints.get(parameter.name, Any)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(
                    f"The tool {name} cannot take `{parameter}`: a model names each argument."
                )
            if (get_origin(hint) or hint) is context_type:
                self.context = key
                continue
            # Under another name, since `json`, `copy` or `_x` cannot be fields of a model.
            self._names[field := f"p{len(fields)}"] = key
            described = {"description": notes[key]} if notes.get(key) else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field] = Annotated[hint, Field(alias=key, **described)], default  # type: ignore[arg-type,call-overload,unused-ignore]
        config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
        self._model = create_model(name, __config__=config, **fields)

    def schema(self) -> dict[str, Any]:
        schema = schema_of(Codec(self._model))
        del schema["title"]
        return schema

    def parse(self, given: str | Mapping[str, object]) -> dict[str, Any]:
        """Checked arguments, from a model's JSON or from Python. The tool gets its own copies."""
        from pydantic import ValidationError

        try:
            if isinstance(given, str):
                checked = self._model.model_validate_json(given.strip() or "{}")
            else:
                checked = self._model.model_validate({k: _copy(v) for k, v in given.items()})
        except ValidationError as error:
            raise Invalid(f"Invalid arguments: {problems(error)}") from None
        return {name: getattr(checked, field) for field, name in self._names.items()}


def _copy(value: object) -> object:
    try:
        return copy.deepcopy(value)
    except (TypeError, UsageError):  # a connection, or a Secret
        return value


def may_use_files(source: str | None, context: str | None) -> bool:
    """False only if the source shows that the tool takes nothing but plain facts from `context`."""
    if context is None:
        return False
    try:
        nodes = list(ast.walk(ast.parse(source or context)))
    except SyntaxError:
        return True
    harmless = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr in _WITHOUT_FILES]
    return any(isinstance(n, ast.Name) and n.id == context and n not in harmless for n in nodes)
