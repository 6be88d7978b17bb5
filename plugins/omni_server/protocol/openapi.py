"""Describes request bodies on the OpenAPI page. FastAPI cannot, because the routes parse their own bodies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

# Types for the fields that hold a picture.
UploadedFile = Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]
DataUrl = Annotated[str, Field(description="A base64 data URL.")]

_REFERENCE = "#/components/schemas/{model}"


@dataclass(frozen=True)
class Body:
    """The fields that a route's body may have, besides `model`."""

    parts: Sequence[type[BaseModel]]  # the request type and the route's options; a later one overrides an earlier
    omit: Collection[str] = ()  # fields of the parts that this route does not take
    other_fields: Mapping[str, object] = field(default_factory=dict)  # types, of fields that differ over HTTP
    media_type: str = "application/json"

    def as_model(self, name: str) -> type[BaseModel]:
        """Make the pydantic model of the body. It is used for its schema only."""
        optional = Field(default_factory=lambda: None)  # a factory keeps `"default": null` out of the schema
        fields: dict[str, Any] = {"model": (str, optional)}
        for part in self.parts:
            for field_name, info in part.model_fields.items():
                if field_name != "request_id" and field_name not in self.omit:
                    fields[field_name] = (info.annotation, info)
        for field_name, annotation in self.other_fields.items():
            fields[field_name] = (annotation, optional)
        return create_model(name, __config__=ConfigDict(extra="forbid", arbitrary_types_allowed=True), **fields)


class _LenientSchemas(GenerateJsonSchema):
    """Shows a field whose type has no JSON schema as any value, so that one plugin cannot break the whole page."""

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> JsonSchemaValue:
        return {}


def add_bodies(document: dict[str, Any], bodies: Mapping[str, Body]) -> dict[str, Any]:
    """Add the body of each path's POST to an OpenAPI document, and return the document."""
    models = {path: body.as_model(f"Body{index}") for index, (path, body) in enumerate(bodies.items())}
    _, schemas = models_json_schema(
        [(model, "validation") for model in models.values()], ref_template=_REFERENCE, schema_generator=_LenientSchemas
    )
    definitions = schemas["$defs"]
    for path, model in models.items():
        schema = definitions.pop(model.__name__)
        del schema["title"]
        content = {bodies[path].media_type: {"schema": schema}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    # What is left are the types that the bodies refer to, such as that of `lora`.
    document["components"]["schemas"].update(definitions)
    return document
