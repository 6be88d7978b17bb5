"""What a text model can read: how many tokens, and which token ids."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from omni_core import InvalidRequestError, Settings, SetupError
from omni_transformers.settings import TextSettings

DEFAULT_MAX_MODEL_LEN = 8192  # for a model that states no limit, such as a recurrent one
DEFAULT_MAX_NUM_CHATS = 32  # in one batch, unless `max_num_seqs` is set
BYTES_PER_LISTED_TOKEN = 40  # a Python int, and its place in a list
_POSITION_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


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
