"""What a file of results says about an output, and what `omni verify` needs to make it again."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict

from omni_core import Output, Result, SeededRequest

_FORMAT = 1
_NOT_STORED = {"request_id", "priority", "cache_salt", "n"}


def request_hash(fields: Mapping[str, object], inputs: Iterable[bytes] = ()) -> str:
    """A hash of a request's stored fields, and of any inputs that are not stored, such as the pixels of a picture."""
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for data in inputs:
        digest.update(hashlib.sha256(data).digest())
    return digest.hexdigest()[:16]


def reply_record(output: Output) -> dict[str, object]:
    """A language model's reply, as values that JSON can hold."""
    record: dict[str, object] = {
        "text": output.text,
        "finish_reason": output.finish_reason,
        "token_ids": output.token_ids,
    }
    if output.prompt_token_ids:
        record["prompt_token_ids"] = output.prompt_token_ids
    for name in ("logprobs", "prompt_logprobs"):
        entries = [asdict(logprob) for logprob in getattr(output, name)]
        if entries:
            if math.isnan(entries[0]["logprob"]):  # a prompt's first token has none, and JSON has no NaN
                entries[0]["logprob"] = None
            record[name] = entries
    if output.reasoning:
        record["reasoning"] = output.reasoning
    if output.tool_calls:
        record["tool_calls"] = [asdict(call) for call in output.tool_calls]
    return record


def provenance(model: str, result: Result, index: int = 0) -> dict[str, object]:
    """The fields to write beside one of a result's outputs. There are none unless it has a digest."""
    digest = result.outputs[index].digest
    if digest is None or result.request is None:
        return {}
    fields = result.request.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_STORED)
    if isinstance(result.request, SeededRequest):
        fields["seed"] = (result.request.seed or 0) + index
    settings = {name: result.settings[name] for name in ("variant", "revision") if result.settings.get(name)}
    made_from = {"model": model, "settings": settings, "request": fields, "request_hash": request_hash(fields)}
    return {"digest": digest, "format": _FORMAT, **made_from}
