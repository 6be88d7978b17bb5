"""Turns a text into tokens as sentence-transformers would, except that it cuts a long text only when asked to."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from omni_core import EmbedRequest, InvalidRequestError, Prepared, PreparerSpec, SetupError, Tokens
from omni_core.sdk import character_limit, is_far_too_long, prefix_over_limit, suffix_over_limit
from omni_transformers.embed.architecture import max_text_length, too_long, truncation_length
from omni_transformers.embed.passage import Passage, PassagePreparer
from omni_transformers.embed.pooling import vector_size
from omni_transformers.embed.sentence_folder import SentenceFolder
from omni_transformers.limits import BYTES_PER_LISTED_TOKEN, check_token_ids, counting_limit, listed_tokens
from omni_transformers.model.loading import load_config, load_tokenizer

_FOREIGN_IDS_HINT = "; LangChain sends OpenAI's ids unless check_embedding_ctx_length=False"


class EmbedPreparer(PassagePreparer[EmbedRequest]):
    """Prepares texts and lists of token ids for a sentence-transformers model."""

    request_type = EmbedRequest
    thread_safe = True  # tokens are cut here, as asking the tokenizer to truncate would change its state

    def __init__(self, spec: PreparerSpec) -> None:
        super().__init__(spec)
        model, settings = spec.model, spec.settings
        self._folder = SentenceFolder(model)
        self._config = load_config(model, settings, self._folder.encoder.subfolder)
        self._tokenizer = load_tokenizer(model, settings, self._folder.encoder.subfolder)
        stated_limit = self._folder.encoder.config.get("max_seq_length")
        self._max_length = max_text_length(self._config, self._tokenizer, stated_limit, settings)
        self._vector_size = vector_size(self._folder, model, self._config)
        self._opening_tokens, self._closing_tokens = _special_tokens_around_a_text(self._tokenizer, model)

    def memory_needed(self, request: EmbedRequest) -> int:
        """Estimate the size of the list of tokens, at one token for each character."""
        return BYTES_PER_LISTED_TOKEN * min(len(request.input), self._max_length)

    def tokenize(self, request: EmbedRequest, add_special_tokens: bool) -> Tokens:
        encode = partial(self._tokenizer.encode, verbose=False, add_special_tokens=add_special_tokens)
        text = self._in_models_case(self._prompt_named(request.prompt_name) + str(request.input))
        if is_far_too_long(text, counting_limit(self._max_length), encode):
            raise too_long(None, self._max_length)
        return listed_tokens(encode(text), self._tokenizer, self._max_length)

    def prepare(self, request: EmbedRequest) -> Prepared[EmbedRequest, Passage]:
        if request.dimensions and self._vector_size and request.dimensions > self._vector_size:
            raise InvalidRequestError(f"dimensions: this model's vectors have only {self._vector_size}")
        shortest = len(self._opening_tokens) + 1 + len(self._closing_tokens)
        truncate_to = truncation_length(request.truncate_prompt_tokens, shortest, self._max_length)
        if isinstance(request.input, list):
            tokens = self._accept_token_ids(request, request.input, truncate_to)
            num_unpooled = 0
        else:
            prompt = self._prompt_named(request.prompt_name)
            tokens = self._encode(prompt + request.input, truncate_to)
            num_unpooled = self._count_unpooled_tokens(prompt)

        return self._checked(request, Passage(tokens, num_unpooled))

    def _texts_in(self, fields: Mapping[str, Any]) -> tuple[object, ...]:
        text = fields.get("input")
        prompt = self._folder.prompts.get(str(fields.get("prompt_name") or self._folder.default_prompt_name)) or ""
        is_short_text = isinstance(text, str) and len(text) < character_limit(0)
        return (self._in_models_case(f"{prompt}{text}") if is_short_text else None,)

    def _in_models_case(self, text: str) -> str:
        return text.lower() if self._folder.encoder.config.get("do_lower_case") else text

    def _accept_token_ids(self, request: EmbedRequest, ids: list[int], truncate_to: int | None) -> list[int]:
        """Check an input that is given as token ids, and cut off its end if the request asks for that."""
        if request.prompt_name:
            raise InvalidRequestError("prompt_name would be ignored, as the input is token ids")
        tokens = ids[:truncate_to]
        check_token_ids("the input", tokens[: self._max_length], self._config, _FOREIGN_IDS_HINT)
        if ids and request.require_special_tokens:
            self._require_special_tokens(ids)
        return tokens

    def _require_special_tokens(self, ids: list[int]) -> None:
        opening = self._opening_tokens
        closing = self._closing_tokens
        if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            pattern = ", ".join(str(item) for item in [*opening, "...", *closing])
            raise InvalidRequestError(
                f"the input's token ids are not from this model's tokenizer, which gives [{pattern}]; send the text"
                f"{_FOREIGN_IDS_HINT}"
            )

    def _prompt_named(self, name: str | None) -> str:
        """Return the folder's prompt of this name or, without a name, its default prompt, which may be empty."""
        name = name or self._folder.default_prompt_name
        if not name:
            return ""
        prompts = self._folder.prompts
        if name not in prompts:
            raise InvalidRequestError(f"the model has no prompt named {name!r}; it has: {', '.join(prompts) or 'none'}")
        return prompts[name] or ""

    def _count_unpooled_tokens(self, prompt: str) -> int:
        """Count the first tokens of an input that the pooling leaves out, because they belong to the prompt."""
        if not prompt or self._folder.pooling.config.get("include_prompt", True):
            return 0
        tokens = self._encode(prompt, truncate_to=None)
        if tokens[-1] in self._tokenizer.all_special_ids:  # in a whole input, this closing token comes after the text
            return len(tokens) - 1
        return len(tokens)

    def _encode(self, text: str, truncate_to: int | None) -> list[int]:
        """Tokenize a text. A huge one is refused or cut without being tokenized whole."""
        text = self._in_models_case(text)
        encode = partial(self._tokenizer.encode, verbose=False)
        if truncate_to is None:
            if is_far_too_long(text, self._max_length, encode):
                raise too_long(None, self._max_length)
            return self._tokenized((text,)).tokens

        # The text loses the side that its tokenizer would cut, and keeps its special tokens.
        if self._tokenizer.truncation_side == "left":
            text = suffix_over_limit(text, self._max_length, encode)
            cut_start = len(self._opening_tokens)
        else:
            text = prefix_over_limit(text, self._max_length, encode)
            cut_start = truncate_to - len(self._closing_tokens)
        tokens = self._tokenized((text,)).tokens
        excess = max(len(tokens) - truncate_to, 0)
        return tokens[:cut_start] + tokens[cut_start + excess :]


def _special_tokens_around_a_text(tokenizer: PreTrainedTokenizerBase, model: str) -> tuple[list[int], list[int]]:
    """Return the special tokens that the tokenizer puts before every text, and those that it puts after."""
    # The sample is made of the tokenizer's own tokens, as a narrow vocabulary may have none for a given word.
    ordinary_tokens = sorted(set(range(min(len(tokenizer), 2000))) - set(tokenizer.all_special_ids))
    sample = tokenizer(tokenizer.decode(ordinary_tokens[-16:]), return_special_tokens_mask=True)
    if any(sample.get("token_type_ids", ())):
        raise SetupError(f"the tokenizer of {model} sets token types, which the embedding runner cannot honour")

    text_indices = [index for index, is_special in enumerate(sample["special_tokens_mask"]) if not is_special]
    ids = sample["input_ids"]
    return ids[: text_indices[0]], ids[text_indices[-1] + 1 :]
