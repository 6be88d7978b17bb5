"""What a text model can read: how many tokens, how many in one batch, and which token ids."""

from collections.abc import Collection
from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from omni_core import InvalidRequestError, Platform, Settings, SetupError, Tokens
from omni_transformers.settings import TextSettings

DEFAULT_MAX_MODEL_LEN = 8192  # for a model that states no limit, such as a recurrent one
# The scheduler's chunks depend on the load, and rounding depends on the chunks. So `deterministic` fixes their size.
DETERMINISTIC_CHUNK = 256
BYTES_PER_LISTED_TOKEN = 40  # a Python int, and its place in a list
_ALWAYS_COUNTED_TOKENS = 2**15
_POSITION_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class BatchLimits(NamedTuple):
    """The size of the largest batch."""

    max_num_seqs: int
    max_num_batched_tokens: int


def chat_batch_limits(platform: Platform, settings: Settings) -> BatchLimits:
    """The settings, or else what keeps the device busy without holding up a reply for long."""
    default = BatchLimits(32, 512) if platform.is_host else BatchLimits(256, 8192)
    return BatchLimits(
        settings.max_num_seqs or default.max_num_seqs, settings.max_num_batched_tokens or default.max_num_batched_tokens
    )


def skip_unit(page_size: int, is_deterministic: bool) -> int:
    """Cached tokens are skipped in multiples of this."""
    return DETERMINISTIC_CHUNK if is_deterministic else page_size


def embedding_batch_limits(platform: Platform, settings: Settings) -> BatchLimits:
    """A CPU is fastest while the activations stay in its caches, so its defaults are far below an accelerator's."""
    max_texts, max_tokens = (128, 2048) if platform.is_host else (2048, 16384)
    return BatchLimits(settings.max_num_seqs or max_texts, settings.max_num_batched_tokens or max_tokens)


def stated_positions(config: PreTrainedConfig) -> int | None:
    """Return how many positions the config gives the model, under any of the names that architectures use."""
    for name in _POSITION_FIELDS:
        positions = getattr(config.get_text_config(), name, None)
        if positions and positions > 0:  # XLNet says -1 for no limit
            return positions
    return None


def length_limit(model_limit: int | None, settings: Settings) -> int | None:
    """Return `max_model_len` if it is set, or else the model's own limit. The setting may only lower the limit."""
    max_model_len = settings.section(TextSettings).max_model_len
    if max_model_len is None:
        return model_limit
    if model_limit and max_model_len > model_limit:
        raise SetupError(
            f"max_model_len is {max_model_len}, and the model reads {model_limit} tokens at most; lower or unset it"
        )
    return max_model_len


def context_length(config: PreTrainedConfig, settings: Settings) -> int | None:
    """Return the most tokens of a prompt and its reply together, or None if nothing states a limit."""
    return length_limit(stated_positions(config), settings)


def check_token_ids(name: str, ids: Collection[int], config: PreTrainedConfig, hint: str = "") -> None:
    """Refuse ids that are outside the model's vocabulary. The error begins with `name` and ends with `hint`."""
    vocab_size = config.get_text_config().vocab_size
    if not ids or (min(ids) >= 0 and max(ids) < vocab_size):
        return
    bad_id = next(token for token in ids if not 0 <= token < vocab_size)
    raise InvalidRequestError(
        f"{name} has the token id {bad_id}, and this model's run from 0 to {vocab_size - 1}{hint}"
    )


def counting_limit(max_length: int) -> int:
    """The most tokens that `tokenize` counts. Callers use it to find out by how much an input is too long."""
    return max(2 * max_length, _ALWAYS_COUNTED_TOKENS)


def listed_tokens(ids: list[int], tokenizer: PreTrainedTokenizerBase, max_length: int) -> Tokens:
    return Tokens(ids, [str(piece) for piece in tokenizer.convert_ids_to_tokens(ids)], max_length)
