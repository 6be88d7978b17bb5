"""Writes a model of Llama's architecture as a GGUF file, with llama.cpp's own `gguf` package."""

import json

import gguf
import numpy as np
import torch
import transformers


def save_gguf(model_name, path, weight_type, **splitting):
    """`weight_type` is that of the matrices, such as "F32" or "Q8_0". The tokenizer must be byte-level BPE."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    _add_sizes(writer, model.config)
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(model_name))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring values, not the halves of a head
            weight = weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        own_type = gguf.GGMLQuantizationType[weight_type if weight.dim() == 2 else "F32"]
        values = _stored(weight.detach().numpy(), own_type)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=own_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _stored(values, kind):
    """The library cannot round to the K types, so their blocks are random, with small scales."""
    if not kind.name.endswith("_K"):
        return gguf.quantize(values, kind)
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (len(values), values.shape[1] // size, num_bytes)
    blocks = np.random.default_rng(int(abs(values).sum())).integers(0, 256, shape, np.uint8)
    if kind.name == "Q6_K":
        blocks.view(np.float16)[..., -1] = 1e-4
    else:
        blocks.view(np.float16)[..., :2] = [5e-4, 4e-3]
    return blocks.reshape(len(values), -1)


def _add_sizes(writer, config):
    writer.add_name("model")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = set(tokenizer.added_tokens_decoder)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    if not merges:  # a file must have one, so the last token makes way for it
        merges = [["~", "~"]]
        tokens[-1] = "~~"
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if index in special else gguf.TokenType.NORMAL for index in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_chat_template(tokenizer.chat_template)
