"""Turns a text into tokens, as sentence-transformers would, but cuts nothing unasked."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from omni_core import Cost, EmbedRequest, InvalidRequestError, Prepared, Preparer, Settings
from omni_core.long_texts import enough_of
from omni_transformers._loading import check_token_ids, length_limit, load_config, load_tokenizer
from omni_transformers._sentence_folder import SentenceFolder

_ADVICE = "shorten it, or set truncate_prompt_tokens=-1"
_FOREIGN_IDS = "; LangChain sends OpenAI's ids unless check_embedding_ctx_length=False"


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    unpooled: int  # tokens of a prompt that the pooling leaves out


class EmbedPreparer(Preparer):
    request_type = EmbedRequest
    max_num_seqs = 128
    max_num_batched_tokens = 2048

    def __init__(self, model: str, settings: Settings) -> None:
        self._folder = SentenceFolder(model)
        encoder = self._folder.encoder
        self._config = load_config(model, settings, encoder.folder)
        self._tokenizer = load_tokenizer(model, settings, encoder.folder)
        positions = getattr(self._config, "max_position_embeddings", -1)
        usual = min(self._tokenizer.model_max_length, positions if positions > 0 else 2**31)
        self._limit = length_limit(encoder.config.get("max_seq_length") or usual, settings) or usual

    def from_text(self, text: str) -> dict[str, Any]:
        return {"input": text}

    def prepare(self, request: EmbedRequest) -> Prepared:
        cut = self._limit if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens
        shortest = self._tokenizer.num_special_tokens_to_add() + 1
        if cut is not None and not shortest <= cut <= self._limit:
            raise InvalidRequestError(f"truncate_prompt_tokens is -1, or from {shortest} to {self._limit}")
        unpooled = 0
        if isinstance(request.input, list):
            if request.prompt_name:
                raise InvalidRequestError("prompt_name would be ignored, as the input is token ids")
            tokens = request.input[:cut]
            check_token_ids("the input", tokens, self._config, _FOREIGN_IDS)
        else:
            prompt = self._prompt(request.prompt_name)
            tokens = self._encode(prompt + request.input, cut)
            if prompt and not self._folder.head[0].config.get("include_prompt", True):
                own = self._encode(prompt, None)
                unpooled = len(own) - (own[-1] in self._tokenizer.all_special_ids)
        if len(tokens) <= unpooled:
            raise InvalidRequestError("the input has no tokens")
        if len(tokens) > self._limit:
            raise InvalidRequestError(
                f"the input has {len(tokens)} tokens, and the model reads {self._limit}; {_ADVICE}"
            )
        return Prepared(request, Cost(1, len(tokens)), Passage(tokens, unpooled))

    def _prompt(self, name: str | None) -> str:
        name, prompts = name or self._folder.default_prompt_name, self._folder.prompts
        if name and name not in prompts:
            raise InvalidRequestError(f"the model has no prompt named {name!r}; it has: {', '.join(prompts) or 'none'}")
        return (prompts[name] or "") if name else ""

    def _encode(self, text: str, cut: int | None) -> list[int]:
        text = text.lower() if self._folder.encoder.config.get("do_lower_case") else text
        encode = partial(self._tokenizer.encode, verbose=False)
        start = enough_of(text, self._limit, encode)
        if start != text and cut is None:
            raise InvalidRequestError(f"the input has far more tokens than the model reads, {self._limit}; {_ADVICE}")
        kept = start if self._tokenizer.truncation_side == "right" else text
        return encode(kept, truncation=cut is not None, max_length=cut)
