"""A function's parameters as a schema for the model, and as a check on what it sends."""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, get_origin

from anabranch._flow import identity
from anabranch._flow.schema import schema_of
from anabranch._session.values import Codec, Invalid, problems
from anabranch.errors import UsageError


class Signature:
    """Built on first use, since it imports Pydantic."""

    def __init__(self, function: Callable[..., Any], name: str, context_type: type) -> None:
        from pydantic import ConfigDict, Field, create_model

        hints = identity.hints(function)
        self.returns = Codec.of(hints.get("return", Any))
        self.description, notes = _read_docstring(function)
        self.context: str | None = None
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for parameter in _parameters(function, name):
            key = parameter.name
            hint = hints.get(key, Any)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(
                    f"The tool {name} cannot take `{parameter}`: a model names each argument."
                )
            if (get_origin(hint) or hint) is context_type:
                self.context = key
                continue
            # Under another name, since `json`, `copy` or `_x` cannot be fields of a model.
            field = f"p{len(fields)}"
            self._names[field] = key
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


def _parameters(function: Callable[..., Any], name: str) -> Iterable[inspect.Parameter]:
    try:
        return inspect.signature(function).parameters.values()
    except ValueError:
        raise UsageError(
            f"Python cannot tell what {name} takes. Call it from a typed function of your own."
        ) from None


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str | None]]:
    """The description, and the note on each argument."""
    import docstring_parser

    text = inspect.getdoc(identity.underlying(function)) or ""
    if "\n" not in text:
        return text, {}
    parsed = docstring_parser.parse(text)
    notes = {parameter.arg_name: parameter.description for parameter in parsed.params}
    if not notes:
        return text, {}
    return (parsed.description or "").strip(), notes


def attributes_read(source: str | None, context: str) -> set[str] | None:
    """What a tool's source takes from its context, or None if that could be anything."""
    try:
        nodes = list(ast.walk(ast.parse(source or context)))
    except SyntaxError:
        return None
    mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == context]
    reads = [node for node in nodes if isinstance(node, ast.Attribute) and node.value in mentions]
    return {node.attr for node in reads} if len(reads) == len(mentions) else None
