"""Flux, Stable Diffusion 3, Qwen-Image and the other picture transformers that follow a flow."""

import diffusers
import transformers

from support import pipelines as known
from sweeps import pipeline_parts as parts
from sweeps.pipeline_family import family
from sweeps.pipeline_parts import WIDTH

_HEADS = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
_FLUX = _HEADS | {"num_single_layers": 1, "joint_attention_dim": WIDTH, "axes_dims_rope": (4, 6, 6), "in_channels": 16}
_SHORT = {"max_sequence_length": 32}  # the default pads every prompt to 512 tokens


def _flow_parts():
    vae = parts.vae(shift_factor=0.1, scaling_factor=0.4)
    return {"vae": vae, "scheduler": parts.flow(use_dynamic_shifting=True)}


@family(r"Flux(Control|ControlNet|Fill)?(Img2Img|Inpaint)?|VisualCloze(Generation)?", **_SHORT)
def flux(name):
    sizes = _FLUX | {"pooled_projection_dim": WIDTH, "guidance_embeds": True}
    channels = 16
    if "Fill" in name or "Cloze" in name:
        channels = 16 + 16 + 64  # the latents, the masked picture's, and the mask
    elif "Control" in name and "ControlNet" not in name:
        channels = 32
    return {
        "transformer": diffusers.FluxTransformer2DModel(**sizes | {"in_channels": channels}, out_channels=16),
        "controlnet": diffusers.FluxControlNetModel(**sizes),
        **_flow_parts(),
        **parts.clip(),
        **parts.t5(suffix="_2"),
    }


@family(r"FluxKontext(Inpaint)?", **_SHORT, _auto_resize=False)
def kontext(name):
    return flux(name)


@family(r"FluxPriorRedux")
def redux(name):
    from diffusers.pipelines.flux import ReduxImageEncoder

    vision = transformers.SiglipVisionConfig(**parts.ENCODER, image_size=32, patch_size=16)
    return {
        "image_encoder": transformers.SiglipVisionModel(vision),
        "feature_extractor": transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}),
        "image_embedder": ReduxImageEncoder(WIDTH, WIDTH),
    }


@family(r"Chroma(Img2Img|Inpaint)?", **_SHORT)
def chroma(name):
    approximator = {"approximator_num_channels": 16, "approximator_hidden_dim": 16, "approximator_layers": 1}
    return {"transformer": diffusers.ChromaTransformer2DModel(**_FLUX, **approximator), **_flow_parts(), **parts.t5()}


@family(r"Bria", **_SHORT)
def bria(name):
    return {"transformer": diffusers.BriaTransformer2DModel(**_FLUX), **_flow_parts(), **parts.t5()}


@family(r"OvisImage", **_SHORT)
def ovis(name):
    transformer = diffusers.OvisImageTransformer2DModel(**_FLUX, out_channels=16)
    text = parts.language_model(transformers.Qwen3Model)
    return {"transformer": transformer, **_flow_parts(), **text}


def _flux_2_vae():
    return diffusers.AutoencoderKLFlux2(**parts.blocks_2d(3), latent_channels=4)


@family(r"Flux2Klein(KV|Inpaint)?", **_SHORT, width=64, height=64, text_encoder_out_layers=[1, 2])
def flux_2_klein(name):
    sizes = _FLUX | {"joint_attention_dim": 2 * WIDTH, "axes_dims_rope": (4, 4, 4, 4)}
    return {
        "transformer": diffusers.Flux2Transformer2DModel(**sizes, timestep_guidance_channels=16, guidance_embeds=False),
        "vae": _flux_2_vae(),
        "scheduler": parts.flow(use_dynamic_shifting=True),
        **parts.language_model(transformers.Qwen3ForCausalLM),
    }


@family(r"ErnieImage")
def ernie(name):
    transformer = diffusers.ErnieImageTransformer2DModel(
        hidden_size=32,
        num_attention_heads=2,
        num_layers=1,
        ffn_hidden_size=32,
        in_channels=16,
        out_channels=16,
        text_in_dim=WIDTH,
        rope_axes_dim=(4, 6, 6),
    )
    text = parts.language_model(transformers.MistralModel)
    return {"transformer": transformer, "vae": _flux_2_vae(), "scheduler": parts.flow(shift=3.0), **text}


@family(r"StableDiffusion3(ControlNet|PAG)?(Img2Img|Inpaint|Inpainting)?", small_default=True, **_SHORT)
def stable_diffusion_3(name):
    sizes = _HEADS | {
        "num_layers": 2,
        "sample_size": 8,
        "in_channels": 16,
        "out_channels": 16,
        "caption_projection_dim": 32,
        "joint_attention_dim": 2 * WIDTH,
        "pooled_projection_dim": 2 * WIDTH,
        "pos_embed_max_size": 16,
    }
    return {
        "transformer": diffusers.SD3Transformer2DModel(**sizes),
        "controlnet": diffusers.SD3ControlNetModel(**sizes, extra_conditioning_channels=int("Inpainting" in name)),
        "vae": parts.vae(shift_factor=0.1, latent_channels=16),
        "scheduler": parts.flow(shift=3.0),
        **parts.clip(projects=True),
        **parts.clip(projects=True, suffix="_2"),
        **parts.t5(suffix="_3", width=2 * WIDTH),
    }


@family(r"QwenImage(ControlNet)?(Img2Img|Inpaint)?")
def qwen_image(name):
    components = known.qwen().components
    config = {key: value for key, value in components["transformer"].config.items() if not key.startswith("_")}
    extra_channels = 4 if "Inpaint" in name else 0
    controlnet = diffusers.QwenImageControlNetModel.from_config(config, extra_condition_channels=extra_channels)
    return components | {"controlnet": controlnet}


@family(r"Krea2", **_SHORT)
def krea_2(name):
    text_sizes = {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "text_intermediate_size": 16}
    transformer = diffusers.Krea2Transformer2DModel(
        **_HEADS,
        **text_sizes,
        in_channels=16,
        num_key_value_heads=1,
        intermediate_size=16,
        timestep_embed_dim=8,
        text_hidden_dim=WIDTH,
        num_text_layers=2,
        axes_dims_rope=(4, 6, 6),
    )
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = parts.language_model(transformers.Qwen3VLTextModel, rope_parameters=rope)
    return known.qwen().components | {"transformer": transformer, "text_encoder_select_layers": (0, 1), **text}


@family(r"HunyuanImage")
def hunyuan_image(name):
    transformer = diffusers.HunyuanImageTransformer2DModel(
        **_HEADS,
        in_channels=4,
        out_channels=4,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=WIDTH,
        text_embed_2_dim=WIDTH,
        rope_axes_dim=(8, 8),
    )
    return {
        "transformer": transformer,
        "vae": diffusers.AutoencoderKLHunyuanImage(3, 3, 4, (32, 32, 32), 1, 4, sample_size=32, scaling_factor=0.5),
        "scheduler": parts.flow(shift=5.0),
        **parts.language_model(transformers.Qwen2Model, num_hidden_layers=3),
        "guider": diffusers.AdaptiveProjectedMixGuidance(adaptive_projected_guidance_start_step=1),
        **parts.t5(suffix="_2"),
    }


@family(r"ZImage(ControlNet)?(Img2Img|Inpaint)?", **_SHORT)
def z_image(name):
    sizes = {"dim": 32, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    transformer = diffusers.ZImageTransformer2DModel(
        **sizes, in_channels=4, n_layers=2, cap_feat_dim=WIDTH, axes_dims=[8, 4, 4], axes_lens=[256, 64, 64]
    )
    controlnet = diffusers.ZImageControlNetModel(
        **sizes, control_layers_places=[0], control_in_dim=9 if "Inpaint" in name else 4
    )
    text = parts.language_model(transformers.Qwen3Model)
    return {"transformer": transformer, "controlnet": controlnet, **_flow_parts(), **text}


@family(r"HiDreamImage", **_SHORT, width=128, height=128)
def hidream(name):
    transformer = diffusers.HiDreamImageTransformer2DModel(
        **_HEADS | {"num_attention_heads": 1},
        patch_size=8,
        in_channels=4,
        out_channels=4,
        num_single_layers=1,
        caption_channels=[WIDTH, WIDTH],
        text_emb_dim=2 * WIDTH,
        axes_dims_rope=(8, 4, 4),
        max_resolution=(128, 128),
        llama_layers=(0, 1),
    )
    return {
        "transformer": transformer,
        "vae": parts.vae(levels=1, shift_factor=0.1),
        "scheduler": parts.flow(),
        **parts.clip(projects=True),
        **parts.clip(projects=True, suffix="_2"),
        **parts.t5(suffix="_3"),
        **parts.language_model(transformers.LlamaForCausalLM, suffix="_4"),
    }
