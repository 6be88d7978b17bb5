"""Turns a conversation into tokens, and refuses what the model or its template would reject or ignore."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformers

from omni_core import ChatRequest, Cost, InvalidRequestError, Prepared, Preparer, Settings, SetupError
from omni_core.long_texts import enough_of
from omni_transformers._decoders import MAX_NUM_SEQS
from omni_transformers._loading import check_token_ids, context_length, load_config, load_tokenizer, read_json

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_UNSTATED_CONTEXT = 8192  # for a recurrent model, whose config has no limit
_TEMPLATE_SWITCHES = {"add_generation_prompt", "continue_final_message"}


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    end_tokens: frozenset[int]


class ChatPreparer(Preparer):
    request_type = ChatRequest
    max_num_seqs = MAX_NUM_SEQS
    max_num_batched_tokens = 512

    def __init__(self, model: str, settings: Settings) -> None:
        self._config = config = load_config(model, settings)
        names = config.architectures or []
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        generates = not names or names[0].endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
        if not (generates and (is_causal or "AutoModelForCausalLM" in getattr(config, "auto_map", {}))):
            raise SetupError(
                f"no runner serves {model!r}: {(names or [config.model_type])[0]} is not a causal language model, "
                "and an embedding model needs sentence-transformers' modules.json"
            )
        self._tokenizer = load_tokenizer(model, settings)
        self._context = context_length(config, settings) or _UNSTATED_CONTEXT
        stored = read_json(model, "generation_config.json")
        self._defaults = {name: stored.get(name) or neutral for name, neutral in _NEUTRAL.items()}
        if stored.get("do_sample") is False or stored.get("temperature") == 0:
            self._defaults["temperature"] = 0.0
        ends = stored.get("eos_token_id", getattr(config.get_text_config(), "eos_token_id", None))
        self._end_tokens = frozenset({*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id}) - {
            None
        }

    def from_text(self, text: str) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": text}]} if self._tokenizer.chat_template else {"prompt": text}

    def prepare(self, request: ChatRequest) -> Prepared:
        tokens = self._tokens(request)
        check_token_ids("the prompt", tokens, self._config)
        check_token_ids("logit_bias", request.logit_bias, self._config)
        check_token_ids("stop_token_ids", request.stop_token_ids, self._config)
        limit = min(self._context, self.cache_tokens or self._context)
        room, holder = limit - len(tokens), "the model reads" if limit == self._context else "the KV cache holds"
        if room < (request.max_tokens or 1):
            advice = f"max_tokens={room} would do" if room > 0 else "shorten the prompt"
            raise InvalidRequestError(
                f"the prompt has {len(tokens)} tokens and the reply up to {request.max_tokens or 1}, "
                f"but {holder} {limit}; {advice}"
            )
        filled = {name: value for name, value in self._defaults.items() if getattr(request, name) is None}
        request = request.model_copy(update={**filled, "max_tokens": (steps := request.max_tokens or room)})
        if request.temperature and request.generator_device not in ("host", "cpu", "device", self.platform.name):
            raise InvalidRequestError(
                f"generator_device {request.generator_device!r} cannot sample tokens; use 'host' or 'device'"
            )
        end_tokens = frozenset(request.stop_token_ids or ()) | (frozenset() if request.ignore_eos else self._end_tokens)
        cost = Cost(steps, len(tokens), chunked=True, cache_tokens=len(tokens) + steps)
        return Prepared(request, cost, Prompt(tokens, end_tokens))

    def _tokens(self, request: ChatRequest) -> list[int]:
        if bool(request.messages) == bool(request.prompt):
            raise InvalidRequestError("give either messages or a prompt")
        if request.messages:
            text = self._render(request.messages, request.chat_template_kwargs or {})
            tokens = self._encode(text, add_special_tokens=False)
        elif request.chat_template_kwargs:
            raise InvalidRequestError("chat_template_kwargs would be ignored, as a prompt takes no template")
        else:
            prompt = request.prompt
            tokens = prompt if isinstance(prompt, list) else self._encode(prompt or "")
        if not tokens:
            raise InvalidRequestError("the prompt has no tokens")
        return tokens

    def _encode(self, text: str, **options: Any) -> list[int]:
        encode = partial(self._tokenizer.encode, verbose=False, **options)
        if enough_of(text, self._context, encode) != text:
            raise InvalidRequestError(
                f"the prompt has far more tokens than the model reads, {self._context}; shorten it"
            )
        return encode(text)

    def _render(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequestError("this model has no chat template; give a prompt in place of messages")
        reserved = set(inspect.signature(self._tokenizer.apply_chat_template).parameters)
        for name in options.keys() - _TEMPLATE_SWITCHES:
            if name in reserved or name not in self._tokenizer.get_chat_template():
                raise InvalidRequestError(f"chat_template_kwargs: the model's template takes no {name!r}")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        plain = [_plain_message(index, message) for index, message in enumerate(messages)]
        return self._tokenizer.apply_chat_template(plain, tokenize=False, **options)


def _plain_message(index: int, message: dict[str, Any]) -> dict[str, Any]:
    """With its content as one text, which is what templates expect."""
    content = message.get("content")
    if not message.get("role") or not isinstance(message["role"], str):
        raise InvalidRequestError(f"messages.{index} needs a role")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise InvalidRequestError(f"messages.{index} has a part that is not text, and this model reads text only")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise InvalidRequestError(f"messages.{index} needs text as its content")
    try:
        (content or "").encode()
    except UnicodeError:
        raise InvalidRequestError(f"messages.{index} is not valid Unicode") from None
    return {**message, "content": content or ""}
