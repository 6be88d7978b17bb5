"""Saves real model classes with random weights, in the folders that a user's models come in.

At the full size, every layer is as wide as in the published config of the model that it is named for. The text
encoders of the pipelines are the exception: they give outputs of the real width, from one thin layer.
"""

import json
import string
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import diffusers
import safetensors.torch
import tokenizers
import torch
import transformers
from accelerate import init_empty_weights

from hardware_report.models.workloads import token_text

_SMALL_DIVISOR = 16  # of each width, at the small size
_MAX_WRITERS = 16  # each holds one tensor in float32


class Shape(NamedTuple):
    """How far a model is cut down."""

    is_small: bool
    for_parity: bool  # the CPU must run it too

    def width(self, real: int, small: int | None = None) -> int:
        """A size of the real model, or what takes its place in a small one."""
        if not self.is_small:
            return real
        return small or real // _SMALL_DIVISOR

    def layers(self, real: int, small: int) -> int:
        """Parity needs only one layer of each sort."""
        if self.for_parity:
            return 1
        return small if self.is_small else real


def save_model(
    name: str,
    folder: Path,
    size: str,
    dtype: str,
    for_parity: bool,
    require_room: Callable[[int], None] = lambda num_bytes: None,
) -> str:
    """Save one of `workloads.MODELS`, with the same weights each time, and return a description of it.

    `require_room` is first given the size of its weights.
    """
    build = {"chat": _llama, "embedding": _bert, "sd": _stable_diffusion, "flux": _flux, "wan": _wan}[name]
    with init_empty_weights():
        model, about = build(Shape(size == "small", for_parity))

    if isinstance(model, diffusers.DiffusionPipeline):
        modules = [part for part in model.components.values() if isinstance(part, torch.nn.Module)]
    else:
        modules = [model]
        _character_tokenizer().save_pretrained(folder)
    require_room(sum(module.num_parameters() for module in modules) * getattr(torch, dtype).itemsize)
    count = _fill_weights(modules, getattr(torch, dtype))
    model.save_pretrained(folder)
    if name == "embedding":
        _save_mean_pooling(folder, model.config.hidden_size)
    return f"{about}; {count / 1e6:,.0f} million parameters in all"


def timed_llama_config(size: str, full_depth: bool) -> transformers.LlamaConfig:
    """The language model that is timed. Only the full size can have all its layers."""
    shape = Shape(size == "small", for_parity=False)
    if shape.is_small:
        return _llama_config(shape, num_layers=2)
    return _llama_config(shape, num_layers=32 if full_depth else 4)


def timed_architecture_config(name: str, size: str) -> transformers.PreTrainedConfig:
    """The config of the hybrid or of the mixture of experts."""
    shape = Shape(size == "small", for_parity=False)
    common = {"max_position_embeddings": 8192, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    if name == "experts":
        return transformers.Qwen3MoeConfig(
            vocab_size=shape.width(151_936),
            hidden_size=shape.width(2048),
            moe_intermediate_size=shape.width(768, small=64),
            num_hidden_layers=shape.layers(12, small=2),
            num_attention_heads=shape.width(32),
            num_key_value_heads=shape.width(4, small=1),
            head_dim=shape.width(128, small=32),
            num_experts=shape.width(128, small=16),
            num_experts_per_tok=8,
            norm_topk_prob=True,
            **common,
        )
    return transformers.Qwen3_5TextConfig(
        vocab_size=shape.width(248_320),
        hidden_size=shape.width(4096),
        intermediate_size=shape.width(12_288),
        num_hidden_layers=shape.layers(32, small=4),
        num_attention_heads=shape.width(16),
        num_key_value_heads=shape.width(4, small=1),
        head_dim=256,
        linear_num_key_heads=shape.width(16),
        linear_num_value_heads=shape.width(32),
        linear_key_head_dim=shape.width(128, small=32),
        linear_value_head_dim=shape.width(128, small=32),
        **common,
    )


def save_timed_chat_model(
    config: transformers.PreTrainedConfig,
    folder: Path,
    dtype: str,
    require_room: Callable[[int], None] = lambda num_bytes: None,
) -> str:
    """Save a language model without ever holding all its weights, and return a description of it."""
    with init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config)
    require_room(model.num_parameters() * getattr(torch, dtype).itemsize)
    model.config.architectures = [type(model).__name__]
    model.config.dtype = dtype
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    _word_tokenizer(config.vocab_size).save_pretrained(folder)
    _write_weights(model, folder, getattr(torch, dtype))
    return f"{_describe_chat_model(config)}; {model.num_parameters() / 1e6:,.0f} million parameters in all"


# The models


def _llama(shape):
    config = _llama_config(shape, num_layers=1)  # only parity builds it this way
    return transformers.LlamaForCausalLM(config), _describe_chat_model(config)


def _llama_config(shape, num_layers):
    return transformers.LlamaConfig(
        # Parity checks each op on the CPU in float64, in which the real output layer takes 4 GB.
        vocab_size=shape.width(16_384 if shape.for_parity else 128_256),
        hidden_size=shape.width(4096),
        intermediate_size=shape.width(14_336),
        num_hidden_layers=num_layers,
        num_attention_heads=shape.width(32, small=4),
        num_key_value_heads=shape.width(8, small=1),
        max_position_embeddings=8192,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
    )


def _describe_chat_model(config):
    depth = " of 32" if config.model_type == "llama" else ""
    return f"{config.num_hidden_layers}{depth} layers, {config.hidden_size} wide, {config.vocab_size:,} tokens"


def _bert(shape):
    config = transformers.BertConfig(
        vocab_size=shape.width(30_522),
        hidden_size=shape.width(1024, small=128),
        intermediate_size=shape.width(4096, small=512),
        num_hidden_layers=shape.layers(24, small=2),
        num_attention_heads=shape.width(16, small=2),
    )
    return transformers.BertModel(config), f"{config.num_hidden_layers} of 24 layers, {config.hidden_size} wide"


def _stable_diffusion(shape):
    channels = (32, 64, 64, 64) if shape.is_small else (320, 640, 1280, 1280)
    text_width = shape.width(768)
    unet = diffusers.UNet2DConditionModel(
        sample_size=64,
        block_out_channels=channels,
        layers_per_block=shape.layers(2, small=1),
        cross_attention_dim=text_width,
        norm_num_groups=shape.width(32, small=8),
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
    )
    pipeline = diffusers.StableDiffusionPipeline(
        vae=_image_vae(shape, latent_channels=4),
        text_encoder=_clip_encoder(text_width),
        tokenizer=_clip_tokenizer(),
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return (
        pipeline,
        f"{unet.config.layers_per_block} of 2 layers in each block, {channels[0]} to {channels[-1]} channels",
    )


def _flux(shape):
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=shape.layers(19, small=2),
        num_single_layers=shape.layers(38, small=4),
        num_attention_heads=shape.width(24, small=2),
        joint_attention_dim=shape.width(4096),
        pooled_projection_dim=shape.width(768),
        guidance_embeds=True,
    )
    config = transformer.config
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=_image_vae(shape, latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=_clip_encoder(config.pooled_projection_dim),
        tokenizer=_clip_tokenizer(),
        text_encoder_2=_t5_encoder(transformers.T5EncoderModel, config.joint_attention_dim),
        tokenizer_2=_t5_tokenizer(),
        transformer=transformer,
    )
    blocks = f"{config.num_layers} of 19 double and {config.num_single_layers} of 38 single blocks"
    return pipeline, f"{blocks}, {transformer.inner_dim} wide"


def _wan(shape):
    transformer = diffusers.WanTransformer3DModel(
        num_layers=shape.layers(40, small=2),
        num_attention_heads=shape.width(40, small=2),
        ffn_dim=shape.width(13_824),
        text_dim=shape.width(4096),
    )
    config = transformer.config
    pipeline = diffusers.WanPipeline(
        tokenizer=_t5_tokenizer(),
        text_encoder=_t5_encoder(transformers.UMT5EncoderModel, config.text_dim),
        vae=diffusers.AutoencoderKLWan(base_dim=shape.width(96, small=8), num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3
        ),
        transformer=transformer,
    )
    return pipeline, f"{config.num_layers} of 40 blocks, {config.num_attention_heads * config.attention_head_dim} wide"


# Their parts


def _image_vae(shape, **options):
    return diffusers.AutoencoderKL(
        block_out_channels=[shape.width(channels) for channels in (128, 256, 512, 512)],
        norm_num_groups=shape.width(32),
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        sample_size=1024,
        **options,
    )


def _clip_encoder(width):
    end_token = _clip_tokenizer().eos_token_id
    config = transformers.CLIPTextConfig(
        vocab_size=end_token + 1,
        hidden_size=width,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=end_token - 1,
        eos_token_id=end_token,
    )
    return transformers.CLIPTextModel(config)


def _t5_encoder(model_class, width):
    vocab_size = len(_t5_tokenizer())
    return model_class(model_class.config_class(vocab_size=vocab_size, d_model=width, d_ff=64, num_layers=1))


def _clip_tokenizer():
    word_ends = [f"{letter}</w>" for letter in string.ascii_lowercase]
    pieces = [*string.ascii_lowercase, *word_ends, "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(vocab=_numbered(pieces), merges=[], model_max_length=77)


def _t5_tokenizer():
    scores = dict.fromkeys(["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase], -1.0)
    return transformers.T5Tokenizer(vocab=list(scores.items()), extra_ids=0, model_max_length=512)


def _character_tokenizer():
    characters = tokenizers.models.BPE(_numbered(["<pad>", " ", *string.ascii_lowercase]), merges=[])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(characters), pad_token="<pad>")


def _word_tokenizer(vocab_size):
    """Every token is a word, so each step streams some text, and a reply's text tells its tokens."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(_numbered(token_text(range(vocab_size)).split()), "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def _save_mean_pooling(folder, width):
    """Write the files with which sentence-transformers marks a folder as an embedding model."""
    package = "sentence_transformers.models"
    modules = [{"path": "", "type": f"{package}.Transformer"}, {"path": "pooling", "type": f"{package}.Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    (folder / "pooling/config.json").write_text(json.dumps({"embedding_dimension": width, "pooling_mode": "mean"}))


# Their weights


def _fill_weights(modules, dtype):
    """Give values to the modules' empty parameters, and return how many values that is.

    A generator draws on one core, which is slow for a large model. So each tensor has a generator of its own, and they
    draw side by side.
    """
    for module in modules:
        if isinstance(module, transformers.PreTrainedModel):
            module.tie_weights()  # building them empty has untied them
    parameters = [item for module in modules for item in module.named_parameters()]

    def fill(seed):
        name, parameter = parameters[seed]
        values = _random_values(name, parameter.shape, seed).to(dtype)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, requires_grad=False))
        return values.numel()

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return sum(threads.map(fill, range(len(parameters))))


def _write_weights(model, folder, dtype):
    """Write random values for a model's empty parameters as a sharded checkpoint, with a file for each tensor."""
    parameters = list(model.named_parameters())

    def write(seed):
        name, parameter = parameters[seed]
        file = f"model-{seed + 1:05}-of-{len(parameters):05}.safetensors"
        values = _random_values(name, parameter.shape, seed).to(dtype)
        safetensors.torch.save_file({name: values}, folder / file, metadata={"format": "pt"})
        return name, file

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_WRITERS)) as threads:
        files = dict(threads.map(write, range(len(parameters))))
    index = {"metadata": {"total_size": model.num_parameters() * dtype.itemsize}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random_values(name, shape, seed):
    """Values that keep the activations near 1, so that half precision neither overflows nor loses them."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    num_inputs = shape[-1] if ".experts." in name else values[0].numel()
    if name.endswith("A_log"):  # a state that forgot at once would leave a norm nothing but rounding to magnify
        return values.sub_(4)
    if name.endswith("bias"):
        return values.mul_(0.02)
    if num_inputs == 1:  # the scale of a normalisation
        return values.mul_(0.02).add_(1)
    return values.mul_(num_inputs**-0.5)
