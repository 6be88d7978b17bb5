"""Reads what a PNG or a file of results says about each of its outputs, for `omni verify` to check."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from omni_bitexact.http_replies import is_http_reply
from omni_bitexact.saved_files import is_png, read_json_objects
from omni_core import InvalidRequestError, SetupError
from omni_core.sdk import describe, list_problems

REPLY_FIELDS = ("text", "finish_reason", "token_ids", "logprobs", "reasoning", "tool_calls")
_OTHER_FIELDS = ("embedding", "label", "score", "probs")
_REQUEST_FIELDS = ("seed", "generator_device")  # a line repeats them from its request
_SHOWN_FIELDS = (*REPLY_FIELDS, *_OTHER_FIELDS, *_REQUEST_FIELDS)


class Claim(BaseModel):
    """What a PNG's metadata, or a line of results, says about one output."""

    model: str
    digest: str = Field(pattern=r"^[^:]+:[0-9a-f]+:[0-9a-f]+$")
    request: dict[str, Any]
    request_hash: str
    settings: dict[str, Any] = {}
    label: str = ""
    # The output itself, as the file has it: a picture, or some of `_SHOWN_FIELDS`.
    picture: Any = None
    shown: dict[str, Any] = {}


def read_claims(file: Path) -> tuple[list[Claim], list[str]]:
    """Return the file's claims, and the label of each line that holds only the error of an input that failed."""
    try:
        records = list(_read_png(file) if is_png(file) else _read_lines(file))
    except InvalidRequestError:
        raise
    except (OSError, ValueError, RecursionError, Image.DecompressionBombError) as error:
        raise SetupError(f"cannot read {file}: {describe(error)}") from None
    claims = []
    failures = []
    for record in records:
        if record.get("error") and record["shown"].keys() <= {"finish_reason"}:
            failures.append(record["label"])
            continue
        if "digest" not in record:
            raise InvalidRequestError(f"{record['label']} has no digest; make it with --bit-exact")
        try:
            claims.append(Claim(**record))
        except ValidationError as error:
            raise InvalidRequestError(f"{record['label']} cannot be verified: {list_problems(error)}") from None
    if not claims:
        raise InvalidRequestError(f"{file} has no results")
    return claims, failures


def _read_png(file: Path) -> Iterator[dict[str, Any]]:
    with Image.open(file) as picture:
        if getattr(picture, "is_animated", False):
            raise InvalidRequestError(f"{file} cannot be verified: it is an animation, and a digest is of one picture")
        picture.load()
        metadata = json.loads(picture.info.get("omni", "{}"))
        if not isinstance(metadata, dict):
            raise InvalidRequestError(f"{file} cannot be verified: its metadata is not a JSON object")
        yield metadata | {"label": str(file), "picture": picture.copy(), "shown": {}}


def _read_lines(file: Path) -> Iterator[dict[str, Any]]:
    for label, line in read_json_objects(file):
        if is_http_reply(line) and "request" not in line:
            raise InvalidRequestError(f"{file} is an HTTP reply; give the JSON body of its request with --request")
        for output in _outputs_of(line, label):
            shown = {name: output[name] for name in _SHOWN_FIELDS if name in output}
            yield output | {"label": label, "picture": None, "shown": shown}


def _outputs_of(line: dict[str, Any], label: str) -> list[dict[str, Any]]:
    """A line's outputs, each with the fields that they share. Their seeds count up from the line's."""
    if "outputs" not in line:
        return [line]
    outputs = line["outputs"]
    is_list = isinstance(outputs, list) and outputs and all(isinstance(output, dict) for output in outputs)
    if not (is_list and isinstance(line.get("seed"), int)):
        raise InvalidRequestError(f"{label} cannot be verified: it must have a seed, and a list of objects as outputs")
    was_cut = any(output.get("finish_reason") == "length" for output in outputs)
    own = {name: line[name] for name in (*REPLY_FIELDS, *_OTHER_FIELDS) if name in line}
    if own != {"finish_reason": "length" if was_cut else "stop"}:
        raise InvalidRequestError(
            f"{label} cannot be verified: what stands beside its outputs does not follow from them"
        )
    shared = {name: line[name] for name in _REQUEST_FIELDS if name in line}
    return [output | shared | {"seed": line["seed"] + index} for index, output in enumerate(outputs)]
