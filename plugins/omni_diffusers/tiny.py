"""Builds real pipeline classes at tiny sizes, with random weights, text encoders and tokenizers, offline."""

import string
from collections.abc import Callable
from functools import partial
from pathlib import Path

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline

from omni_core.sdk import switched
from omni_core.testing import TinyModel

_T5_PIECES = ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)
T5_SIZES = {"vocab_size": len(_T5_PIECES), "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
VIDEO_VAE_SIZES = {
    "base_dim": 4,
    "z_dim": 4,
    "dim_mult": [1, 1, 1, 1],
    "num_res_blocks": 1,
    "latents_mean": [0.1] * 4,
    "latents_std": [1.5] * 4,
}
_DIGESTS = {"ddpm": ["5c315c159359ef4125199e0f9e23088d", "49323f30056e24a31a6389a39fc02b26"]}


def save_tiny(build: Callable[[], DiffusionPipeline], folder: Path) -> Path:
    """Build a pipeline, with the same random weights each time, and save it in a folder. Return that folder."""
    with torch.random.fork_rng(devices=[]), switched(transformers.utils.logging, _tqdm_active=False):
        torch.default_generator.manual_seed(0)
        build().save_pretrained(folder)
    return folder


def conformance_models() -> list[TinyModel]:
    """The pipelines that the conformance kit runs on a platform."""
    prompted = {"prompt": "a cat", "width": 16, "height": 16}
    return [
        _conformance_model(ddpm),
        _conformance_model(stable_diffusion, **prompted),
        _conformance_model(flux, **prompted),
        _conformance_model(wan, **prompted, num_frames=5),
    ]


def _conformance_model(build: Callable[[], DiffusionPipeline], **fields: object) -> TinyModel:
    """A pipeline with two requests. Their step counts differ, so that they are joined at different timesteps."""
    requests = [fields | {"seed": 1, "num_inference_steps": 2}, fields | {"seed": 2, "num_inference_steps": 3}]
    return TinyModel(build.__name__, partial(save_tiny, build), requests, _DIGESTS.get(build.__name__, ()))


def ddpm() -> DiffusionPipeline:
    """A UNet that denoises 16x16 pixels, with no prompt."""
    unet = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def stable_diffusion() -> DiffusionPipeline:
    """Stable Diffusion, with a scheduler that draws noise at every step."""
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=32,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    scheduler = diffusers.EulerAncestralDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="leading", steps_offset=1
    )
    return diffusers.StableDiffusionPipeline(
        image_vae(), clip_encoder(), clip_tokenizer(), unet, scheduler, None, None, requires_safety_checker=False
    )


def flux() -> DiffusionPipeline:
    """Flux, with both its text encoders and with distilled guidance."""
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        image_vae(shift_factor=0.1),
        clip_encoder(),
        clip_tokenizer(),
        transformers.T5EncoderModel(transformers.T5Config(**T5_SIZES)),
        t5_tokenizer(),
        transformer,
    )


def wan(kind: type[DiffusionPipeline] | None = None, in_channels: int = 4, **sizes: int) -> DiffusionPipeline:
    """Wan with two transformers, as Wan2.2 has. `kind` is another pipeline class, and `sizes` are the transformers'."""
    pipeline_class = kind or diffusers.WanPipeline
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 2, **sizes}
    shared = {"in_channels": in_channels, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "rope_max_seq_len": 64}
    return pipeline_class(
        tokenizer=t5_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5_SIZES)),
        vae=diffusers.AutoencoderKLWan(**VIDEO_VAE_SIZES),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3
        ),
        transformer=diffusers.WanTransformer3DModel(**shared, **sizes),
        transformer_2=diffusers.WanTransformer3DModel(**shared, **sizes),
        boundary_ratio=0.875,
    )


def t5_tokenizer() -> transformers.T5Tokenizer:
    """A tokenizer that has a token for each letter."""
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in _T5_PIECES], extra_ids=0, model_max_length=512)


def image_vae(**options: object) -> diffusers.AutoencoderKL:
    """A VAE that scales each side by 2."""
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **options,
    )


def clip_tokenizer() -> transformers.CLIPTokenizer:
    """A tokenizer that has two tokens for each letter: within a word, and at its end."""
    letters = [letter + ending for letter in string.ascii_lowercase for ending in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def clip_encoder() -> transformers.CLIPTextModel:
    """A text encoder of one layer, for the tokens of `clip_tokenizer`."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, **tokens))
