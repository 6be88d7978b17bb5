"""Turns a text into tokens, as sentence-transformers would, but cuts nothing unasked."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from omni_core import Cost, EmbedRequest, InvalidRequestError, Prepared, Preparer, Settings, SetupError
from omni_core.sdk import is_far_too_long, prefix_over_limit, suffix_over_limit
from omni_transformers.embed.encoders import encoder_class, first_position, has_position_table
from omni_transformers.embed.sentence_folder import SentenceFolder
from omni_transformers.loading import (
    LISTED_TOKEN_BYTES,
    check_token_ids,
    length_limit,
    load_config,
    load_tokenizer,
    stated_positions,
)

_ADVICE = "shorten it, or set truncate_prompt_tokens=-1"
_FOREIGN_IDS = "; LangChain sends OpenAI's ids unless check_embedding_ctx_length=False"
_UNSTATED_LIMIT = 8192  # for a model with relative positions, whose folder gives no limit
_NO_TOKENIZER_LIMIT = 2**31  # transformers puts a huge number in place of none


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    unpooled: int  # tokens of a prompt that the pooling leaves out


class EmbedPreparer(Preparer):
    request_type = EmbedRequest
    max_num_seqs = 128
    max_num_batched_tokens = 2048
    thread_safe = True  # tokens are cut here, as asking the tokenizer to truncate would change its state

    def __init__(self, model: str, settings: Settings) -> None:
        self._folder = SentenceFolder(model)
        self._config = load_config(model, settings, self._folder.encoder.folder)
        self._tokenizer = load_tokenizer(model, settings, self._folder.encoder.folder)
        self._limit = length_limit(self._own_limit(settings), settings) or _UNSTATED_LIMIT
        sample = self._tokenizer(_sample_text(self._tokenizer), return_special_tokens_mask=True)
        if any(sample.get("token_type_ids", ())):
            raise SetupError(f"the tokenizer of {model} sets token types, which the embedding runner cannot honour")
        # The special tokens that the tokenizer puts around every text.
        ids, is_special = sample["input_ids"], sample["special_tokens_mask"]
        self._opening = ids[: is_special.index(0)]
        self._closing = ids[len(ids) - is_special[::-1].index(0) :]

    def from_text(self, text: str) -> dict[str, Any]:
        return {"input": text}

    def memory_needed(self, request: EmbedRequest) -> int:
        """For the list of tokens, at about one for each character."""
        return LISTED_TOKEN_BYTES * min(len(request.input), self._limit)

    def prepare(self, request: EmbedRequest) -> Prepared:
        cut = self._cut(request.truncate_prompt_tokens)
        unpooled = 0
        if isinstance(request.input, list):
            tokens = self._given_tokens(request, request.input, cut)
        else:
            prompt = self._prompt(request.prompt_name)
            tokens = self._encode(prompt + request.input, cut)
            unpooled = self._unpooled_tokens(prompt)
        if len(tokens) <= unpooled:
            raise InvalidRequestError("the input has no tokens")
        if len(tokens) > self._limit:
            raise InvalidRequestError(
                f"the input has {len(tokens)} tokens, and the model reads {self._limit}; {_ADVICE}"
            )
        return Prepared(request, Cost(1, len(tokens)), Passage(tokens, unpooled))

    def _own_limit(self, settings: Settings) -> int | None:
        """The most tokens that the folder allows, and that the model has positions for."""
        stated = self._folder.encoder.config.get("max_seq_length")
        positions = stated_positions(self._config)
        limit = stated or min(self._tokenizer.model_max_length, positions or _NO_TOKENIZER_LIMIT)
        padding_id = getattr(self._config, "pad_token_id", None) or 0
        if positions and limit + max(padding_id, 1) >= positions:
            with torch.device("meta"):
                kind = encoder_class(self._config)
                skeleton = kind.from_config(self._config, trust_remote_code=settings.trust_remote_code)
            if has_position_table(skeleton):
                limit = min(limit, positions - first_position(skeleton))
        if limit >= _NO_TOKENIZER_LIMIT:
            return None
        return limit

    def _cut(self, wanted: int | None) -> int | None:
        if wanted == -1:
            wanted = self._limit
        shortest = len(self._opening) + len(self._closing) + 1
        if wanted is not None and not shortest <= wanted <= self._limit:
            raise InvalidRequestError(f"truncate_prompt_tokens is -1, or from {shortest} to {self._limit}")
        return wanted

    def _given_tokens(self, request: EmbedRequest, ids: list[int], cut: int | None) -> list[int]:
        if request.prompt_name:
            raise InvalidRequestError("prompt_name would be ignored, as the input is token ids")
        tokens = ids[:cut]
        check_token_ids("the input", tokens[: self._limit], self._config, _FOREIGN_IDS)
        opens = ids[: len(self._opening)] == self._opening
        closes = ids[len(ids) - len(self._closing) :] == self._closing
        if ids and request.require_special_tokens and not (opens and closes):
            form = ", ".join(map(str, [*self._opening, "...", *self._closing]))
            raise InvalidRequestError(
                f"the input's token ids are not from this model's tokenizer, which gives [{form}]; send the text"
                f"{_FOREIGN_IDS}"
            )
        return tokens

    def _prompt(self, name: str | None) -> str:
        name = name or self._folder.default_prompt_name
        prompts = self._folder.prompts
        if not name:
            return ""
        if name not in prompts:
            raise InvalidRequestError(f"the model has no prompt named {name!r}; it has: {', '.join(prompts) or 'none'}")
        return prompts[name] or ""

    def _unpooled_tokens(self, prompt: str) -> int:
        if not prompt or self._folder.head[0].config.get("include_prompt", True):
            return 0
        tokens = self._encode(prompt, None)
        if tokens[-1] in self._tokenizer.all_special_ids:
            return len(tokens) - 1
        return len(tokens)

    def _encode(self, text: str, cut: int | None) -> list[int]:
        if self._folder.encoder.config.get("do_lower_case"):
            text = text.lower()
        encode = partial(self._tokenizer.encode, verbose=False)
        if cut is None:
            if is_far_too_long(text, self._limit, encode):
                raise InvalidRequestError(
                    f"the input has far more tokens than the model reads, {self._limit}; {_ADVICE}"
                )
            return encode(text)
        keeps_end = self._tokenizer.truncation_side == "left"
        shorten = suffix_over_limit if keeps_end else prefix_over_limit
        tokens = encode(shorten(text, self._limit, encode))
        excess = len(tokens) - cut
        if excess > 0:
            start = len(self._opening) if keeps_end else cut - len(self._closing)
            del tokens[start : start + excess]
        return tokens


def _sample_text(tokenizer: Any) -> str:
    """A few ordinary tokens of the tokenizer's own, as a narrow vocabulary may have none for a given word."""
    ordinary = sorted(set(range(min(len(tokenizer), 2000))) - set(tokenizer.all_special_ids))
    return tokenizer.decode(ordinary[-16:])
