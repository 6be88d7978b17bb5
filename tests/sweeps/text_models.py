"""Builds a tiny model of any text architecture in the installed transformers, by shrinking its default config."""

import dataclasses
import json
from itertools import cycle, islice

import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

CONTEXT = 72
WINDOW = 8
LAYERS = 4
HIDDEN = 32
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<mask>"]  # RoBERTa's order, in which the padding id is not 0
VOCABULARY = 256 + len(SPECIAL_TOKENS)

CAUSAL_TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# That table also has language models that read sound, and have no encoder for text.
ENCODER_DECODER_TYPES = sorted(
    name
    for name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    if "text_config" not in transformers.CONFIG_MAPPING[name].sub_configs
)
# Embedding models are also made from these, which have no masked language model.
_OTHER_ENCODERS = ["bloom", "gemma3_text", "gpt2", "gpt_neo", "llama", "mistral", "qwen2", "qwen3", "xlnet"]
ENCODER_TYPES = sorted(
    {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES}
    | set(_OTHER_ENCODERS)
)

# Each value, with the config fields that take it.
_FIELDS_BY_VALUE = [
    (VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (CONTEXT, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length"),
    (CONTEXT, "original_max_position_embeddings model_max_length"),
    (HIDDEN, "hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width"),
    (HIDDEN, "input_embedding_size output_embedding_size pooler_hidden_size prediction_head_size ple_embed_dim"),
    (48, "intermediate_size ffn_dim ffn_hidden_size d_ff dff d_inner dim_ff hidden_dim feed_forward_size"),
    (48, "decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dense_intermediate_size mlp_only_intermediate_size"),
    (48, "first_dense_intermediate_size"),
    (16, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size"),
    (16, "shared_experts_intermediate_size moe_shared_expert_intermediate_size router_hidden_size"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_blocks"),
    (LAYERS, "num_decoder_layers num_encoder_layers"),
    (4, "num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (4, "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads num_query_groups"),
    (8, "head_dim d_kv d_head dim_head kv_channels attention_head_size swa_head_dim global_head_dim"),
    (4, "rotary_dim"),
    # Windows and sparse attention, short enough for a prompt to outgrow them
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (WINDOW, "local_attention attention_window keep_window_size index_topk indexer_budget floor_scale rel_extent"),
    (WINDOW, "log_scaling_n_floor"),
    (2, "max_window_layers index_n_heads index_num_heads indexer_n_heads index_topk_blocks num_kv_shared_layers"),
    (8, "index_head_dim indexer_head_dim"),
    (4, "index_block_size"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k"),
    (1, "n_group topk_group num_expert_group first_k_dense_replace"),
    # Latent attention and other low ranks
    (16, "kv_lora_rank q_lora_rank o_lora_rank"),
    (8, "qk_nope_head_dim qk_rope_head_dim v_head_dim hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank"),
    (2, "o_groups"),
    # Recurrent layers
    (8, "state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim"),
    (8, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (16, "chunk_size mamba_chunk_size"),
    (4, "linear_num_heads linear_num_key_heads linear_num_value_heads"),
    (1, "n_groups"),
    # Tables beside the vocabulary
    (300, "entity_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab shape_vocab_size"),
    (0, "bos_token_id cls_token_id bos_index"),
    (1, "pad_token_id pad_index"),
    (2, "eos_token_id sep_token_id decoder_start_token_id eos_index"),
    (3, "mask_token_id"),
]
_SIZES = {name: value for value, names in _FIELDS_BY_VALUE for name in names.split()}
# Fields whose default is None, and which would then stay unset, or take a large default.
_ALWAYS_SET = {"vocab_size", "num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts"}
_ALWAYS_SET |= {"pad_token_id", "bos_token_id", "eos_token_id", "mask_token_id"}

_GLOBAL_HEADS = {"global_head_dim": 16}
_MIXED_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_QWEN_WINDOWS = {**_MIXED_WINDOWS, "use_sliding_window": True}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": WINDOW}
_SHORT_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.5, "original_max_position_embeddings": 16}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}

# What shrinking by name gets wrong, or would leave untried.
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "esm": {"token_dropout": True, "position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "funnel": {"architectures": ["FunnelModel"], "block_sizes": [2, 2]},
    "gemma4_text": _GLOBAL_HEADS,
    "gemma4_unified_text": _GLOBAL_HEADS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "layer_types": ["sliding_attention", "indexed_attention"] * 2}
    | {"kv_source_layers": None, "index_compression": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "ministral3": {"rope_parameters": {**_SHORT_YARN, "llama_4_scaling_beta": 0.5}},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "phi3": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 16},
    "qwen2": _QWEN_WINDOWS,
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": WINDOW},
    "t5gemma": {"is_encoder_decoder": False},
    "xlstm": {"hidden_size": 128, "qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _tiny_config(kind, overrides):
    """The fields of a config class, made small. Those that the class derives from others are left to it."""
    default = kind()
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    fields = {}
    for name, declared_value in declared.items():
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            part_overrides = overrides.get(name) or _OVERRIDES.get(value.model_type, {})
            fields[name] = _tiny_config(type(value), part_overrides).to_dict()
        elif name in _SIZES and (declared_value is not None or name in _ALWAYS_SET):
            fields[name] = _SIZES[name]
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            kinds_of_layer = dict.fromkeys(value)
            fields[name] = list(islice(cycle(kinds_of_layer), LAYERS))
    if "kv_lora_rank" in fields:  # latent attention has no groups, and derives its head size
        fields.pop("head_dim", None)
        fields["num_key_value_heads"] = _SIZES["num_attention_heads"]
    for name, value in overrides.items():
        if name not in fields or name not in kind.sub_configs:
            fields[name] = value
    return kind(**fields)


def _randomize(model):
    """The usual small weights, and gates that start at zero, would hide a wrong position or mask."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for weight in model.parameters():
        if not weight.is_floating_point():
            continue
        if weight in embeddings:
            weight.normal_(std=0.3)
        elif weight.ndim > 1:
            weight.normal_(std=0.2)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.1)


def _save(auto_class, config, folder):
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > 20e6:
        raise ValueError(f"it still has {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class.from_config(config)
        _randomize(model)
    model.save_pretrained(folder)
    if type(model.config) is not type(config):  # the text half of a model is loaded through the config of the whole
        config.save_pretrained(folder)


def _save_tokenizer(folder, template):
    pieces = [*SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 0), ("</s>", 2)])
    special = dict(zip(("bos_token", "pad_token", "eos_token", "mask_token"), SPECIAL_TOKENS, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def save_causal_model(model_type, folder):
    kind = transformers.CONFIG_MAPPING[model_type]
    overrides = _OVERRIDES.get(model_type, {})
    if "is_decoder" in {field.name for field in dataclasses.fields(kind)}:
        overrides = {"is_decoder": True, **overrides}
    _save(transformers.AutoModelForCausalLM, _tiny_config(kind, overrides), folder)
    _save_tokenizer(folder, "<s> $A")


def save_encoder_decoder(model_type, folder):
    overrides = {**_OVERRIDES.get(model_type, {}), "decoder_start_token_id": 2}
    _save(transformers.AutoModelForSeq2SeqLM, _tiny_config(transformers.CONFIG_MAPPING[model_type], overrides), folder)
    _save_tokenizer(folder, "<s> $A </s>")
    transformers.GenerationConfig(decoder_start_token_id=2, eos_token_id=2, pad_token_id=1).save_pretrained(folder)


def save_encoder(model_type, folder):
    """As a sentence-transformers folder with mean pooling, and no length limit but the config's."""
    config = _tiny_config(transformers.CONFIG_MAPPING[model_type], _OVERRIDES.get(model_type, {}))
    if model_type in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        _save(transformers.AutoModelForTextEncoding, config, folder)
    else:
        _save(transformers.AutoModel, config, folder)
    _save_tokenizer(folder, "<s> $A </s>")
    modules = [
        {"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"name": "1", "path": "pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    (folder / "pooling/config.json").write_text(json.dumps({"embedding_dimension": HIDDEN, "pooling_mode": "mean"}))
