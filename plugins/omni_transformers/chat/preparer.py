"""Turns a conversation into tokens, and refuses what the model or its template would reject or ignore."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from omni_core import ChatRequest, Cost, InvalidRequestError, Prepared, Preparer, Settings, SetupError
from omni_core.sdk import character_limit, is_far_too_long, too_many_characters
from omni_transformers.chat.decoders import MAX_NUM_SEQS
from omni_transformers.chat.generation_config import GenerationDefaults
from omni_transformers.chat.logit_rules import LogitRules
from omni_transformers.chat.template import ChatTemplate
from omni_transformers.chat.token_tables import TokenTable, TokenTables
from omni_transformers.loading import LISTED_TOKEN_BYTES, check_token_ids, context_length, load_config, load_tokenizer

_UNSTATED_CONTEXT = 8192  # for a recurrent model, whose config has no limit
_MAX_MESSAGES = 16384
_MANY_MESSAGES = 256  # from here on, counting tokens is cheap next to a template that scans all messages for each one


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    end_tokens: frozenset[int]  # the model's
    stop_tokens: TokenTable | None  # the request's
    bias: TokenTable | None
    rules: LogitRules
    warnings: list[str]


class ChatPreparer(Preparer):
    request_type = ChatRequest
    max_num_seqs = MAX_NUM_SEQS
    max_num_batched_tokens = 512
    thread_safe = True  # the tokenizer is never asked to truncate or pad, so its state stays as it is

    def __init__(self, model: str, settings: Settings) -> None:
        self._config = load_config(model, settings)
        _require_causal_model(model, self._config)
        self._tokenizer = load_tokenizer(model, settings)
        self._template = ChatTemplate(self._tokenizer)
        self._context = context_length(self._config, settings) or _UNSTATED_CONTEXT
        self._tables = TokenTables(self._config)
        self._defaults = GenerationDefaults(model, self._config)
        self._end_tokens = frozenset({*self._defaults.end_tokens, self._tokenizer.eos_token_id} - {None})
        for warning in self._defaults.warnings:
            logging.getLogger("omni_transformers").warning("%s: %s", model, warning)

    def from_text(self, text: str) -> dict[str, Any]:
        if self._tokenizer.chat_template:
            return {"messages": [{"role": "user", "content": text}]}
        return {"prompt": text}

    def memory_needed(self, request: ChatRequest) -> int:
        """For the list of tokens, at about one for each character."""
        characters = 0
        if isinstance(request.prompt, str):
            characters = len(request.prompt)
        for message in (request.messages or [])[:_MAX_MESSAGES]:
            characters += _length_of_content(message.get("content"))
        return LISTED_TOKEN_BYTES * min(characters, self._context)

    def prepare(self, request: ChatRequest) -> Prepared:
        tokens = self._tokens(request)
        room = self._room_for_reply(len(tokens), request.max_tokens or 1)
        check_token_ids("the prompt", tokens, self._config)
        warnings = list(self._defaults.warnings)
        max_tokens = request.max_tokens
        if max_tokens is None:
            max_tokens, length_warnings = self._defaults.reply_limit(len(tokens), room)
            warnings += length_warnings
        defaults = self._defaults.request_fields
        filled = {name: value for name, value in defaults.items() if getattr(request, name) is None}
        request = request.model_copy(update={**filled, "max_tokens": max_tokens})
        if request.temperature and request.generator_device not in ("host", "cpu", "device", self.platform.name):
            raise InvalidRequestError(
                f"generator_device {request.generator_device!r} cannot sample tokens; use 'host' or 'device'"
            )
        prompt = Prompt(
            tokens=tokens,
            end_tokens=frozenset() if request.ignore_eos else self._end_tokens,
            stop_tokens=self._tables.table_of("stop_token_ids", request.stop_token_ids),
            bias=self._tables.table_of("logit_bias", request.logit_bias),
            rules=self._defaults.rules,
            warnings=warnings,
        )
        cost = Cost(max_tokens, len(tokens), chunked=True, cache_tokens=len(tokens) + max_tokens)
        return Prepared(request, cost, prompt)

    def _room_for_reply(self, prompt_length: int, needed: int) -> int:
        limit, holder = self._context, "the model reads"
        if self.cache_tokens and self.cache_tokens < limit:
            limit, holder = self.cache_tokens, "the KV cache holds"
        room = limit - prompt_length
        if room < needed:
            advice = f"max_tokens={room} would do" if room > 0 else "shorten the prompt"
            raise InvalidRequestError(
                f"the prompt has {prompt_length} tokens and the reply up to {needed}, but {holder} {limit}; {advice}"
            )
        return room

    def _tokens(self, request: ChatRequest) -> list[int]:
        if bool(request.messages) == bool(request.prompt):
            raise InvalidRequestError("give either messages or a prompt")
        if request.messages:
            tokens = self._conversation_tokens(request.messages, request.chat_template_kwargs or {})
        elif request.chat_template_kwargs:
            raise InvalidRequestError("chat_template_kwargs would be ignored, as a prompt takes no template")
        elif isinstance(request.prompt, list):
            tokens = request.prompt
        else:
            tokens = self._encode(request.prompt or "", add_special_tokens=True)
        if not tokens:
            raise InvalidRequestError("the prompt has no tokens")
        return tokens

    def _conversation_tokens(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InvalidRequestError("this model has no chat template; give a prompt in place of messages")
        most_messages = min(_MAX_MESSAGES, self._context)
        if len(messages) > most_messages:
            raise InvalidRequestError(
                f"the conversation has {len(messages)} messages, and the limit for a model that reads "
                f"{self._context} tokens is {most_messages}; shorten it"
            )
        messages = self._template.plain_messages(messages)
        self._check_texts_fit(messages)
        tokens = self._encode(self._template.render(messages, options), add_special_tokens=False)
        if len(tokens) < self._context:  # a longer one is refused anyway
            self._template.check_nothing_dropped(messages, options)
        return tokens

    def _check_texts_fit(self, messages: list[dict[str, Any]]) -> None:
        """Refuses a large conversation before the template runs, if its texts alone are too long."""
        characters = sum(len(message["content"]) for message in messages)
        is_too_long = characters > character_limit(self._context)
        if len(messages) < _MANY_MESSAGES and not is_too_long:
            return
        # Templates drop the reasoning from earlier replies, so only the other texts are sure to count.
        texts = [message["content"].strip() for message in messages if message["role"] != "assistant"]
        if len(self._encode("".join(texts), add_special_tokens=False)) + len(messages) > self._context:
            raise self._far_too_long()
        if is_too_long:
            raise too_many_characters(characters, self._context)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encode = partial(self._tokenizer.encode, verbose=False, add_special_tokens=add_special_tokens)
        if is_far_too_long(text, self._context, encode):
            raise self._far_too_long()
        return encode(text)

    def _far_too_long(self) -> InvalidRequestError:
        return InvalidRequestError(f"the prompt has far more tokens than the model reads, {self._context}; shorten it")


def _require_causal_model(model: str, config: Any) -> None:
    name = (config.architectures or [None])[0]
    has_causal_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    was_saved_to_generate = (
        name is None
        or name.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
        or name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    )
    if not was_saved_to_generate or not (has_causal_class or has_own_code):
        raise SetupError(
            f"no runner serves {model!r}: {name or config.model_type} is not a causal language model, so it cannot "
            "chat, and the folder has no modules.json from sentence-transformers, so it cannot embed"
        )


def _length_of_content(content: object) -> int:
    """The characters of a message's content, which has not been validated yet."""
    if isinstance(content, str):
        return len(content)
    if isinstance(content, list):
        texts = [part.get("text") for part in content if isinstance(part, dict)]
        return sum(len(text) for text in texts if isinstance(text, str))
    return 0
