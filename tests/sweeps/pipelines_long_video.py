"""Video pipelines that do more than one pass of denoising frames: in chunks, or with sound."""

import diffusers
import transformers

from sweeps import pipeline_parts as parts
from sweeps.pipeline_family import family
from sweeps.pipeline_parts import WIDTH

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1}
_WAN = _HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 16}
_SHORT = {"max_sequence_length": 32}  # the default pads every prompt to hundreds of tokens


@family(r"Helios(Pyramid)?", **_SHORT, width=64, height=64, num_latent_frames_per_chunk=2)
def helios(name):
    transformer = diffusers.HeliosTransformer3DModel(**_WAN, rope_dim=(4, 4, 4))
    scheduler = diffusers.HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)
    return {"transformer": transformer, "vae": parts.wan_vae(), "scheduler": scheduler, **parts.umt5()}


@family(r"LTX2(ImageToVideo)?", **_SHORT, spatio_temporal_guidance_blocks=[0])
def with_sound(name):
    from diffusers.pipelines.ltx2 import LTX2Vocoder

    transformer = diffusers.LTX2VideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=8,
        cross_attention_dim=16,
        audio_in_channels=4,
        audio_out_channels=4,
        audio_num_attention_heads=2,
        audio_attention_head_dim=4,
        audio_cross_attention_dim=8,
        num_layers=1,
        caption_channels=WIDTH,
        rope_type="split",
    )
    connector = {"num_attention_heads": 4, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": None}
    connectors = diffusers.LTX2TextConnectors(
        caption_channels=WIDTH,
        text_proj_in_factor=3,
        rope_type="split",
        **{f"{kind}_connector_{key}": value for kind in ("video", "audio") for key, value in connector.items()},
    )
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8,),
        decoder_block_out_channels=(8,),
        down_block_types=("LTX2VideoDownBlock3D",),
        layers_per_block=(1, 1),
        decoder_layers_per_block=(1, 1),
        spatio_temporal_scaling=(True,),
        decoder_spatio_temporal_scaling=(True,),
        decoder_inject_noise=(False, False),
        downsample_type=("spatiotemporal",),
        upsample_residual=(False,),
        upsample_factor=(1,),
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(
        base_channels=4, ch_mult=(1,), num_res_blocks=1, resolution=32, latent_channels=2, mel_bins=8
    )
    vocoder = LTX2Vocoder(
        in_channels=16,
        hidden_channels=8,
        upsample_kernel_sizes=[4],
        upsample_factors=[2],
        resnet_kernel_sizes=[3],
        resnet_dilations=[[1]],
    )
    return {
        "transformer": transformer,
        "connectors": connectors,
        "vae": vae,
        "audio_vae": audio_vae,
        "vocoder": vocoder,
        "scheduler": parts.flow(),
        **parts.language_model(transformers.Gemma2Model),
    }
