"""The fields of a chat request that shape its reply: structured output and tools. The forms are OpenAI's and vLLM's."""

import json
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, BeforeValidator, Field
from typing_extensions import TypedDict

from omni_core.request import FAIL_FAST, Text

Schema = dict[str, Any]


def parse_json_text(value: object) -> object:
    """Parse an object or a list that is given as JSON text, as a flag gives it."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        return json.loads(value)
    return value


def _as_schema(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return parse_json_text(value)


class NamedSchema(TypedDict):
    schema: Annotated[Schema, BeforeValidator(_as_schema)]
    name: NotRequired[str | None]
    description: NotRequired[str | None]
    strict: NotRequired[bool | None]  # the reply is held to the schema either way


class ResponseFormat(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NotRequired[NamedSchema | None]


def as_response_format(value: object) -> object:
    """Turn a pydantic model into the `response_format` of its schema."""
    if isinstance(value, type):
        return {"type": "json_schema", "json_schema": {"schema": value}}
    return parse_json_text(value)


class StructuredOutputs(TypedDict, total=False):
    """Give one of these."""

    json: Annotated[Schema, BeforeValidator(_as_schema)]
    json_object: Literal[True]
    regex: Text
    choice: Annotated[list[Annotated[str, Field(min_length=1)]], FAIL_FAST, Field(min_length=1)]


class Function(TypedDict):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: NotRequired[Text | None]
    parameters: NotRequired[Annotated[Schema | None, BeforeValidator(_as_schema)]]
    strict: NotRequired[bool | None]  # hold the arguments to the schema even if the call is not forced


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class FunctionName(TypedDict):
    name: str


class NamedTool(TypedDict):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["none", "auto", "required"] | NamedTool
