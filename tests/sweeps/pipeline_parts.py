"""Tiny text encoders, picture encoders, autoencoders and schedulers that several families of pipelines share."""

import string

import diffusers
import tokenizers
import transformers

WIDTH = 32  # of every encoder's output
ENCODER = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}

_CLIP_TOKENS = [letter + ending for letter in string.ascii_lowercase for ending in ("", "</w>")]
_CLIP_TOKENS += ["<|startoftext|>", "<|endoftext|>"]
_T5_TOKENS = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
_WORDS = ["<pad>", "<unk>", "<s>", "</s>", "a", "cat", "two", "big", "dogs", "fog"]
_CHAT_TEMPLATE = "{% for message in messages %}<s> {{ message.role }} {{ message.content }} </s>{% endfor %}"


def clip(projects=False, suffix="", prefix=""):
    """A text encoder and its tokenizer, under the names that a pipeline has for them."""
    last = len(_CLIP_TOKENS) - 1
    ids = {"vocab_size": last + 1, "bos_token_id": last - 1, "eos_token_id": last, "pad_token_id": last}
    config = transformers.CLIPTextConfig(**ENCODER, **ids, projection_dim=WIDTH)
    kind = transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel
    vocabulary = {token: index for index, token in enumerate(_CLIP_TOKENS)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    return {f"{prefix}text_encoder{suffix}": kind(config), f"{prefix}tokenizer{suffix}": tokenizer}


def t5(kind=transformers.T5EncoderModel, suffix="", width=WIDTH):
    config = kind.config_class(vocab_size=len(_T5_TOKENS), d_model=width, d_kv=8, d_ff=32, num_layers=1, num_heads=1)
    vocabulary = [(token, -1.0) for token in _T5_TOKENS]
    tokenizer = transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512)
    return {f"text_encoder{suffix}": kind(config), f"tokenizer{suffix}": tokenizer}


def umt5():
    return t5(transformers.UMT5EncoderModel)


def word_tokenizer(model_max_length=1024):
    """One token a word, so that a pipeline's prompt template is about as long as with a real vocabulary."""
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(_WORDS)}, unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=model_max_length, chat_template=_CHAT_TEMPLATE, **special
    )


def language_model(kind, suffix="", **changes):
    sizes = ENCODER | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": len(_WORDS)}
    config = kind.config_class(**(sizes | changes), pad_token_id=0, bos_token_id=2, eos_token_id=3)
    return {f"text_encoder{suffix}": kind(config), f"tokenizer{suffix}": word_tokenizer()}


def clip_vision(kind=transformers.CLIPVisionModelWithProjection, size=32):
    return kind(transformers.CLIPVisionConfig(**ENCODER, projection_dim=WIDTH, image_size=size, patch_size=size // 2))


def clip_processor(size=32):
    return transformers.CLIPImageProcessorPil(size={"shortest_edge": size}, crop_size={"height": size, "width": size})


def blocks_2d(levels, channels=8):
    """The arguments of an autoencoder that scales by 2 at each level but the last."""
    return {
        "block_out_channels": (channels,) * levels,
        "down_block_types": ("DownEncoderBlock2D",) * levels,
        "up_block_types": ("UpDecoderBlock2D",) * levels,
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "mid_block_add_attention": False,
    }


def vae(levels=3, **changes):
    return diffusers.AutoencoderKL(**blocks_2d(levels), sample_size=32, **changes)


def wan_vae():
    statistics = {"latents_mean": [0.1] * 4, "latents_std": [1.5] * 4}
    return diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def unet(**changes):
    """Only its middle block attends to the text, which is enough and saves time."""
    sizes = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": WIDTH,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DConditionModel(**(sizes | changes))


def plain_unet(**changes):
    sizes = {
        "sample_size": 16,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DModel(**(sizes | changes))


def euler():
    return diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="leading", steps_offset=1)


def ddim():
    return diffusers.DDIMScheduler(**BETAS, clip_sample=False, steps_offset=1)


def flow(**changes):
    return diffusers.FlowMatchEulerDiscreteScheduler(**changes)


def flow_unipc():
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
