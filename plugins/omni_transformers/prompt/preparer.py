"""Turns a chat request into tokens, and refuses what the model or its template would reject or ignore."""

import logging
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from omni_core import (
    ChatRequest,
    ContextLengthError,
    Cost,
    InvalidRequestError,
    Limits,
    Lora,
    Prepared,
    Preparer,
    PreparerSpec,
    SetupError,
    Tokens,
)
from omni_core.sdk import check_loras, listed_loras
from omni_transformers.attention.backends import page_size_of
from omni_transformers.limits import (
    DEFAULT_MAX_MODEL_LEN,
    chat_batch_limits,
    check_token_ids,
    context_length,
    counting_limit,
    listed_tokens,
    skip_unit,
)
from omni_transformers.model.loading import load_config, load_tokenizer
from omni_transformers.prompt.encoder import PromptEncoder
from omni_transformers.prompt.generation_config import GenerationDefaults
from omni_transformers.prompt.prompt import Prompt
from omni_transformers.sampling.token_tables import TokenTables
from omni_transformers.structured.constraints import GrammarCompiler
from omni_transformers.vision.reader import has_vision_class

_log = logging.getLogger("omni_transformers")


class ChatPreparer(Preparer[ChatRequest, Prompt]):
    """Prepares conversations and bare prompts for a causal language model."""

    request_type = ChatRequest
    thread_safe = True  # the tokenizer is never asked to truncate or pad, so its state stays as it is

    def __init__(self, spec: PreparerSpec) -> None:
        self.max_num_seqs, self.max_num_batched_tokens = chat_batch_limits(spec.platform, spec.settings)
        self._platform_name = spec.platform.name
        self._settings = spec.settings
        self._page_size = page_size_of(spec.platform, spec.settings)
        self._skip_unit = skip_unit(self._page_size, spec.settings.deterministic)
        self._cache_size = spec.cache_tokens  # a future, which is done before the first request
        self._config = load_config(spec.model, spec.settings)
        self.check_architecture(spec.model)
        self._tokenizer = load_tokenizer(spec.model, spec.settings)
        self._context_length = context_length(self._config, spec.settings) or DEFAULT_MAX_MODEL_LEN
        self._token_tables = TokenTables(self._config)

        self._defaults = GenerationDefaults(spec.model, self._config)
        for warning in self._defaults.warnings:
            _log.warning("%s: %s", spec.model, warning)
        self._eos_token_ids = frozenset(self._defaults.eos_token_ids)
        if self._tokenizer.eos_token_id is not None:
            self._eos_token_ids |= {self._tokenizer.eos_token_id}
        grammars = GrammarCompiler(self._tokenizer, self._eos_token_ids)
        self._encoder = PromptEncoder(
            spec.model, spec.settings, self._config, self._tokenizer, grammars, self._context_length
        )

    def check_architecture(self, model: str) -> None:
        _require_causal_model(model, self._config)

    def from_text(self, text: str) -> dict[str, Any]:
        """Read a bare text as a user's message or, if the model has no chat template, as a prompt to continue."""
        if self._tokenizer.chat_template:
            return {"messages": [{"role": "user", "content": text}]}
        return {"prompt": text}

    def memory_needed(self, request: ChatRequest) -> int:
        return self._encoder.memory_needed(request)

    def tokenize(self, request: ChatRequest, add_special_tokens: bool) -> Tokens:
        tokens = self._encoder.encode(request, counting_limit(self._context_length), add_special_tokens).tokens
        return listed_tokens(tokens, self._tokenizer, self._context_length)

    def detokenize(self, ids: list[int]) -> str:
        check_token_ids("tokens", ids, self._config)
        known = [token for token in ids if token < len(self._tokenizer)]  # a model may have spare rows, with no text
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def describe_tokenizer(self) -> dict[str, object]:
        tokenizer = self._tokenizer
        return {
            "tokenizer_class": type(tokenizer).__name__,
            **{name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
            "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
            "model_max_length": self._context_length,
        }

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
        if request.echo and request.messages:
            raise InvalidRequestError("echo: it needs a prompt in place of messages")
        if request.max_tokens == 0 and not (request.echo or request.scores_prompt):
            raise InvalidRequestError("max_tokens: it must be at least 1, unless echo or prompt_logprobs is set")
        check_loras(request.lora, self._settings.lora_modules or ())
        tokens, reply_format, pictures = self._encoder.encode(request, self._context_length)
        if pictures and request.scores_prompt:
            raise InvalidRequestError("prompt_logprobs: a picture has no tokens to score")
        if not tokens:
            raise InvalidRequestError("the prompt has no tokens")
        room = self._room_for_reply(len(tokens), needed=1 if request.max_tokens is None else request.max_tokens)
        if pictures is None:  # a placeholder may lie outside the vocabulary
            check_token_ids("the prompt", tokens, self._config)

        warnings = [*self._defaults.warnings, *reply_format.warnings]
        max_tokens = request.max_tokens
        if max_tokens is None:
            max_tokens, length_warnings = self._default_max_tokens(len(tokens), room)
            warnings += length_warnings
        if request.min_tokens > max_tokens:
            raise InvalidRequestError(f"min_tokens: it is {request.min_tokens}, and the reply may have {max_tokens}")
        request = self._with_defaults(request, max_tokens)
        self._check_generator_device(request)

        prompt = Prompt(
            tokens=tokens,
            eos_token_ids=frozenset() if request.ignore_eos else self._eos_token_ids,
            stop_token_ids=self._token_tables.table_of("stop_token_ids", request.stop_token_ids),
            logit_bias=self._token_tables.table_of("logit_bias", request.logit_bias),
            rules=self._defaults.rules,
            warnings=warnings,
            reply_format=reply_format,
            pictures=pictures,
        )
        cache_tokens = self._whole_pages(len(tokens) + max_tokens)
        cost = Cost(
            steps=max_tokens,
            tokens=len(tokens),
            chunked=True,
            cache_tokens=cache_tokens,
            grows=True,
            prefix_keys=self._prefix_keys(request, prompt),
            tokens_per_key=self._skip_unit,
        )
        return Prepared(request, cost, prompt)

    def _default_max_tokens(self, prompt_length: int, room: int) -> tuple[int, list[str]]:
        return self._defaults.max_tokens(prompt_length, room)

    def _prefix_keys(self, request: ChatRequest, prompt: Prompt) -> tuple[int, ...]:
        """Hashes by which the scheduler guesses what is cached. The last token is always computed, so it has none."""
        if request.scores_prompt:
            return ()
        keys = [hash((request.cache_salt, *listed_loras(request.lora), prompt.pictures and prompt.pictures.key))]
        for end in range(self._skip_unit, len(prompt.tokens), self._skip_unit):
            keys.append(hash((keys[-1], *prompt.tokens[end - self._skip_unit : end])))
        return tuple(keys[1:])

    def _whole_pages(self, num_tokens: int) -> int:
        """The most of the cache that a sequence of this length takes."""
        rounded_up = num_tokens + -num_tokens % self._page_size
        return min(rounded_up, self._cache_size.result() or rounded_up)

    def _with_defaults(self, request: ChatRequest, max_tokens: int) -> ChatRequest:
        """Copy the request, with the model's own values in the fields that it leaves unset."""
        changes: dict[str, object] = {"max_tokens": max_tokens}
        if request.lora is None and self._settings.default_lora is not None:
            changes["lora"] = Lora(name=self._settings.default_lora)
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
            message = f"the prompt has {prompt_length} tokens and the reply up to {needed}, but {limit_text}; {advice}"
            raise ContextLengthError.of(message, limit)
        return room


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
    if not was_saved_to_generate or not (has_causal_class or has_own_code or has_vision_class(config)):
        raise SetupError(
            f"no runner serves {model!r}: {architecture or config.model_type} is not a language model, a "
            "classifier, an encoder, or a model of speech or of a task that is served, and the folder has no "
            "modules.json from sentence-transformers"
        )
