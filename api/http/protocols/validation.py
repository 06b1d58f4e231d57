"""Makes pydantic models use the engine's validators and error messages."""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, GetPydanticSchema, ValidationError, model_validator
from pydantic_core import core_schema

from engine import InvalidRequest
from engine.params.kinds import Kind, show

Json = dict[str, Any]

_EXPECTED = {"model_type": "a JSON object", "list_type": "a list"}  # by pydantic's type of error


def checked(kind: Kind) -> GetPydanticSchema:
    """Return an annotation that validates a field with `kind`, and gives it that JSON schema."""
    # The name is left empty here, because only `Body.parse` knows the field's whole path.
    validator = core_schema.no_info_plain_validator_function(partial(kind.check, ""))
    return GetPydanticSchema(lambda *_: validator, lambda *_: dict(kind.schema))


def _allow_nulls(schema: Json) -> None:
    null = {"type": "null"}
    properties = schema["properties"]
    for name, field in properties.items():
        if name not in schema.get("required", ()) and null not in field.get("anyOf", ()):
            notes = {key: field.pop(key) for key in ("description", "default") if key in field}
            properties[name] = {"anyOf": [field, null]} | notes


class Body(BaseModel):
    """A JSON object in which null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(defer_build=True, json_schema_extra=_allow_nulls)

    @classmethod
    def parse(cls, body: Json, name: str = "") -> Self:
        """Validate a body, or the nested field `name`. Raise its first error as InvalidRequest."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first_error = error.errors(include_url=False)[0]
        cause = first_error.get("ctx", {}).get("error")
        location = first_error["loc"]
        if cause and not location and not name:
            raise cause
        if cause:
            problem = str(cause)
        elif first_error["type"] == "missing":
            problem = " is required"
        else:
            problem = f" must be {_EXPECTED[first_error['type']]}, not {show(first_error['input'])}"
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in location)
        path = (name + path).removeprefix(".")
        code = getattr(cause, "code", None)
        raise InvalidRequest(path + problem, re.split(r"[\[.]", path)[0], code)

    @classmethod
    def normalize(cls, fields: Json) -> Json:
        """Adjust the non-null fields before they are validated."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _before(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return cls.normalize({name: item for name, item in value.items() if item is not None})
