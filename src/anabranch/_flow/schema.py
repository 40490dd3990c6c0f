"""The JSON Schema of a type, as a model or a person is shown it."""

from __future__ import annotations

from typing import Any

from anabranch._session.values import Codec
from anabranch.errors import UsageError


def schema_of(codec: Codec) -> dict[str, Any]:
    from pydantic import PydanticUserError
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        # A title that repeats a field's name only costs tokens.
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    try:
        return codec.adapter.json_schema(schema_generator=Untitled)
    except PydanticUserError as error:
        raise UsageError(
            f"{codec.name} has no JSON Schema, so a model cannot write it. Use plain data, an "
            f"enum, a dataclass or a Pydantic model. ({str(error).splitlines()[0]})"
        ) from None
