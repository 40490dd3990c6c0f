"""A function's parameters as a schema for the model, and as a check on what it sends."""

from __future__ import annotations

import ast
import copy
import inspect
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any, get_args, get_origin

from anabranch._editions import Edition
from anabranch._flow import identity
from anabranch._flow.schema import schema_of
from anabranch._flow.tools import docstring
from anabranch._flow.tools.scalars import Scalars
from anabranch._session.values import Codec, Invalid, problems
from anabranch.errors import UsageError

_NO_ARGUMENTS = frozenset({"", "null", "None", "undefined", "[]", '""', '"{}"', '"null"'})
_LAZY = (
    abc.Iterable,
    abc.Iterator,
    abc.Generator,
    abc.AsyncIterable,
    abc.AsyncIterator,
    abc.AsyncGenerator,
)


def arguments_json(text: str) -> str:
    """What a model sent, with each of the ways in which models say "no arguments" as `{}`."""
    return "{}" if text.strip() in _NO_ARGUMENTS else text


class Signature:
    """Built on first use, since it may import Pydantic."""

    def __init__(
        self, function: Callable[..., Any], name: str, context_type: type, edition: Edition
    ) -> None:
        self._name = name
        self._edition = edition
        described = identity.below_decorators(function) if edition.whole_docstrings else function
        self._hints = identity.hints(described)
        self._bound = identity.bound_keywords(function)
        self.returns = Codec.of(_as_consumed(self._hints.get("return", Any)))
        self.context: str | None = None
        self._defaults: dict[str, Any] = {}
        if edition.hides_bound_arguments and isinstance(function, partial):
            # `update_wrapper` makes a partial claim the whole signature of its function.
            parameters = _parameters(partial(function.func, *function.args), name)
        else:
            parameters = _parameters(function, name)
        for parameter in parameters:
            key = parameter.name
            hint = self._hints.get(key, Any)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(
                    f"The tool {name} cannot take `{parameter}`: a model names each argument."
                )
            if (get_origin(hint) or hint) is context_type:
                self.context = key
                continue
            self._defaults[key] = ... if parameter.default is parameter.empty else parameter.default
        if edition.whole_docstrings:
            self.description, self._notes = docstring.read(
                described, {*self._hints, *self._defaults}
            )
        else:
            self.description, self._notes = docstring.read_as_edition_1(function)
        needs_pydantic = self._bound or (self._notes and not edition.whole_docstrings)
        self._scalars = None if needs_pydantic else Scalars.of(self._hints, self._defaults)

    @cached_property
    def _offered(self) -> Any:
        """What a model may send."""
        hidden = self._bound if self._edition.hides_bound_arguments else {}
        return self._model_of([key for key in self._defaults if key not in hidden])

    def _model_of(self, keys: list[str]) -> Any:
        from pydantic import ConfigDict, Field, create_model

        fields: dict[str, Any] = {}
        for key in keys:
            note = None if self._edition.whole_docstrings else self._notes.get(key)
            described: dict[str, Any] = {"description": note} if note else {}
            hint = Annotated[self._hints.get(key, Any), Field(alias=key, **described)]  # type: ignore[valid-type,name-defined,unused-ignore]
            # Under another name, since `json`, `copy` or `_x` cannot be fields of a model.
            fields[f"p_{key}"] = hint, self._defaults[key]
        config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
        return create_model(self._name, __config__=config, **fields)

    def schema(self) -> dict[str, Any]:
        if self._scalars:
            schema = self._scalars.schema()
        else:
            schema = schema_of(Codec(self._offered))
            del schema["title"]
        if self._edition.whole_docstrings:
            properties = schema["properties"]
            schema["properties"] = {
                key: self._described(key, properties[key]) for key in properties
            }
        return schema

    def _described(self, key: str, schema: dict[str, Any]) -> dict[str, Any]:
        """With all that is said of an argument: by a `Field`, by `Annotated` and by its note."""
        metadata = getattr(self._hints.get(key), "__metadata__", ())
        said = [schema.get("description"), *metadata, self._notes.get(key)]
        texts = dict.fromkeys(text for text in said if isinstance(text, str) and text)
        if not texts:
            return schema
        return dict(sorted({**schema, "description": "\n".join(texts)}.items()))

    def parse(self, given: str | Mapping[str, object]) -> dict[str, Any]:
        """Checked arguments, from a model's JSON or from Python. The tool gets its own copies."""
        if self._scalars and isinstance(given, str):
            args = self._scalars.parse(arguments_json(given))
            if args is not None:
                return args
        from pydantic import ValidationError

        try:
            if isinstance(given, str):
                checked = self._offered.model_validate_json(arguments_json(given))
            else:
                checked = self._for_code(given).model_validate(
                    {key: _copy(value) for key, value in given.items()}
                )
        except ValidationError as error:
            raise Invalid(f"Invalid arguments: {problems(error)}") from None
        args = {field.removeprefix("p_"): value for field, value in checked}
        for key in args.keys() & self._bound.keys():
            was_given = f"p_{key}" in checked.model_fields_set
            if not was_given:
                del args[key]
            elif isinstance(given, str) and args.pop(key) != self._bound[key]:
                raise Invalid(f"Invalid arguments: {key}: it is fixed. Leave it out.")
        return args

    def _for_code(self, given: Mapping[str, object]) -> Any:
        """Code may give a bound argument another value, as it may in a call of any partial."""
        if self._bound.keys().isdisjoint(given):
            return self._offered
        return self._model_of([k for k in self._defaults if k in given or k not in self._bound])


def _as_consumed(hint: Any) -> Any:
    """A lazy result arrives as a list."""
    if (get_origin(hint) or hint) not in _LAZY:
        return hint
    item, *_ = get_args(hint) or (Any,)
    return list[item]  # type: ignore[valid-type]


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


@lru_cache(maxsize=256)  # a method is asked anew for each instance
def attributes_read(source: str | None, context: str) -> frozenset[str] | None:
    """What a tool's source takes from its context, or None if that could be anything."""
    try:
        nodes = list(ast.walk(ast.parse(source or context)))
    except SyntaxError:
        return None
    mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == context]
    reads = [node for node in nodes if isinstance(node, ast.Attribute) and node.value in mentions]
    return frozenset(node.attr for node in reads) if len(reads) == len(mentions) else None
