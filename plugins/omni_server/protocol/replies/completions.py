"""Writes a language model's reply in the shapes of OpenAI's two text routes, whole or in chunks."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from omni_core import Logprob, Output, Progress, Result
from omni_server.context import RequestContext
from omni_server.protocol.replies.call_pieces import CallPiece, CallPieces, whole_calls
from omni_server.protocol.replies.json_replies import digest_field, warnings_field
from omni_server.protocol.replies.logprobs import (
    alternatives,
    by_token_id,
    characters_begun,
    chat_entry,
    finite,
    named_by_id,
    token_name,
)
from omni_server.protocol.requests.text import ParsedTextBody

JsonObject = dict[str, object]


class _Part(NamedTuple):
    """A whole choice, or what one step adds to it."""

    text: str = ""
    logprobs: Sequence[Logprob] = ()
    reasoning: str | None = None
    tool_calls: Sequence[CallPiece] = ()
    token_ids: Sequence[int] = ()  # only if the request has asked for them


@dataclass
class _PromptLogprob:
    """It is converted as the reply is encoded, to another shape than a reply's own logprobs."""

    logprob: Logprob


class CompletionWriter:
    """Writes one reply of `/v1/completions`. It has a choice for each of the `n` outputs of each prompt, in order."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    has_prompt_in_choices = True  # whether each choice has its prompt's ids and logprobs, or the reply as a whole

    def __init__(self, context: RequestContext, parsed: ParsedTextBody) -> None:
        self._context = context
        self._id = f"{self.id_prefix}-{context.id}"
        self._parsed = parsed
        self._created = int(time.time())
        self._text_offsets: dict[int, int] = {}  # for each choice that has begun, where its next token starts
        self._num_calls: Counter[int] = Counter()  # by choice
        self._call_pieces = CallPieces()
        self._last_steps: dict[int, Progress] = {}  # by prompt

    def whole(self, results: list[Result]) -> JsonObject:
        """The reply as one object. Its choices are an iterator, and they hold `Logprob`s for `convert_logprob`."""
        choices = self._whole_choices(_outputs_of(results))
        warnings = warnings_field(self._context.warnings)
        of_prompt = {} if self.has_prompt_in_choices else _prompt_fields(results[0].outputs[0])
        return self._head(self.whole_object) | _totals(results) | warnings | of_prompt | {"choices": choices}

    def step_chunks(self, prompt_index: int, step: Progress) -> Iterator[JsonObject]:
        """Yield the chunk for one step of a prompt's reply, if the step added anything."""
        self._last_steps[prompt_index] = step
        data = step.data or {}
        calls = list(self._call_pieces.of_step(step)) if data else ()
        part = _Part(step.text, step.logprobs, data.get("reasoning"), calls, data.get("token_ids", ()))
        of_prompt = {"prompt_token_ids": data["prompt_token_ids"]} if "prompt_token_ids" in data else {}
        if any(part) or of_prompt:
            choice = self._choice(prompt_index * self._parsed.n + step.index, part, None)
            yield self._chunk(choice | of_prompt) if self.has_prompt_in_choices else self._chunk(choice) | of_prompt

    def last_chunks(self, results: list[Result]) -> Iterator[JsonObject]:
        """Yield the chunks that end a stream: each choice's finish reason, and then the usage if it is wanted."""
        at_end = {"generator_device": results[0].generator_device, **warnings_field(self._context.warnings)}
        for index, output in enumerate(_outputs_of(results)):
            choice = self._choice(index, _Part(), _finish_reason(output)) | digest_field(output.digest)
            yield self._chunk(choice) | at_end
            output.logprobs.clear()  # freeing all of them at the end would hold the GIL
        if self._parsed.include_usage:
            yield self._head(self.chunk_object) | {"choices": []} | _totals(results)

    def convert_logprob(self, logprob: Logprob | _PromptLogprob) -> object:
        """The JSON for one token and its alternatives."""
        if isinstance(logprob, _PromptLogprob):
            return by_token_id(logprob.logprob)
        return self._entry_of(self._named(logprob))

    def _named(self, logprob: Logprob) -> Logprob:
        return named_by_id(logprob) if self._parsed.names_tokens_by_id else logprob

    def _entry_of(self, logprob: Logprob) -> object:
        return alternatives(logprob)

    def _head(self, object_name: str) -> JsonObject:
        return {
            "id": self._id,
            "object": object_name,
            "model": self._parsed.shown_model,
            "created": self._created,
            "seed": self._parsed.seed,
        }

    def _chunk(self, choice: JsonObject) -> JsonObject:
        chunk = self._head(self.chunk_object) | {"choices": [choice]}
        if self._parsed.has_usage_in_each_chunk:
            steps = self._last_steps.values()
            chunk["usage"] = _usage(sum(step.tokens_read for step in steps), sum(step.done for step in steps))
        return chunk

    def _whole_choices(self, outputs: list[Output]) -> Iterator[JsonObject]:
        for index, output in enumerate(outputs):
            part = _Part(output.text or "", output.logprobs, output.reasoning, whole_calls(output.tool_calls))
            choice = self._choice(index, part, _finish_reason(output)) | digest_field(output.digest)
            if output.prompt_token_ids:
                choice["token_ids"] = output.token_ids
            yield choice | (_prompt_fields(output) if self.has_prompt_in_choices else {})
            output.prompt_logprobs.clear()
            output.logprobs.clear()  # freeing all of them at the end would hold the GIL

    def _choice(self, index: int, part: _Part, reason: str | None) -> JsonObject:
        choice: JsonObject = {
            "index": index,
            "finish_reason": reason,
            "seed": self._parsed.seed + index % self._parsed.n,
        }
        choice.update(self._content(index, part))
        if part.token_ids:
            choice["token_ids"] = part.token_ids
        self._text_offsets.setdefault(index, 0)
        return choice

    def _content(self, index: int, part: _Part) -> JsonObject:
        """The fields of a choice that hold its text and its log probabilities."""
        text, logprobs = part.text, part.logprobs
        if not logprobs:
            return {"text": text, "logprobs": None}
        offsets = []
        offset = self._text_offsets.get(index, 0)
        for logprob in logprobs:
            offsets.append(offset)
            offset += characters_begun(logprob)
        self._text_offsets[index] = offset
        table = {
            "tokens": [token_name(self._named(logprob)) for logprob in logprobs],
            "token_logprobs": [finite(logprob) for logprob in logprobs],
            "top_logprobs": self._logprob_entries(logprobs),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": table}

    def _logprob_entries(self, logprobs: Sequence[Logprob]) -> Sequence[object]:
        """Convert a chunk's log probabilities. A whole reply leaves that to its encoder, so other threads can run."""
        if self._parsed.streams:
            return [self.convert_logprob(logprob) for logprob in logprobs]
        return logprobs


class ChatWriter(CompletionWriter):
    """Writes one reply of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_prompt_in_choices = False

    def _entry_of(self, logprob: Logprob) -> object:
        return chat_entry(logprob)

    def _content(self, index: int, part: _Part) -> JsonObject:
        message: JsonObject = {"content": part.text}
        if index not in self._text_offsets:  # only a choice's first chunk has the role
            message = {"role": "assistant", **message}
        if part.reasoning:  # clients know it by one name or the other
            message["reasoning"] = message["reasoning_content"] = part.reasoning
        if part.tool_calls:
            message["content"] = part.text or None
            message["tool_calls"] = [self._tool_call(index, call) for call in part.tool_calls]
        key = "delta" if self._parsed.streams else "message"
        if not part.logprobs:
            return {key: message, "logprobs": None}
        return {key: message, "logprobs": {"content": self._logprob_entries(part.logprobs)}}

    def _tool_call(self, index: int, piece: CallPiece) -> JsonObject:
        entry: JsonObject = {"function": {"arguments": piece.text}}
        if piece.is_first:
            function = {"name": piece.call.name, "arguments": piece.text}
            entry = {"id": piece.call.id, "type": "function", "function": function}
            self._num_calls[index] += 1
        if self._parsed.streams:
            entry["index"] = self._num_calls[index] - 1
        return entry


def _prompt_fields(output: Output) -> JsonObject:
    """Those of the prompt's token ids and logprobs that the request has asked for."""
    fields = {
        "prompt_token_ids": output.prompt_token_ids,
        "prompt_logprobs": [_PromptLogprob(logprob) for logprob in output.prompt_logprobs],
    }
    return {name: values for name, values in fields.items() if values}


def _finish_reason(output: Output) -> str:
    return "tool_calls" if output.tool_calls and output.finish_reason == "stop" else output.finish_reason


def _usage(read: int, written: int) -> JsonObject:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _outputs_of(results: list[Result]) -> list[Output]:
    return [output for result in results for output in result.outputs]


def _totals(results: list[Result]) -> JsonObject:
    """The fields of a reply that are known only once it has ended."""
    read = sum(result.outputs[0].prompt_tokens for result in results)
    written = sum(len(output.token_ids) for output in _outputs_of(results))
    # A prompt counts once for all its outputs, and so does the part of it that none of them had to compute.
    cached = sum(min(output.cached_tokens for output in result.outputs) for result in results)
    usage = _usage(read, written) | {"prompt_tokens_details": {"cached_tokens": cached}}
    drafted = sum(output.draft_tokens for output in _outputs_of(results))
    if drafted:
        accepted = sum(output.accepted_draft_tokens for output in _outputs_of(results))
        details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
        usage["completion_tokens_details"] = details
    return {"usage": usage, "generator_device": results[0].generator_device}
