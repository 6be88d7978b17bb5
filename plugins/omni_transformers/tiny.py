"""Saves real model classes at tiny sizes with random weights, for tests and the conformance kit."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers

from omni_core import switched
from omni_core.testing import TinyModel

_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}  # in the order of their ids
_CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
_HIDDEN_SIZE = 64
_CONFIG = {
    "vocab_size": len(_SPECIAL_TOKENS) + 256,
    "hidden_size": _HIDDEN_SIZE,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # with the usual 0.02, the output would hardly depend on the earlier tokens
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DIGESTS = {
    "chat": ["964d5c5df95dffb01e072b3c39d25107", "fbb1f507071fe345642c13322035e5db"],
    "embedding": ["ac22cbaef3e4d603111327586eabd56d", "2a6fe60b43cb82bc024f0d532249217d"],
}


def conformance_models() -> list[TinyModel]:
    """Return a language model and an embedding model, each with two requests of unlike length."""
    chats = [{"prompt": "a" * length, "seed": length, "max_tokens": 4, "logprobs": True} for length in (2, 9)]
    texts = [{"input": "a cat"}, {"input": "two more"}]
    return [
        TinyModel("chat", partial(save_language_model, "llama"), chats, _DIGESTS["chat"]),
        TinyModel("embedding", partial(save_encoder, "bert"), texts, _DIGESTS["embedding"]),
    ]


def save_language_model(model_type: str, folder: Path, **changes: object) -> Path:
    """Save a causal language model that has a chat template, and return its folder.

    `changes` are fields of its config. One that is None keeps the architecture's own default.
    """
    _save_weights(transformers.AutoModelForCausalLM, model_type, folder, changes)
    _save_tokenizer(folder, _CHAT_TEMPLATE)
    return folder


def save_encoder(model_type: str, folder: Path, **changes: object) -> Path:
    """Save a sentence-transformers model with mean pooling, and return its folder. `changes` go to its config."""
    _save_weights(transformers.AutoModel, model_type, folder, changes)
    _save_tokenizer(folder, chat_template=None)
    modules = [
        {"name": "Transformer", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"name": "Pooling", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    pooling = {"embedding_dimension": _HIDDEN_SIZE, "pooling_mode": "mean"}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def _save_weights(
    auto_class: type[transformers.PreTrainedModel], model_type: str, folder: Path, changes: Mapping[str, object]
) -> None:
    """Save the same random weights every time, and leave torch's global generator as it was."""
    fields = {name: value for name, value in {**_CONFIG, **changes}.items() if value is not None}
    with torch.random.fork_rng(devices=[]), switched(transformers.utils.logging, _tqdm_active=False):
        torch.default_generator.manual_seed(0)
        model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **fields))
        model.save_pretrained(folder)


def _save_tokenizer(folder: Path, chat_template: str | None) -> None:
    """Save a tokenizer that has a token for each byte, and no merges."""
    pieces = [*_SPECIAL_TOKENS.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=chat_template, **_SPECIAL_TOKENS
    )
    tokenizer.save_pretrained(folder)
