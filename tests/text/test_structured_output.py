"""Replies that are held to a schema, a pattern or a list of choices."""

import copy
import json
import random
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr

from omni_core import InvalidRequestError, Omni
from omni_transformers.tiny import save_language_model
from support.helpers import drain
from support.paged import LAYER_BYTES, OpenEngine
from support.texts import SMOL, user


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
        (held_to({"patternProperties": {f"^p{number}_.*$": {} for number in range(1500)}}), "takes over 0.5 s"),
        ({"structured_outputs": {"regex": "[ab]c{100000}"}}, "too costly|takes over"),
        (held_to({"const": {"id": [1234567890123456789]}}), "1234567890123456789 has too many digits"),
        (held_to({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 3}), "too many digits"),
        (held_to({"enum": [0.1, 1e-7, 2**60, 123456789.12345679]}), "123456789.12345679 has too many digits"),
        (held_to({"items": {"minProperties": 2}}), "a key may repeat"),
        (held_to({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "may fit two of its choices"),
        ({"response_format": {"type": "json_schema"}}, "give a json_schema"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs: it cannot be compiled"),
        ({"structured_outputs": {"regex": "a/\nother: /b"}, "min_tokens": 1}, "min_tokens: it cannot be used"),
        ({"structured_outputs": {"choice": []}}, "choice"),
        ({"structured_outputs": {"choice": ["a"], "regex": "a"}}, "only one"),
        ({"structured_outputs": {"choice": ["a"]}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"grammar": "a"}}, "grammar"),
    ],
    ids=range(19),
)
def test_what_is_refused(omni, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        omni.chat("Hi", **fields)


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Box(BaseModel, extra="forbid"):
    kind: Literal["box"] = "box"
    content: Annotated["Cat | Box", Field(discriminator="kind")] | None = None


class Usual(BaseModel, extra="forbid"):
    path: Path
    data: bytes
    secret: SecretStr
    id: UUID4
    flags: dict[Literal["a.b", "c"], bool]
    size: int = Field(ge=-(2**63), le=2**63 - 1)
    thing: Annotated[Cat | Box, Field(discriminator="kind")]


def ended_replies(omni, schema, max_tokens, n):
    """The model is made to like the characters that end a value. Each token of the tiny model is a byte."""
    bias = {3 + ord(character) - ord("!"): 4 for character in '"}],'} | {2: 4}
    [result] = omni.chat("Hi", **held_to(schema), n=n, seed=0, max_tokens=max_tokens, logit_bias=bias)
    return [output.text for output in result.outputs if output.finish_reason == "stop"]


def test_the_usual_schemas_of_pydantic(omni):
    replies = ended_replies(omni, Usual.model_json_schema(), max_tokens=230, n=6)
    assert replies
    for text in replies:
        Usual.model_validate_json(text)
        jsonschema.validate(json.loads(text), Usual.model_json_schema())


def test_each_choice_of_an_overlapping_one_of_can_be_written(omni):
    schema = object_of(a={"type": "null"}, b={"type": "null"}) | {"required": []}
    replies = ended_replies(omni, schema | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, max_tokens=30, n=32)
    assert {"".join(json.loads(text)) for text in replies} == {"a", "b"}


def test_what_is_not_enforced_is_named(tmp_path):
    parameters = object_of(tags={"type": "array", "uniqueItems": True}, colour={"type": "string", "format": "color"})
    function = {"name": "f", "parameters": parameters}
    fields = {"tool_choice": "required", "max_tokens": 1}
    with Omni(save_language_model("llama", tmp_path, max_position_embeddings=1024), platform="cpu") as omni:
        [result] = omni.chat("Hi", tools=[{"type": "function", "function": function}], **fields)
        assert re.search("'color'.*uniqueItems", " ".join(result.warnings))
        with pytest.raises(InvalidRequestError, match="uniqueItems"):
            omni.chat("Hi", tools=[{"type": "function", "function": function | {"strict": True}}], **fields)


def test_a_shape_that_spells_special_tokens_is_written_as_text(omni):
    for shape in ({"choice": ["</s>a <s>"]}, {"regex": r"\x3c/s>a <s>"}):
        [result] = omni.chat("Hi", structured_outputs=shape, max_tokens=30)
        assert (result.text, result.finish_reason) == ("</s>a <s>", "stop")


def test_a_continued_message_goes_on_in_its_shape(omni):
    def continued(begun):
        messages = [*user("Hi"), {"role": "assistant", "content": begun}]
        shape = held_to(object_of(city={"enum": ["Oslo", "Rome"]}))
        return omni.chat([messages], chat_template_kwargs={"continue_final_message": True}, **shape)[0].text

    assert continued('{"city": "Os') == 'lo"}'
    assert continued('{"city": "Oslo"}') == ""
    with pytest.raises(InvalidRequestError, match="the message that is continued does not fit"):
        continued('{"city": "Bo')


NUMBERS = [0, 1, 2, -3, 0.1, 10**9, 2**53 + 1, 2**60, -(2**63), 10**400, 1e308, None, "1"]
MUTATIONS = {
    **dict.fromkeys(["minimum", "exclusiveMaximum", "multipleOf", "const", "minItems", "maxLength"], NUMBERS),
    "minProperties": [1, 2],
    "format": ["uuid4", "base64", "path", 7],
    "pattern": ["(a*)*b", "^(\\w{1,20}\\s?){1,500}$", "^[ab]*a[ab]{40}$", "(", "</s>"],
    "$ref": ["#", "#/properties", "#/nothing"],
    "propertyNames": [{"enum": ["a", 1]}, {"maxLength": 1}, {"$ref": "#"}, False],
    "oneOf": [[WORD, DIGIT], [{"required": ["a"]}, {"required": ["b"]}], [object_of(a=DIGIT), {"type": "object"}], 3],
    "allOf": [[{"anyOf": [{"required": [f"{a}{b}"]} for a in "abc"]} for b in range(12)]],
}


def mutated(seed):
    generator = random.Random(seed)
    schema = json.loads(json.dumps(generator.choice(SCHEMAS)))
    for keyword in generator.sample(sorted(MUTATIONS), generator.randint(1, 2)):
        part = generator.choice([schema, *schema.get("properties", {}).values()])
        part[keyword] = copy.deepcopy(generator.choice(MUTATIONS[keyword]))
    return schema


def test_a_mutated_schema_is_refused_or_gives_replies_that_fit(omni):
    """The trial of each grammar runs under the product's own caps on time and memory."""
    num_checked, refusals = 0, []
    for schema in map(mutated, range(30)):
        try:
            replies = ended_replies(omni, schema, max_tokens=32, n=4)
        except InvalidRequestError as error:
            refusals.append(str(error))
            continue
        for text in replies:
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
            num_checked += 1
    assert num_checked > 5
    assert {text.partition(":")[0] for text in refusals} == {"response_format"}
