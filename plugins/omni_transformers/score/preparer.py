"""Turns a text, or a pair of texts, into tokens for a sequence classifier."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from omni_core import ClassifyRequest, InvalidRequestError, Prepared, PreparerSpec, RerankRequest, Tokens
from omni_core.sdk import is_far_too_long, prefix_over_limit, suffix_over_limit
from omni_transformers.embed.architecture import max_text_length, too_long, truncation_length
from omni_transformers.embed.passage import Passage, PassagePreparer
from omni_transformers.limits import BYTES_PER_LISTED_TOKEN, counting_limit, listed_tokens
from omni_transformers.model.files import read_json
from omni_transformers.model.loading import load_config, load_tokenizer
from omni_transformers.score.activations import relevance_activation


class ScorePreparer(PassagePreparer[ClassifyRequest]):
    """Prepares texts for a classifier or a reranker. It is not thread-safe, as truncating changes its tokenizer."""

    def __init__(self, spec: PreparerSpec) -> None:
        super().__init__(spec)
        config = load_config(spec.model, spec.settings)
        self.request_type = ClassifyRequest
        if config.num_labels == 1:
            self.request_type = RerankRequest
            relevance_activation(spec.model, config)  # so that an unknown one is refused before the weights load
        self._tokenizer = load_tokenizer(spec.model, spec.settings)
        stated_limit = read_json(spec.model, "sentence_bert_config.json").get("max_seq_length")
        self._max_length = max_text_length(config, self._tokenizer, stated_limit, spec.settings)

    def memory_needed(self, request: ClassifyRequest) -> int:
        """Estimate the size of the tokens and their types, at one token for each character."""
        return 2 * BYTES_PER_LISTED_TOKEN * min(sum(map(len, _texts_of(request))), self._max_length)

    def tokenize(self, request: ClassifyRequest, add_special_tokens: bool) -> Tokens:
        texts = self._whole_texts(request, counting_limit(self._max_length))
        tokens = self._tokenizer.encode(*texts, verbose=False, add_special_tokens=add_special_tokens)
        return listed_tokens(tokens, self._tokenizer, self._max_length)

    def prepare(self, request: ClassifyRequest) -> Prepared[ClassifyRequest, Passage]:
        texts = _texts_of(request)
        shortest = self._tokenizer.num_special_tokens_to_add(pair=len(texts) == 2) + len(texts)
        truncate_to = truncation_length(request.truncate_prompt_tokens, shortest, self._max_length)
        if isinstance(request, RerankRequest) and (request.max_tokens_per_doc or request.max_tokens_per_query):
            return self._checked(request, self._encode_starts(request, truncate_to))
        return self._checked(request, self._encode(request, truncate_to))

    def _encode(self, request: ClassifyRequest, truncate_to: int | None) -> Passage:
        """Tokenize a text or a pair, and cut it as its tokenizer does."""
        texts = _texts_of(request)
        if truncate_to is None:
            texts = self._whole_texts(request, self._max_length)
        else:
            shorten = suffix_over_limit if self._tokenizer.truncation_side == "left" else prefix_over_limit
            texts = [shorten(text, self._max_length, partial(self._tokenizer.encode, verbose=False)) for text in texts]

        passage = self._tokenized(tuple(texts))
        if truncate_to and len(passage.tokens) > truncate_to:
            [passage] = self._tokenize_all([tuple(texts)], truncate_to)
        return replace(passage, warnings=[])  # equal texts share a passage, and each result has its own list

    def _texts_in(self, fields: Mapping[str, Any]) -> tuple[object, ...]:
        return tuple(fields[name] for name in ("query", "input", "text_pair") if fields.get(name) is not None)[:2]

    def _encode_starts(self, request: RerankRequest, truncate_to: int | None) -> Passage:
        """Tokenize the start of a query and the start of a document, each within its own limit."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        query, document = (prefix_over_limit(text, self._max_length, encode) for text in _texts_of(request))
        encoded = self._tokenizer([query], [document], return_special_tokens_mask=True, verbose=False)
        is_kept = np.array(encoded["special_tokens_mask"][0], dtype=bool)
        query_places, document_places = np.split(np.flatnonzero(~is_kept), [len(encode(query))])
        query_places = query_places[: request.max_tokens_per_query or None]
        document_places = document_places[: max(request.max_tokens_per_doc or 0, 0) or None]

        warnings = []
        limit = truncate_to or self._max_length
        room = limit - int(is_kept.sum())
        may_cut = request.max_tokens_per_doc or truncate_to
        if may_cut and len(query_places) + len(document_places) > room:
            query_places = query_places[: max(room - len(document_places), room // 2)]
            document_places = document_places[: room - len(query_places)]
            warnings.append(f"a query and a document were cut to the {limit} tokens that are read of the two together")
        is_kept[query_places] = is_kept[document_places] = True

        [tokens] = encoded["input_ids"]
        [token_types] = encoded.get("token_type_ids", [None])
        token_types = token_types and list(compress(token_types, is_kept))
        return Passage(list(compress(tokens, is_kept)), token_types=token_types, warnings=warnings)

    def _whole_texts(self, request: ClassifyRequest, limit: int) -> list[str]:
        texts = _texts_of(request)
        if any(is_far_too_long(text, limit, partial(self._tokenizer.encode, verbose=False)) for text in texts):
            raise too_long(None, self._max_length)
        return texts


def _texts_of(request: ClassifyRequest) -> list[str]:
    """One text, or the two of a pair in their order."""
    query = None
    if isinstance(request, RerankRequest):
        query = request.query
        if query is None and (request.normalize or request.max_tokens_per_doc or request.max_tokens_per_query):
            raise InvalidRequestError("query: normalize, max_tokens_per_doc and max_tokens_per_query need one")
    if query is not None and request.text_pair is not None:
        raise InvalidRequestError("text_pair: it cannot be used with a query, which makes a pair with the input")
    return [text for text in (query, request.input, request.text_pair) if text is not None]
