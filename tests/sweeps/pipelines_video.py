"""Video transformers: Wan and its relatives, CogVideoX, LTX, Mochi, HunyuanVideo, Latte and others."""

import diffusers
import transformers

from support import pipelines as known
from sweeps import pipeline_parts as parts
from sweeps.pipeline_family import family
from sweeps.pipeline_parts import WIDTH

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
_WAN = _HEADS | {"out_channels": 4, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 16, "rope_max_seq_len": 64}
_SHORT = {"max_sequence_length": 32}  # the default pads every prompt to hundreds of tokens


def _wan_parts(name, kind, **sizes):
    sizes = _WAN | {"in_channels": 4} | sizes
    components = {"vae": parts.wan_vae(), "scheduler": parts.flow_unipc(), **parts.umt5()}
    if name in ("WanImageToVideoPipeline", "SkyReelsV2ImageToVideoPipeline", "ChronoEditPipeline"):
        sizes |= {"in_channels": 4 + 4 + 4, "image_dim": WIDTH, "added_kv_proj_dim": 32}
        components["image_encoder"] = parts.clip_vision(transformers.CLIPVisionModel)
        components["image_processor"] = parts.clip_processor()
    return components | {"transformer": kind(**sizes)}


@family(r"Wan(ImageToVideo|VideoToVideo)?|LucyEdit")
def wan(name):
    return _wan_parts(name, diffusers.WanTransformer3DModel)


@family(r"WanVACE", **_SHORT)
def wan_vace(name):
    return _wan_parts(name, diffusers.WanVACETransformer3DModel, vace_layers=[0], vace_in_channels=4 + 4 + 64)


@family(r"ChronoEdit")
def chrono_edit(name):
    return _wan_parts(name, diffusers.ChronoEditTransformer3DModel)


@family(r"SkyReelsV2(DiffusionForcing)?(ImageToVideo|VideoToVideo)?")
def skyreels(name):
    return _wan_parts(name, diffusers.SkyReelsV2Transformer3DModel, inject_sample_info="Forcing" in name)


@family(r"AnyFlow", **_SHORT)
def anyflow(name):
    scheduler = diffusers.FlowMapEulerDiscreteScheduler()
    return _wan_parts(name, diffusers.AnyFlowTransformer3DModel) | {"scheduler": scheduler}


@family(r"CogVideoX(ImageToVideo|VideoToVideo|FunControl)?", small_default=True, num_frames=9, max_sequence_length=16)
def cogvideox(name):
    transformer = diffusers.CogVideoXTransformer3DModel(
        **_HEADS,
        in_channels=8 if "Image" in name or "Control" in name else 4,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=WIDTH,
        sample_width=4,
        sample_height=4,
        sample_frames=9,
        max_text_seq_length=16,
        use_rotary_positional_embeddings="Image" in name,
        use_learned_positional_embeddings="Image" in name,
    )
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(4, 4, 4, 4), latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing")
    return {"transformer": transformer, "vae": vae, "scheduler": scheduler, **parts.t5()}


@family(r"LTX(ImageToVideo|Condition|LatentUpsample)?", num_frames=9)
def ltx(name):
    from diffusers.pipelines.ltx.modeling_latent_upsampler import LTXLatentUpsamplerModel

    transformer = diffusers.LTXVideoTransformer3DModel(
        **_HEADS, in_channels=8, out_channels=8, cross_attention_dim=32, caption_channels=WIDTH
    )
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=8,
        block_out_channels=(8,) * 4,
        decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
        patch_size=2,
        timestep_conditioning=True,
    )
    upsampler = LTXLatentUpsamplerModel(in_channels=8, mid_channels=32, num_blocks_per_stage=1)
    return {
        "transformer": transformer,
        "vae": vae,
        "latent_upsampler": upsampler,
        "scheduler": parts.flow(),
        **parts.t5(),
    }


@family(r"Mochi", num_frames=7, **_SHORT)
def mochi(name):
    transformer = diffusers.MochiTransformer3DModel(
        **_HEADS | {"num_layers": 2}, pooled_projection_dim=16, text_embed_dim=WIDTH, time_embed_dim=4
    )
    vae = diffusers.AutoencoderKLMochi(
        encoder_block_out_channels=(32,) * 4, decoder_block_out_channels=(32,) * 4, layers_per_block=(1,) * 5
    )
    return {"transformer": transformer, "vae": vae, "scheduler": parts.flow(invert_sigmas=True), **parts.t5()}


@family(r"HunyuanVideo|HunyuanSkyreelsImageToVideo")
def hunyuan_video(name):
    transformer = diffusers.HunyuanVideoTransformer3DModel(
        **_HEADS,
        in_channels=8 if "Image" in name else 4,
        out_channels=4,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        rope_axes_dim=(4, 6, 6),
    )
    vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=4
    )
    text = parts.language_model(transformers.LlamaModel, num_hidden_layers=3) | parts.clip(suffix="_2")
    return {"transformer": transformer, "vae": vae, "scheduler": parts.flow(shift=7.0), **text}


@family(r"HunyuanVideo15")
def hunyuan_video_15(name):
    transformer = diffusers.HunyuanVideo15Transformer3DModel(
        **_HEADS,
        in_channels=9,
        out_channels=4,
        num_refiner_layers=1,
        text_embed_dim=WIDTH,
        text_embed_2_dim=WIDTH,
        image_embed_dim=8,
        rope_axes_dim=(4, 6, 6),
        target_size=32,
        task_type="t2v",
    )
    vae = diffusers.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(8, 8, 8), layers_per_block=1, spatial_compression_ratio=4
    )
    return {
        "transformer": transformer,
        "vae": vae,
        "scheduler": parts.flow(shift=7.0),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=3.0),
        **parts.language_model(transformers.Qwen2Model, num_hidden_layers=3),
        **parts.t5(suffix="_2"),
    }


@family(r"Latte", num_frames=4)
def latte(name):
    transformer = diffusers.LatteTransformer3DModel(
        **_HEADS,
        in_channels=4,
        out_channels=8,
        sample_size=8,
        patch_size=2,
        cross_attention_dim=32,
        caption_channels=WIDTH,
        norm_type="ada_norm_single",
        num_embeds_ada_norm=1000,
        video_length=4,
    )
    return {"transformer": transformer, "vae": parts.vae(), "scheduler": parts.ddim(), **parts.t5()}


@family(r"SanaVideo", use_resolution_binning=False)
def sana_video(name):
    transformer = diffusers.SanaVideoTransformer3DModel(
        **_HEADS,
        in_channels=4,
        out_channels=4,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        cross_attention_dim=32,
        caption_channels=WIDTH,
        rope_max_seq_len=64,
    )
    text = parts.language_model(transformers.Gemma2Model)
    return {"transformer": transformer, "vae": parts.wan_vae(), "scheduler": parts.flow(), **text}


@family(r"EasyAnimate(Control|Inpaint)?", negative_prompt="")
def easy_animate(name):
    transformer = diffusers.EasyAnimateTransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, patch_size=2, mmdit_layers=1, time_embed_dim=8, text_embed_dim=16
    )
    vae = diffusers.AutoencoderKLMagvit(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
    )
    text = {"text_encoder": known.qwen().text_encoder, "tokenizer": parts.word_tokenizer()}
    return {"transformer": transformer, "vae": vae, "scheduler": parts.flow(), **text}


@family(r"Allegro", num_frames=8, **_SHORT)
def allegro(name):
    transformer = diffusers.AllegroTransformer3DModel(
        **_HEADS | {"attention_head_dim": 12},
        cross_attention_dim=24,
        sample_width=4,
        sample_height=4,
        sample_frames=2,
        caption_channels=WIDTH,
    )
    vae = diffusers.AutoencoderKLAllegro(block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2)
    return {"transformer": transformer, "vae": vae, "scheduler": parts.ddim(), **parts.t5()}
