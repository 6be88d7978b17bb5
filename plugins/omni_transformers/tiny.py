"""Saves real model classes at tiny sizes with random weights, for tests and the conformance kit."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from omni_core.sdk import switched
from omni_core.testing import TinyModel

_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}  # in the order of their ids
_CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
_VISION_TEMPLATE = _CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}",
)
_HIDDEN_SIZE = 64
_VOCAB_SIZE = len(_SPECIAL_TOKENS) + 256
_PART_SIZES = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}  # of an encoder, and of its decoder
_VISION_CONFIG = {
    "model_type": "siglip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "vision_use_head": False,
}
_CONFIG = {
    "vocab_size": _VOCAB_SIZE,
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
    "speech": ["75203d9e38517381fade3cd607318aab", "4915f56f160066908c513bbfe63300c4"],
}


def conformance_models() -> list[TinyModel]:
    """Return a model of each kind, with two requests of unlike length."""
    chats = [{"prompt": "a" * length, "seed": length, "max_tokens": 4, "logprobs": True} for length in (2, 9)]
    texts = [{"input": "a cat"}, {"input": "two more"}]
    picture = {"type": "image", "image": Image.radial_gradient("L")}
    questions = [{"messages": [{"role": "user", "content": content}]} for content in ([picture], "Hi")]
    tones = [{"audio": np.sin(np.arange(length, dtype=np.float32) ** 2 / 9000)} for length in (8000, 20000)]
    return [
        TinyModel("chat", partial(save_language_model, "llama"), chats, _DIGESTS["chat"]),
        TinyModel("embedding", partial(save_encoder, "bert"), texts, _DIGESTS["embedding"]),
        TinyModel("classify", partial(save_classifier, "bert", num_labels=3), texts),
        TinyModel(
            "rerank", partial(save_classifier, "bert", num_labels=1), [{"query": "cats", **each} for each in texts]
        ),
        TinyModel("transcription", save_whisper, tones),
        TinyModel(
            "vision",
            partial(save_vision_model, "llava"),
            [{"temperature": 0, "max_tokens": 3, **each} for each in questions],
        ),
        TinyModel("encoder-decoder", partial(save_encoder_decoder, "bart"), chats),
        TinyModel("tagging", partial(save_tagger, "bert"), texts),
        TinyModel("picture classification", save_picture_classifier, [{"input": picture["image"]}] * 2),
        TinyModel("speech", save_vits, [{"seed": 1, **each} for each in texts], _DIGESTS["speech"]),
    ]


def save_language_model(model_type: str, folder: Path, **changes: object) -> Path:
    """Save a causal language model that has a chat template, and return its folder.

    `changes` are fields of its config. One that is None keeps the architecture's own default.
    """
    _save_weights(transformers.AutoModelForCausalLM, model_type, folder, changes)
    _byte_tokenizer(chat_template=_CHAT_TEMPLATE).save_pretrained(folder)
    return folder


def save_encoder(model_type: str, folder: Path, **changes: object) -> Path:
    """Save a sentence-transformers model with mean pooling, and return its folder. `changes` go to its config."""
    _save_weights(transformers.AutoModel, model_type, folder, changes)
    _byte_tokenizer(chat_template=None).save_pretrained(folder)
    modules = [
        {"name": "Transformer", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"name": "Pooling", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    pooling = {"embedding_dimension": _HIDDEN_SIZE, "pooling_mode": "mean"}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def save_classifier(model_type: str, folder: Path, **changes: object) -> Path:
    """Save a sequence classifier, and return its folder. `changes`, such as `num_labels`, go to its config."""
    _save_weights(transformers.AutoModelForSequenceClassification, model_type, folder, changes)
    _tokenizer_with_ends().save_pretrained(folder)
    return folder


def save_tagger(model_type: str, folder: Path, **changes: object) -> Path:
    """Save a token classifier that tags people, and return its folder. `changes` go to its config."""
    labels = {"id2label": dict(enumerate(["O", "B-PER", "I-PER"])), **changes}
    _save_weights(transformers.AutoModelForTokenClassification, model_type, folder, labels)
    _tokenizer_with_ends().save_pretrained(folder)
    return folder


def save_encoder_decoder(model_type: str, folder: Path, **changes: object) -> Path:
    """Save a model such as "bart" or "t5", and return its folder. `changes` go to its config."""
    config = transformers.AutoConfig.for_model(model_type)
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in _PART_SIZES.items()}
    sizes |= {"num_layers": 2, "num_decoder_layers": 2, "num_heads": 4, "d_kv": 16, "d_ff": 128}
    fields = {**sizes, "d_model": _HIDDEN_SIZE, "max_position_embeddings": 256, "init_std": 0.2}
    config.update({name: value for name, value in fields.items() if name in config.to_dict()})
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config.update({"vocab_size": _VOCAB_SIZE, **tokens, **changes})
    _save_model(transformers.AutoModelForSeq2SeqLM, config, folder)
    _byte_tokenizer().save_pretrained(folder)
    return folder


def save_picture_classifier(folder: Path) -> Path:
    """Save a ViT with three labels, and return its folder."""
    sizes = {name: value for name, value in _VISION_CONFIG.items() if name not in ("model_type", "vision_use_head")}
    config = transformers.ViTConfig(**sizes, num_labels=3, initializer_range=0.2)
    _save_model(transformers.AutoModelForImageClassification, config, folder)
    transformers.ViTImageProcessorPil(size=config.image_size).save_pretrained(folder)
    return folder


def save_vits(folder: Path, **changes: object) -> Path:
    """Save a speech model with three voices, and return its folder. `changes` go to its config."""
    widths = dict.fromkeys(("hidden_size", "ffn_dim", "flow_size", "upsample_initial_channel"), 16)
    depths = ["num_hidden_layers", "prior_encoder_num_flows", "prior_encoder_num_wavenet_layers"]
    depths += ["duration_predictor_num_flows", "posterior_encoder_num_wavenet_layers"]
    vocoder = {"upsample_rates": [8, 4], "upsample_kernel_sizes": [16, 8], "resblock_kernel_sizes": [3]}
    voices = {"num_speakers": 3, "speaker_embedding_size": 8}
    fields = {**widths, **dict.fromkeys(depths, 2), **vocoder, "resblock_dilation_sizes": [[1, 3]], **voices}
    config = transformers.VitsConfig(**{"vocab_size": _VOCAB_SIZE, "initializer_range": 0.2, **fields, **changes})
    _save_model(transformers.AutoModelForTextToWaveform, config, folder)
    _byte_tokenizer().save_pretrained(folder)
    return folder


def save_whisper(folder: Path) -> Path:
    """Save a Whisper that knows two languages and has windows of one second, and return its folder."""
    names = ("end", "start", "en", "de", "transcribe", "start of prompt", "no speech", "no timestamps")
    ids = {name: _VOCAB_SIZE + index for index, name in enumerate(names)}
    ends = {"pad_token_id": ids["end"], "bos_token_id": ids["end"], "eos_token_id": ids["end"]}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in _PART_SIZES.items()}
    config = transformers.WhisperConfig(
        vocab_size=ids["no timestamps"] + 52,
        d_model=_HIDDEN_SIZE,
        max_source_positions=50,
        max_target_positions=24,
        init_std=0.2,
        decoder_start_token_id=ids["start"],
        begin_suppress_tokens=None,
        **ends,
        **sizes,
    )
    _save_model(transformers.AutoModelForSpeechSeq2Seq, config, folder)
    transformers.GenerationConfig(
        decoder_start_token_id=ids["start"],
        no_timestamps_token_id=ids["no timestamps"],
        prev_sot_token_id=ids["start of prompt"],
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de")},
        task_to_id={"transcribe": ids["transcribe"]},
        is_multilingual=True,
        suppress_tokens=[ids[name] for name in names[1:-1]],
        begin_suppress_tokens=[ids["end"]],
        max_initial_timestamp_index=10,
        max_length=config.max_target_positions,
        **ends,
    ).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)
    return folder


def save_vision_model(model_type: Literal["llava", "gemma3"], folder: Path) -> Path:
    """Save a language model that reads pictures, with its processor, and return its folder."""
    marks = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = _byte_tokenizer(extra_special_tokens=marks)
    text_config: dict[str, object] = {**_CONFIG, "vocab_size": len(tokenizer), "tie_word_embeddings": False}
    size = {"height": _VISION_CONFIG["image_size"], "width": _VISION_CONFIG["image_size"]}
    if model_type == "llava":
        options: dict[str, object] = {"vision_feature_select_strategy": "full"}
        template = _VISION_TEMPLATE.replace("PICTURE", "<image>")
        processor = transformers.LlavaProcessor(
            transformers.SiglipImageProcessorPil(size=size), tokenizer, patch_size=8, chat_template=template, **options
        )
        text_config["model_type"] = "llama"
    else:
        options = {
            "mm_tokens_per_image": 4,
            "boi_token_index": tokenizer.boi_token_id,
            "eoi_token_index": tokenizer.eoi_token_id,
        }
        template = _VISION_TEMPLATE.replace("PICTURE", "<boi>")
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size=size), tokenizer, image_seq_length=4, chat_template=template
        )
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config,
        vision_config=dict(_VISION_CONFIG),
        image_token_index=tokenizer.image_token_id,
        initializer_range=0.2,
        tie_word_embeddings=False,
        **options,
    )
    _save_model(transformers.AutoModelForImageTextToText, config, folder)
    processor.save_pretrained(folder)
    return folder


def _save_weights(
    auto_class: type[transformers.PreTrainedModel], model_type: str, folder: Path, changes: Mapping[str, object]
) -> None:
    fields = {name: value for name, value in {**_CONFIG, **changes}.items() if value is not None}
    _save_model(auto_class, transformers.AutoConfig.for_model(model_type, **fields), folder)


def _save_model(
    auto_class: type[transformers.PreTrainedModel], config: transformers.PreTrainedConfig, folder: Path
) -> None:
    """Save the same random weights every time, and leave torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]), switched(transformers.utils.logging, _tqdm_active=False):
        torch.default_generator.manual_seed(0)
        model = auto_class.from_config(config)
        for name, weight in model.named_parameters():
            if name.endswith("mm_input_projection_weight"):  # Gemma 3's starts at zero, which would hide the picture
                weight.data.normal_(std=0.2)
        model.save_pretrained(folder)


def _tokenizer_with_ends() -> transformers.PreTrainedTokenizerFast:
    """A tokenizer that marks the start and the end of a text, as BERT's does."""
    tokenizer = _byte_tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 1))
    return tokenizer


def _byte_tokenizer(**options: object) -> transformers.PreTrainedTokenizerFast:
    """A tokenizer that has a token for each byte, and no merges."""
    pieces = [*_SPECIAL_TOKENS.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options, **_SPECIAL_TOKENS)
