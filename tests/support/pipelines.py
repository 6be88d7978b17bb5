"""Tiny pipelines with random weights and real text encoders, beyond those that the conformance kit has."""

from functools import partial

import diffusers
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from omni_diffusers import _tiny

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]


def projecting_clip():
    config = _tiny._clip().config
    config.projection_dim = 32
    return transformers.CLIPTextModelWithProjection(config)


def sdxl():
    base = _tiny.stable_diffusion()
    unet = diffusers.UNet2DConditionModel.from_config(
        {key: value for key, value in base.unet.config.items() if not key.startswith("_")},
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )
    scheduler = diffusers.EulerDiscreteScheduler.from_config(base.scheduler.config)
    encoders = (base.text_encoder, projecting_clip(), base.tokenizer, base.tokenizer)
    return diffusers.StableDiffusionXLPipeline(base.vae, *encoders, unet, scheduler, add_watermarker=False)


def pix2pix():
    base = _tiny.stable_diffusion()
    config = {key: value for key, value in base.unet.config.items() if not key.startswith("_")}
    parts = base.components | {"unet": diffusers.UNet2DConditionModel.from_config(config, in_channels=8)}
    return diffusers.StableDiffusionInstructPix2PixPipeline(**parts, requires_safety_checker=False)


def sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=4,
        caption_projection_dim=32,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        pos_embed_max_size=16,
    )
    clips = (projecting_clip(), _tiny._clip_tokenizer(), projecting_clip(), _tiny._clip_tokenizer())
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, _tiny._vae(shift_factor=0.1), *clips, None, None)


def kontext():
    return diffusers.FluxKontextPipeline(**_tiny.flux().components)


class PictureOnlyProcessor(transformers.Qwen2VLProcessor):
    """Qwen's own also has a video part, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **options):
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = QWEN_TOKENS.index(self.image_token), 999
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def qwen(edits=False):
    pieces = [*QWEN_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=QWEN_TOKENS[1:])
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1, "rope_parameters": rope}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config={**sizes, **heads, "vocab_size": len(pieces), "bos_token_id": 0, "eos_token_id": 0},
        vision_config={**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 16},
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(8, 4, 4),
    )
    parts = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        "vae": diffusers.AutoencoderKLQwenImage(**_tiny._VIDEO_VAE_SIZES),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        "tokenizer": tokenizer,
        "transformer": transformer,
    }
    if not edits:
        return diffusers.QwenImagePipeline(**parts)
    pictures = transformers.Qwen2VLImageProcessorPil(min_pixels=28 * 28, max_pixels=56 * 56)
    pipeline = diffusers.QwenImageEditPlusPipeline(**parts, processor=PictureOnlyProcessor(pictures, tokenizer))
    pipeline.register_to_config(processor=("transformers", "Qwen2VLProcessor"))
    return pipeline


def wan_ti2v():
    parts = _tiny.wan().components | {"transformer_2": None}
    return diffusers.WanPipeline(**parts, expand_timesteps=True)


BUILDERS = {
    "ddpm": _tiny.ddpm,
    "sd": _tiny.stable_diffusion,
    "pix2pix": pix2pix,
    "sdxl": sdxl,
    "sd3": sd3,
    "flux": _tiny.flux,
    "kontext": kontext,
    "qwen": qwen,
    "qwen_edit": partial(qwen, edits=True),
    "wan": _tiny.wan,
    "wan_i2v": partial(_tiny.wan, diffusers.WanImageToVideoPipeline, in_channels=12),
    "wan_ti2v": wan_ti2v,
}


def save_lora(pipeline, path, seed, components=("unet", "transformer", "text_encoder")):
    """Random updates of rank 2 to the attention's values, in diffusers' format."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for prefix in set(components) & set(pipeline._lora_loadable_modules) & set(pipeline.components):
        for name, layer in pipeline.components[prefix].named_modules():
            if name.endswith(("to_v", "v_proj")):
                for part, shape in {"A": (2, layer.in_features), "B": (layer.out_features, 2)}.items():
                    weights[f"{prefix}.{name}.lora_{part}.weight"] = torch.randn(shape, generator=generator)
    save_file(dict(sorted(weights.items())), path)
    return str(path)
