"""Turns a chat request into tokens, and refuses what the model or its template would reject or ignore."""

import logging
from functools import partial
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from omni_core import ChatRequest, Cost, InvalidRequestError, Limits, Prepared, Preparer, PreparerSpec, SetupError
from omni_core.sdk import character_limit, is_far_too_long, too_many_characters
from omni_transformers.attention.backends import page_size_of
from omni_transformers.chat.generation_config import GenerationDefaults
from omni_transformers.chat.prompt import Prompt
from omni_transformers.chat.template import ChatTemplate, Message, TemplateOptions
from omni_transformers.chat.token_tables import TokenTables
from omni_transformers.limits import (
    BYTES_PER_LISTED_TOKEN,
    DEFAULT_MAX_MODEL_LEN,
    chat_batch_limits,
    check_token_ids,
    context_length,
)
from omni_transformers.loading import load_config, load_tokenizer

_log = logging.getLogger("omni_transformers")
_MAX_MESSAGES = 16384
_MANY_MESSAGES = 256  # from here on, counting tokens is cheap next to a template that scans all messages for each one


class ChatPreparer(Preparer[ChatRequest, Prompt]):
    """Prepares conversations and bare prompts for a causal language model."""

    request_type = ChatRequest
    thread_safe = True  # the tokenizer is never asked to truncate or pad, so its state stays as it is

    def __init__(self, spec: PreparerSpec) -> None:
        self.max_num_seqs, self.max_num_batched_tokens = chat_batch_limits(spec.platform, spec.settings)
        self._platform_name = spec.platform.name
        self._page_size = page_size_of(spec.platform, spec.settings)
        self._cache_size = spec.cache_tokens  # a future, which is done before the first request
        self._config = load_config(spec.model, spec.settings)
        _require_causal_model(spec.model, self._config)
        self._tokenizer = load_tokenizer(spec.model, spec.settings)
        self._template = ChatTemplate(self._tokenizer)
        self._context_length = context_length(self._config, spec.settings) or DEFAULT_MAX_MODEL_LEN
        self._token_tables = TokenTables(self._config)

        self._defaults = GenerationDefaults(spec.model, self._config)
        for warning in self._defaults.warnings:
            _log.warning("%s: %s", spec.model, warning)
        self._eos_token_ids = frozenset(self._defaults.eos_token_ids)
        if self._tokenizer.eos_token_id is not None:
            self._eos_token_ids |= {self._tokenizer.eos_token_id}

    def from_text(self, text: str) -> dict[str, Any]:
        """Read a bare text as a user's message or, if the model has no chat template, as a prompt to continue."""
        if self._tokenizer.chat_template:
            return {"messages": [{"role": "user", "content": text}]}
        return {"prompt": text}

    def memory_needed(self, request: ChatRequest) -> int:
        """Estimate the size of the list of tokens, at one token for each character."""
        num_characters = 0
        if isinstance(request.prompt, str):
            num_characters = len(request.prompt)
        for message in (request.messages or [])[:_MAX_MESSAGES]:
            num_characters += _length_of_content(message.get("content"))
        return BYTES_PER_LISTED_TOKEN * min(num_characters, self._context_length)

    def describe_capacity(self, limits: Limits) -> str:
        """Say how many tokens the KV cache holds, and how many replies can run at once."""
        max_replies = limits.max_num_seqs * limits.depth
        capacity = f"up to {max_replies} replies run at once"
        if not limits.cache_tokens:
            return capacity
        capacity = f"the KV cache holds {limits.cache_tokens:,} tokens; {capacity}"
        if limits.cache_tokens < self._context_length:
            return f"{capacity}, but none can fill the model's context of {self._context_length:,} tokens"
        return capacity

    def prepare(self, request: ChatRequest) -> Prepared[ChatRequest, Prompt]:
        tokens = self._tokenize(request)
        room = self._room_for_reply(len(tokens), needed=request.max_tokens or 1)
        check_token_ids("the prompt", tokens, self._config)

        warnings = list(self._defaults.warnings)
        max_tokens = request.max_tokens
        if max_tokens is None:
            max_tokens, length_warnings = self._defaults.max_tokens(len(tokens), room)
            warnings += length_warnings
        request = self._with_defaults(request, max_tokens)
        self._check_generator_device(request)

        prompt = Prompt(
            tokens=tokens,
            eos_token_ids=frozenset() if request.ignore_eos else self._eos_token_ids,
            stop_token_ids=self._token_tables.table_of("stop_token_ids", request.stop_token_ids),
            logit_bias=self._token_tables.table_of("logit_bias", request.logit_bias),
            rules=self._defaults.rules,
            warnings=warnings,
        )
        cache_tokens = self._whole_pages(len(tokens) + max_tokens)
        cost = Cost(steps=max_tokens, tokens=len(tokens), chunked=True, cache_tokens=cache_tokens, grows=True)
        return Prepared(request, cost, prompt)

    def _whole_pages(self, num_tokens: int) -> int:
        """The most of the cache that a sequence of this length takes."""
        rounded_up = num_tokens + -num_tokens % self._page_size
        return min(rounded_up, self._cache_size.result() or rounded_up)

    def _with_defaults(self, request: ChatRequest, max_tokens: int) -> ChatRequest:
        """Copy the request, with the model's own values in the fields that it leaves unset."""
        changes: dict[str, object] = {"max_tokens": max_tokens}
        for name, default in self._defaults.request_fields.items():
            if getattr(request, name) is None:
                changes[name] = default
        return request.model_copy(update=changes)

    def _check_generator_device(self, request: ChatRequest) -> None:
        """Refuse to sample from an emulated stream, as it gives no exponential noise."""
        name = request.generator_device
        if request.temperature and name not in ("host", "cpu", "portable", "device", self._platform_name):
            raise InvalidRequestError(
                f"generator_device {name!r} cannot sample tokens; use 'host', 'portable' or 'device'"
            )

    def _room_for_reply(self, prompt_length: int, needed: int) -> int:
        """Return how many tokens fit after the prompt, in the context and in the KV cache. Refuse if too few do."""
        limit = self._context_length
        limit_text = f"the model reads {limit}"
        cache_size = self._cache_size.result()
        if cache_size and cache_size < limit:
            limit = cache_size
            limit_text = f"the KV cache holds {limit}"

        room = limit - prompt_length
        if room < needed:
            advice = f"max_tokens={room} would do" if room > 0 else "shorten the prompt"
            raise InvalidRequestError(
                f"the prompt has {prompt_length} tokens and the reply up to {needed}, but {limit_text}; {advice}"
            )
        return room

    def _tokenize(self, request: ChatRequest) -> list[int]:
        """Return the tokens of the request's conversation or of its prompt."""
        if bool(request.messages) == bool(request.prompt):
            raise InvalidRequestError("give either messages or a prompt")
        if request.messages:
            tokens = self._tokenize_conversation(request.messages, request.chat_template_kwargs or {})
        elif request.chat_template_kwargs:
            raise InvalidRequestError("chat_template_kwargs would be ignored, as a prompt takes no template")
        elif isinstance(request.prompt, list):
            tokens = request.prompt
        else:
            tokens = self._encode(request.prompt or "", add_special_tokens=True)
        if not tokens:
            raise InvalidRequestError("the prompt has no tokens")
        return tokens

    def _tokenize_conversation(self, messages: list[Message], options: TemplateOptions) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InvalidRequestError("this model has no chat template; give a prompt in place of messages")
        max_messages = min(_MAX_MESSAGES, self._context_length)
        if len(messages) > max_messages:
            raise InvalidRequestError(
                f"the conversation has {len(messages)} messages, and the limit for a model that reads "
                f"{self._context_length} tokens is {max_messages}; shorten it"
            )

        messages = self._template.normalize(messages)
        self._check_texts_fit(messages)
        text = self._template.render(messages, options)
        tokens = self._encode(text, add_special_tokens=False)  # the template has written them
        if len(tokens) < self._context_length:  # a longer one is refused anyway
            self._template.check_nothing_dropped(messages, options)
        return tokens

    def _check_texts_fit(self, messages: list[Message]) -> None:
        """Refuse a large conversation before the template runs, if its texts alone are too long."""
        num_characters = sum(len(message["content"]) for message in messages)
        has_too_many_characters = num_characters > character_limit(self._context_length)
        if len(messages) < _MANY_MESSAGES and not has_too_many_characters:
            return
        # Templates drop the reasoning from earlier replies, so only the other texts are sure to count.
        texts = [message["content"].strip() for message in messages if message["role"] != "assistant"]
        num_text_tokens = len(self._encode("".join(texts), add_special_tokens=False))
        if num_text_tokens + len(messages) > self._context_length:  # each message adds at least one token
            raise self._far_too_long()
        if has_too_many_characters:
            raise too_many_characters(num_characters, self._context_length)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize a text, unless its start already shows that it is far too long."""
        encode = partial(self._tokenizer.encode, verbose=False, add_special_tokens=add_special_tokens)
        if is_far_too_long(text, self._context_length, encode):
            raise self._far_too_long()
        return encode(text)

    def _far_too_long(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"the prompt has far more tokens than the model reads, {self._context_length}; shorten it"
        )


def _require_causal_model(model: str, config: PreTrainedConfig) -> None:
    """Raise `SetupError` unless the model was saved to generate text, and there is a causal class to load it with."""
    architecture = config.architectures[0] if config.architectures else None
    was_saved_to_generate = (
        architecture is None
        or architecture.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
        or architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    )
    has_causal_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not was_saved_to_generate or not (has_causal_class or has_own_code):
        raise SetupError(
            f"no runner serves {model!r}: {architecture or config.model_type} is not a causal language model, so it "
            "cannot chat, and the folder has no modules.json from sentence-transformers, so it cannot embed"
        )


def _length_of_content(content: object) -> int:
    """Count the characters of a message's content, which has not been validated yet."""
    if isinstance(content, str):
        return len(content)
    if isinstance(content, list):
        texts = [part.get("text") for part in content if isinstance(part, dict)]
        return sum(len(text) for text in texts if isinstance(text, str))
    return 0
