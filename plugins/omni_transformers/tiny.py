"""Real model classes at tiny sizes with random weights, and a tokenizer of bytes. No network."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from omni_core import switched
from omni_core.testing import TinyModel

_SPECIAL = ["<pad>", "<s>", "</s>"]
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
_SIZES = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # the usual 0.02 would say much the same whatever came before
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def conformance_models() -> list[TinyModel]:
    replies = [{"prompt": "a" * length, "seed": length, "max_tokens": 4} for length in (2, 9)]
    return [
        TinyModel("chat", partial(save_language_model, "llama"), replies),
        TinyModel("embedding", partial(save_encoder, "bert"), [{"input": "a cat"}, {"input": "two more"}]),
    ]


def save_language_model(model_type: str, folder: Path, **changes: Any) -> Path:
    return _save(transformers.AutoModelForCausalLM, model_type, folder, changes)


def save_encoder(model_type: str, folder: Path, **changes: Any) -> Path:
    _save(transformers.AutoModel, model_type, folder, changes)
    parts = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in parts.items()
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"embedding_dimension": 64, "pooling_mode": "mean"}))
    return folder


def _save(kind: Any, model_type: str, folder: Path, changes: dict[str, Any]) -> Path:
    sizes = {name: value for name, value in (_SIZES | changes).items() if value is not None}
    with torch.random.fork_rng(devices=[]), switched(transformers.utils.logging, _tqdm_active=False):
        torch.default_generator.manual_seed(0)
        kind.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).save_pretrained(folder)
    pieces = [*_SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    template = _TEMPLATE if kind is transformers.AutoModelForCausalLM else None
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
    tokenizer.save_pretrained(folder)
    return folder
