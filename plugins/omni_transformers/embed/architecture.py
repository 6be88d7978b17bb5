"""What differs between encoder architectures, for both the preparer and the runner."""

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from omni_core import ContextLengthError, InvalidRequestError, Settings
from omni_transformers.limits import DEFAULT_MAX_MODEL_LEN, length_limit, stated_positions

_POSITION_TABLES = ("position_embeddings", "position_embedding", "embed_positions", "wpe")
_NO_LIMIT = 2**31  # a tokenizer that has no limit states a number above this


def encoder_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return the auto class that loads the encoder, which for a model such as T5 is only its first half."""
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def has_position_table(model: PreTrainedModel) -> bool:
    """Whether the model looks its positions up in a table, so that it fails on a text longer than its config says."""
    return any(name.endswith(_POSITION_TABLES) for name, _ in model.named_modules())


def first_position(model: PreTrainedModel) -> int:
    """Return the position of a text's first token. RoBERTa and its kin start counting after their padding id."""
    embeddings = getattr(model, "embeddings", None)
    position_table = getattr(embeddings, "position_embeddings", None)
    padding_id = getattr(position_table, "padding_idx", None)
    if padding_id is None:
        return 0
    return padding_id + 1


def max_text_length(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, stated_limit: int | None, settings: Settings
) -> int:
    """Return the most tokens that the model's files allow, that it has positions for, and that the settings allow."""
    num_positions = stated_positions(config)
    limit = stated_limit or min(tokenizer.model_max_length, num_positions or _NO_LIMIT)

    # RoBERTa and its kin cannot use their first positions. Only the model's modules show that, so a model without
    # weights is built, but only if the limit is near enough to the number of positions for it to matter.
    padding_id = getattr(config, "pad_token_id", None) or 0
    if num_positions and limit + max(padding_id, 1) >= num_positions:
        with torch.device("meta"):
            skeleton = encoder_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
        if has_position_table(skeleton):
            limit = min(limit, num_positions - first_position(skeleton))
    return length_limit(limit if limit < _NO_LIMIT else None, settings) or DEFAULT_MAX_MODEL_LEN


def truncation_length(asked: int | None, shortest: int, max_length: int) -> int | None:
    """Read `truncate_prompt_tokens`: the number of tokens to cut an input to, or None if it must stay whole."""
    length = max_length if asked == -1 else asked
    if length is not None and not shortest <= length <= max_length:
        raise InvalidRequestError(f"truncate_prompt_tokens is -1, or from {shortest} to {max_length}")
    return length


def too_long(num_tokens: int | None, max_length: int) -> ContextLengthError:
    """The refusal of an input that is over the limit. `num_tokens` is None if they were too many to count."""
    problem = f"the input has far more tokens than the model reads, {max_length}"
    if num_tokens is not None:
        problem = f"the input has {num_tokens} tokens, and the model reads {max_length}"
    return ContextLengthError.of(f"{problem}; shorten it, or set truncate_prompt_tokens=-1", max_length)
