"""Replies that are held to a schema, a pattern or a list of choices."""

import json
import re
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel

from omni_core import InvalidRequestError, Omni
from support.helpers import drain
from support.paged import LAYER_BYTES, OpenEngine
from support.texts import SMOL


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    object_of(name=WORD, age={"type": "integer", "minimum": 3, "maximum": 120}),
    object_of(colour={"enum": ["red", "grün", "青", None, 3]}),
    object_of(items={"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4}),
    object_of(inner=object_of(deeper=object_of(flag={"type": "boolean"}))),
    object_of(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    object_of(day={"type": "string", "format": "date"}),
    object_of(price={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    object_of(value={"anyOf": [WORD, {"type": "null"}]}),
    object_of(fixed={"const": {"a": [1, 'x"y']}}),
    object_of(**{'odd "key"\n': DIGIT, "ключ": WORD}),
    object_of(step={"type": "integer", "multipleOf": 5, "minimum": -20, "maximum": 20}),
    object_of(pair={"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2}),
    object_of(pet={"oneOf": [object_of(kind={"const": "cat"}, lives=DIGIT), object_of(kind={"const": "dog"})]}),
    {
        "$defs": {"node": object_of(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
        "$ref": "#/$defs/node",
    },
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 99}]},
    {"type": "object", "properties": {"a": DIGIT, "b": WORD}, "additionalProperties": False},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"type": "array", "items": object_of(x=DIGIT, y=DIGIT), "maxItems": 2},
    {"type": "string", "minLength": 3, "maxLength": 8},
    {"type": ["boolean", "null"]},
]


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


@pytest.fixture(scope="module")
def omni(llama):
    with Omni(llama, platform="cpu") as omni:
        yield omni


@pytest.mark.xdist_group("structured")
def test_of_200_sampled_replies_under_20_schemas_each_that_ends_validates():
    with Omni(SMOL, platform="cpu") as omni:
        results = omni.chat(
            [{"prompt": "JSON: ", **held_to(schema)} for schema in SCHEMAS], n=10, seed=0, max_tokens=40
        )
    ended = 0
    for schema, result in zip(SCHEMAS, results, strict=True):
        for output in result.outputs:
            if output.finish_reason == "stop":
                ended += 1
                jsonschema.validate(json.loads(output.text), schema, format_checker=jsonschema.FormatChecker())
    assert ended > 170


def test_each_kind_of_constraint_beside_a_free_reply(llama, load):
    class Pet(BaseModel, extra="forbid"):
        kind: Literal["cat", "dog"]
        is_old: bool

    omni = load(llama)
    fields = {"prompt": "a", "seed": 1, "max_tokens": 60, "repetition_penalty": 1.5}
    shapes = [
        {},
        {"response_format": Pet},
        {"structured_outputs": {"regex": r"\d{3}/[a-c]+\n\."}, "generator_device": "portable"},
        {"structured_outputs": {"choice": ["yes", 'n"o', "ü\\"]}, "temperature": 0},
        {"response_format": {"type": "json_object"}, "logit_bias": {95: 100}},
    ]
    free, pet, pattern, choice, anything = omni.chat([fields | shape for shape in shapes])
    assert free.token_ids == omni.chat([fields])[0].token_ids
    Pet.model_validate_json(pet.text)
    assert re.fullmatch(r"[0-9]{3}/[a-c]+\n\.", pattern.text)
    assert choice.text in ("yes", 'n"o', "ü\\")
    assert json.loads(anything.text) == {}


def test_a_constrained_reply_survives_suspension_on_two_stages(llama, omni):
    requests = [
        {"prompt": "a" * 20 + letter, "seed": 1, "structured_outputs": {"regex": "[a-z]{25}"}} for letter in "ab"
    ]
    with OpenEngine(llama, stages=2, platform="cpu", kv_cache_memory_bytes=64 * 2 * LAYER_BYTES) as opened:
        opened.engine.scheduler._caches[0]._size = 10_000  # so that both start, and only the runner finds it full
        ids = opened.engine.add(requests, max_tokens=30)
        results = drain(opened.engine)
    assert opened.num_suspended > 0
    assert [results[request_id].text for request_id in ids] == [result.text for result in omni.chat(requests)]


def test_a_long_chain_of_references_does_not_overflow_the_stack(omni):
    chain = {f"{number}": {"$ref": f"#/$defs/{number + 1}"} for number in range(3000)} | {"3000": DIGIT}
    [result] = omni.chat("Hi", **held_to({"$defs": chain, "$ref": "#/$defs/0"}))
    assert json.loads(result.text) in range(10)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (held_to({"type": "nothing"}), "response_format: it cannot be compiled"),
        (held_to({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (held_to({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be compiled"),
        (held_to({"$ref": "http://127.0.0.1:1/schema"}), "cannot be compiled"),
        (held_to({"enum": [str(number) for number in range(20000)]}), "the limit is 100,000"),
        (held_to({"items": {"properties": {str(number): {} for number in range(401)}}}), "401 properties"),
        (held_to({"anyOf": [{"pattern": "a?" * 1001}]}), "2,002 characters in a pattern"),
        ({"response_format": {"type": "json_schema"}}, "give a json_schema"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs: it cannot be compiled"),
        ({"structured_outputs": {"regex": "a/\nother: /b"}, "min_tokens": 1}, "min_tokens: it cannot be used"),
        ({"structured_outputs": {"choice": []}}, "choice"),
        ({"structured_outputs": {"choice": ["a"], "regex": "a"}}, "only one"),
        ({"structured_outputs": {"choice": ["a"]}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"grammar": "a"}}, "grammar"),
    ],
    ids=range(14),
)
def test_what_is_refused(omni, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        omni.chat("Hi", **fields)
