"""The state of one output while it is generated: its noise, its sampling, its grammar, its text and its logprobs."""

import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import numpy as np

from omni_core import ChatRequest, FinishReason, Logprob, Output, Prepared, RunnerSpec, ToolCall
from omni_core.sdk import Probes
from omni_transformers.output.detokenizer import Detokenizer, TokenDecoder
from omni_transformers.output.echo import Echo
from omni_transformers.output.logprobs import StepLogprobs
from omni_transformers.prompt.prompt import Prompt
from omni_transformers.sampling.noise import SamplingNoise
from omni_transformers.sampling.sampled_tokens import SampledToken
from omni_transformers.sampling.state import SamplingParams, SamplingRow, SamplingState
from omni_transformers.structured.constraints import GrammarMatcher
from omni_transformers.structured.delta import ReplyDelta, ReplyEnd
from omni_transformers.structured.reply_parser import ReplyParser
from omni_transformers.tools.formats import ParsedToolCall

# What one token adds to a stream: text, logprobs, and any "reasoning", "tool_calls", "tool_call_pieces", "token_ids"
# and "prompt_token_ids".
Addition = tuple[str, tuple[Logprob, ...], dict[str, Any] | None]


class OutputState:
    """One output of a chat request. The runner holds its tokens, and passes them in where they are needed.

    It keeps no reference to the request. In a worker process each batch brings its own copy of that, and a
    `logit_bias` can be large.
    """

    def __init__(
        self,
        ticket: int,
        prepared: Prepared[ChatRequest, Prompt],
        input_tokens: Sequence[int],
        token_decoder: TokenDecoder,
        constraint: Future[GrammarMatcher] | None,
        num_logits: int,
        spec: RunnerSpec,
    ) -> None:
        """`input_tokens` are the prompt or, for an encoder-decoder, the source."""
        request = prepared.request
        prompt = prepared.payload
        prompt_tokens = prompt.tokens if prompt.source else input_tokens
        assert request.max_tokens is not None  # the preparer has filled it in
        assert request.seed is not None  # and the engine this

        self.max_tokens = request.max_tokens
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None  # None until the reply has ended
        self._min_tokens = request.min_tokens
        self._num_logits = num_logits
        self._prompt_length = len(prompt_tokens)
        self._eos_token_ids = prompt.eos_token_ids
        self._stop_token_ids = prompt.stop_token_ids
        self._stop_strings = request.stop or ()
        self._compiled_constraint = constraint

        source = spec.platform.noise(request.seed, request.generator_device, spec.device_index)
        self._noise = SamplingNoise(source, partial(Probes(spec.probes).filter, "on_draw", ticket))
        processors = prompt.rules.processors(
            prompt_tokens, self.max_tokens, spec.platform.device(spec.device_index), input_tokens
        )
        params = SamplingParams.of(request)
        self.sampling = SamplingState(
            params, self._noise, num_logits, self._prompt_length, prompt.logit_bias, processors
        )
        self.may_run_ahead = constraint is None and "processors" not in self.sampling.features  # those read each token

        # A new text loses the space that some tokenizers put before a first word. A grammar counts that space.
        context = prompt_tokens if prompt.reply_format.continues_text or constraint else ()
        self._detokenizer = Detokenizer(token_decoder, context, may_clean_up=bool(prompt.source) and not constraint)
        self._parser = ReplyParser(prompt.reply_format, token_decoder.tokenizer)
        self._stops_after_one_call = prompt.reply_format.stops_after_one_call
        self._begun_call: ToolCall | None = None  # the one whose arguments are being streamed, with those sent so far
        self._pieces: list[str] = []  # of its text
        self._output = Output(
            prompt_tokens=len(input_tokens), generator_device=source.name, warnings=list(prompt.warnings)
        )
        self.num_alternatives: int | None = None  # for each token's logprobs; None if it wants no logprobs
        if request.logprobs is not False:
            self.num_alternatives = 0 if request.logprobs is True else request.logprobs
        self._echoes = request.echo
        self._prompt_alternatives = request.prompt_logprobs
        self.echo = None
        if request.echo or request.scores_prompt:
            counts = (self.num_alternatives if request.echo else None, request.prompt_logprobs)
            most = max((count for count in counts if count is not None), default=None)
            self.echo = Echo(request.prompt, prompt_tokens, token_decoder, most)
        if request.return_token_ids:
            self._output.prompt_token_ids = list(input_tokens)

    def sampling_row(self, sequence: Sequence[int], is_ahead: bool) -> SamplingRow:
        """What the sampler needs for the next token or, with `is_ahead`, for the one after."""
        token_mask = None
        if self._constraint:
            token_mask = self._constraint.token_mask()
        elif self.num_tokens + is_ahead < self._min_tokens:
            token_mask = self._mask_without_end_tokens
        return SamplingRow(self.sampling, sequence, is_ahead, self.num_alternatives, token_mask)

    def add(self, sampled: SampledToken) -> Addition:
        """Add a token that was sampled, and return what to stream for it. The first one also brings any echo."""
        is_first = self.num_tokens == 0
        if self.max_tokens == 0:
            self.finish_reason = "length"
        text, logprobs, data = self._add_token(sampled) if self.max_tokens else ("", (), None)
        if is_first and self.echo:
            if self._prompt_alternatives is not None:
                self._output.prompt_logprobs = self.echo.with_alternatives(self._prompt_alternatives)
            if self._echoes:
                text = self.echo.text + text
            if self._echoes and self.num_alternatives is not None:
                logprobs = (*self.echo.with_alternatives(self.num_alternatives), *logprobs)
        if self._output.prompt_token_ids:
            data = {**(data or {}), "token_ids": [sampled.token] if self.max_tokens else []}
            if is_first:
                data["prompt_token_ids"] = self._output.prompt_token_ids
        self._pieces.append(text)
        self._output.logprobs += logprobs
        return text, logprobs, data

    def output(self, sequence: list[int]) -> Output:
        """Return the reply once it has ended. `sequence` is the prompt and all the tokens that were sampled."""
        assert self.finish_reason is not None
        self._output.token_ids = sequence[self._prompt_length : self._prompt_length + self.num_tokens]
        self._output.text = "".join(self._pieces)
        self._output.finish_reason = self.finish_reason
        return self._output

    def _add_token(self, sampled: SampledToken) -> Addition:
        token = sampled.token
        if self.num_tokens == self._min_tokens:
            self._parser.set_stop_strings(self._stop_strings)
        self.num_tokens += 1
        self._noise.consume()
        step = None
        if self.num_alternatives is not None:
            alternatives = dict(sampled.alternatives[: self.num_alternatives])
            step = StepLogprobs(token, sampled.logprob, alternatives, self._detokenizer)

        delta = self._add_text(token)
        text = delta.content
        has_data = delta.reasoning or delta.calls or delta.begun_call or self._begun_call
        data = self._add_reasoning_and_calls(delta) if has_data else None
        if step is None:
            return text, (), data
        if not self._is_end_token(token) and not self._detokenizer.special_text(token):
            # So that the tokens join to the text, a character of several tokens belongs to the last of them.
            step.set_text(self._detokenizer.last_decoded)
        return text, (step.logprob(),), data

    def _add_text(self, token: int) -> ReplyDelta:
        """Decode the token, decide whether it ends the reply, and return what can now be shown."""
        is_end_token = self._is_end_token(token)
        is_full = self.num_tokens == self.max_tokens
        is_done = is_end_token
        if self._constraint:
            self._constraint.add(None if is_end_token else token)
            is_done = self._constraint.may_end if is_end_token else self._constraint.is_complete
        is_last = is_end_token or is_done or is_full

        special_token = self._detokenizer.special_text(token)
        end = None
        if is_last:
            is_cut = token not in self._eos_token_ids if is_end_token else not is_done
            end = ReplyEnd(is_cut, special_token if is_end_token else "")
        # An end token is no part of the text. A special one may still complete a stop string.
        text = self._detokenizer.add(None if is_end_token else token, is_last)
        delta = self._parser.add(text, special_token, end)

        if is_done or self._parser.found_stop_string:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"
        return delta

    def _add_reasoning_and_calls(self, delta: ReplyDelta) -> dict[str, Any] | None:
        data: dict[str, Any] = {}
        if delta.reasoning:
            data["reasoning"] = delta.reasoning
            self._output.reasoning = (self._output.reasoning or "") + delta.reasoning
            self._output.reasoning_tokens = self.num_tokens
        calls = delta.calls
        if calls and self._stops_after_one_call:
            calls = calls[:1]
            self.finish_reason = "stop"
        if calls:
            data["tool_calls"] = [self._with_id(call) for call in calls]
            self._output.tool_calls += data["tool_calls"]
        if delta.content:  # what had begun was no call after all
            self._begun_call = None
        if delta.begun_call and not self.finish_reason:
            data.update(self._add_to_begun_call(delta.begun_call))
        return data or None

    def _with_id(self, call: ParsedToolCall) -> ToolCall:
        """A finished call has the id under which its pieces were streamed, if it begins with those."""
        begun, self._begun_call = self._begun_call, None
        if begun and begun.name == call.name and call.arguments.startswith(begun.arguments):
            return ToolCall(begun.id, *call)
        return ToolCall(_new_call_id(), *call)

    def _add_to_begun_call(self, call: ParsedToolCall) -> dict[str, Any]:
        begun = self._begun_call or ToolCall(_new_call_id(), call.name, "")
        piece = call.arguments.removeprefix(begun.arguments)
        if not (piece and call.name == begun.name and call.arguments.startswith(begun.arguments)):
            return {}
        self._begun_call = ToolCall(begun.id, *call)
        return {"tool_call_pieces": [ToolCall(begun.id, call.name, piece)]}

    def _is_end_token(self, token: int) -> bool:
        if token in self._eos_token_ids:
            return True
        return self._stop_token_ids is not None and token in self._stop_token_ids

    @cached_property
    def _constraint(self) -> GrammarMatcher | None:
        return self._compiled_constraint.result() if self._compiled_constraint else None

    @cached_property
    def _mask_without_end_tokens(self) -> np.ndarray:
        end_tokens = [*self._eos_token_ids, *(self._stop_token_ids.ids if self._stop_token_ids else ())]
        return np.packbits(~np.isin(np.arange(self._num_logits), end_tokens), bitorder="little")


def _new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
