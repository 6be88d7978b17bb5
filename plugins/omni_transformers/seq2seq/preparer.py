"""Turns a chat request into the source that an encoder reads, and the start of the decoder's sequence."""

from dataclasses import replace

from transformers import PreTrainedConfig

from omni_core import (
    ChatRequest,
    ContextLengthError,
    Cost,
    InvalidRequestError,
    Prepared,
    PreparerSpec,
    Settings,
    SetupError,
    Tokens,
)
from omni_transformers.limits import context_length
from omni_transformers.prompt.messages import normalize, pictures_of, text_of
from omni_transformers.prompt.preparer import ChatPreparer
from omni_transformers.prompt.prompt import Prompt

_USUAL_MAX_LENGTH = 2048  # for a model that states no limit, as T5 does not
_USUAL_MAX_TOKENS = 512
# A search over beams cannot do what these fields ask, unless they have these values.
_WITHOUT_BEAMS = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0, "ignore_eos": False}
_NEVER_WITH_BEAMS = ("logit_bias", "stop_token_ids", "response_format", "structured_outputs")


def max_length_of(config: PreTrainedConfig, settings: Settings) -> int:
    """The most tokens of a source. Its reply may have as many."""
    return context_length(config, settings) or _USUAL_MAX_LENGTH


class Seq2SeqPreparer(ChatPreparer):
    """Such a model has no roles, so the texts of a conversation are joined into one, a line apart."""

    def __init__(self, spec: PreparerSpec) -> None:
        super().__init__(spec)
        self._context_length = max_length_of(self._config, spec.settings)
        self.max_num_batched_tokens = spec.settings.max_num_batched_tokens or max(
            self.max_num_batched_tokens or 0, 2048
        )
        start = self._defaults.decoder_start_token_id
        if start is None:
            raise SetupError(f"{spec.model} has no decoder_start_token_id in its generation_config.json")
        self._start = start

    def check_architecture(self, model: str) -> None:
        """The family has recognised it."""

    def tokenize(self, request: ChatRequest, add_special_tokens: bool) -> Tokens:
        return super().tokenize(_as_prompt(request), add_special_tokens)

    def prepare(self, request: ChatRequest) -> Prepared[ChatRequest, Prompt]:
        if request.echo or request.scores_prompt:
            raise InvalidRequestError("echo and prompt_logprobs: an encoder-decoder gives its source no logits")
        prepared = super().prepare(_as_prompt(request))
        resolved = prepared.request.model_copy(update={"messages": request.messages, "prompt": request.prompt})
        assert resolved.max_tokens is not None
        source = prepared.payload.tokens
        num_beams, warnings = self._beams_for(resolved)
        warnings = prepared.payload.warnings + warnings
        prompt = replace(prepared.payload, tokens=[self._start], source=source, num_beams=num_beams, warnings=warnings)
        # A search has a cache of its own. Counting it here keeps too many from running at once.
        pages = self._whole_pages(len(source)) + self._whole_pages(resolved.max_tokens)
        cost = Cost(resolved.max_tokens, len(source), cache_tokens=self._whole_pages(pages * num_beams))
        return Prepared(resolved, cost, prompt)

    def _room_for_reply(self, prompt_length: int, needed: int) -> int:
        limit = self._context_length
        if prompt_length > limit:
            raise ContextLengthError.of(
                f"the prompt has {prompt_length} tokens, but the model reads {limit}; shorten it", limit
            )
        # The decoder's first position is its start token's.
        room = min(limit - 1, (self._cache_size.result() or 2 * limit) - self._whole_pages(prompt_length))
        if room < needed:
            raise ContextLengthError.of(
                f"the reply may have up to {needed} tokens, but there is room for {room}", limit
            )
        return room

    def _default_max_tokens(self, prompt_length: int, room: int) -> tuple[int, list[str]]:
        """The model's `max_length` counts the decoder's tokens alone."""
        return self._defaults.max_tokens(1, room if self._defaults.states_length else min(room, _USUAL_MAX_TOKENS))

    def _beams_for(self, request: ChatRequest) -> tuple[int, list[str]]:
        obstacles = [name for name, value in _WITHOUT_BEAMS.items() if getattr(request, name) != value]
        obstacles += [name for name in _NEVER_WITH_BEAMS if getattr(request, name)]
        if self._defaults.num_beams > 1 and obstacles:
            return 1, [f"the model's num_beams={self._defaults.num_beams} is not applied, as {obstacles[0]} is set"]
        return self._defaults.num_beams, []


def _as_prompt(request: ChatRequest) -> ChatRequest:
    if not request.messages or request.prompt:
        return request
    messages = [normalize(message, index, set()) for index, message in enumerate(request.messages)]
    if request.tools or any(pictures_of(message) or message.get("tool_calls") for message in messages):
        raise InvalidRequestError("this model reads text only, and cannot use tools")
    text = "\n".join(filter(None, map(text_of, messages)))
    if not text:
        raise InvalidRequestError("messages: they have no text")
    return request.model_copy(update={"messages": None, "prompt": text})
