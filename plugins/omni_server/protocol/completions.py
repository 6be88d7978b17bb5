"""Writes a language model's reply in the shapes of OpenAI's two text routes, whole or in chunks."""

import time
from collections.abc import Iterator, Sequence

from omni_core import FinishReason, Logprob, Output, Progress, Result
from omni_server.protocol.logprobs import alternatives, characters_begun, chat_entry, finite, token_name
from omni_server.protocol.replies import digest_field

JsonObject = dict[str, object]


class CompletionWriter:
    """Writes one reply of `/v1/completions`. It has a choice for each of the `n` outputs of each prompt, in order."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, request_id: str, model: str, seed: int, n: int, streams: bool) -> None:
        self._id = f"{self.id_prefix}-{request_id}"
        self._model = model
        self._seed = seed
        self._n = n
        self._streams = streams
        self._created = int(time.time())
        self._text_offsets: dict[int, int] = {}  # for each choice that has begun, where its next token starts

    def whole(self, results: list[Result]) -> JsonObject:
        """The reply as one object. Its choices are an iterator, and they hold `Logprob`s for `convert_logprob`."""
        choices = self._whole_choices(_outputs_of(results))
        return self._head(self.whole_object) | _totals(results) | {"choices": choices}

    def step_chunks(self, prompt_index: int, step: Progress) -> Iterator[JsonObject]:
        """Yield the chunk for one step of a prompt's reply, if the step added anything."""
        if step.text or step.logprobs:
            choice = self._choice(prompt_index * self._n + step.index, step.text, step.logprobs, None)
            yield self._head(self.chunk_object) | {"choices": [choice]}

    def last_chunks(self, results: list[Result], include_usage: bool) -> Iterator[JsonObject]:
        """Yield the chunks that end a stream: each choice's finish reason, and then the usage if it is wanted."""
        head = self._head(self.chunk_object)
        for index, output in enumerate(_outputs_of(results)):
            choice = self._choice(index, "", (), output.finish_reason) | digest_field(output.digest)
            yield head | {"choices": [choice], "generator_device": results[0].generator_device}
            output.logprobs.clear()  # freeing all of them at the end would hold the GIL
        if include_usage:
            yield head | {"choices": []} | _totals(results)

    def convert_logprob(self, logprob: Logprob) -> object:
        """The JSON for one token and its alternatives."""
        return alternatives(logprob)

    def _head(self, object_name: str) -> JsonObject:
        return {
            "id": self._id,
            "object": object_name,
            "model": self._model,
            "created": self._created,
            "seed": self._seed,
        }

    def _whole_choices(self, outputs: list[Output]) -> Iterator[JsonObject]:
        for index, output in enumerate(outputs):
            yield self._choice(index, output.text or "", output.logprobs, output.finish_reason) | digest_field(
                output.digest
            )
            output.logprobs.clear()  # freeing all of them at the end would hold the GIL

    def _choice(self, index: int, text: str, logprobs: Sequence[Logprob], reason: FinishReason | None) -> JsonObject:
        choice: JsonObject = {"index": index, "finish_reason": reason, "seed": self._seed + index % self._n}
        choice.update(self._content(index, text, logprobs))
        self._text_offsets.setdefault(index, 0)
        return choice

    def _content(self, index: int, text: str, logprobs: Sequence[Logprob]) -> JsonObject:
        """The fields of a choice that hold its text and its log probabilities."""
        if not logprobs:
            return {"text": text, "logprobs": None}
        offsets = []
        offset = self._text_offsets.get(index, 0)
        for logprob in logprobs:
            offsets.append(offset)
            offset += characters_begun(logprob)
        self._text_offsets[index] = offset
        table = {
            "tokens": [token_name(logprob) for logprob in logprobs],
            "token_logprobs": [finite(logprob) for logprob in logprobs],
            "top_logprobs": self._logprob_entries(logprobs),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": table}

    def _logprob_entries(self, logprobs: Sequence[Logprob]) -> Sequence[object]:
        """Convert a chunk's log probabilities. A whole reply leaves that to its encoder, so other threads can run."""
        if self._streams:
            return [self.convert_logprob(logprob) for logprob in logprobs]
        return logprobs


class ChatWriter(CompletionWriter):
    """Writes one reply of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def convert_logprob(self, logprob: Logprob) -> object:
        return chat_entry(logprob)

    def _content(self, index: int, text: str, logprobs: Sequence[Logprob]) -> JsonObject:
        message = {"content": text}
        if index not in self._text_offsets:  # only a choice's first chunk has the role
            message = {"role": "assistant", "content": text}
        key = "delta" if self._streams else "message"
        if not logprobs:
            return {key: message, "logprobs": None}
        return {key: message, "logprobs": {"content": self._logprob_entries(logprobs)}}


def _outputs_of(results: list[Result]) -> list[Output]:
    return [output for result in results for output in result.outputs]


def _totals(results: list[Result]) -> JsonObject:
    """The fields of a reply that are known only once it has ended."""
    read = sum(result.outputs[0].prompt_tokens for result in results)
    written = sum(len(output.token_ids) for output in _outputs_of(results))
    # A prompt counts once for all its outputs, and so does the part of it that none of them had to compute.
    cached = sum(min(output.cached_tokens for output in result.outputs) for result in results)
    usage = {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    return {"usage": usage, "generator_device": results[0].generator_device}
