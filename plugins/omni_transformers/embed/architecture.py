"""What differs between encoder architectures, for both the preparer and the runner."""

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

_POSITION_TABLES = ("position_embeddings", "position_embedding", "embed_positions", "wpe")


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
