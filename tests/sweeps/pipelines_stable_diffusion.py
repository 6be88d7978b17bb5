"""Stable Diffusion 1 and XL, and the pipelines that are made of their components."""

import diffusers
import transformers

from sweeps import pipeline_parts as parts
from sweeps.pipeline_family import family
from sweeps.pipeline_parts import WIDTH

_CONTROL_CHANNELS = {"conditioning_embedding_out_channels": (4, 4, 4)}
_XL_UNET = {
    "cross_attention_dim": 2 * WIDTH,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 6 * 8 + WIDTH,
}


def _guides(name, unet):
    """The ControlNet or the adapter that a class of this name steers the unet with."""
    if "Union" in name:
        sizes = {"num_trans_channel": 16, "num_proj_channel": 16, "num_trans_head": 2}
        config = {key: value for key, value in unet.config.items() if not key.startswith("_")}
        return {"controlnet": diffusers.ControlNetUnionModel.from_config(config, **_CONTROL_CHANNELS, **sizes)}
    if "ControlNet" in name:
        return {"controlnet": diffusers.ControlNetModel.from_unet(unet, **_CONTROL_CHANNELS)}
    if "Adapter" in name:
        return {"adapter": diffusers.T2IAdapter(channels=[16, 32], num_res_blocks=1, downscale_factor=4)}
    return {}


def _components(name, **unet_changes):
    if "Pix2Pix" in name:
        unet_changes["in_channels"] = 8
    if "Adapter" in name:  # an adapter's first output is added after a block's attention, if it has any
        unet_changes["down_block_types"] = ("CrossAttnDownBlock2D",) * 2
    unet = parts.unet(**unet_changes)
    return {"unet": unet, "vae": parts.vae(), "scheduler": parts.euler(), **parts.clip(), **_guides(name, unet)}


@family(r"StableDiffusion(ControlNet)?(PAG)?(Img2Img|Inpaint|InstructPix2Pix|Adapter)?", small_default=True)
def stable_diffusion(name):
    return _components(name)


@family(r"StableDiffusionXL(ControlNet)?(PAG)?(Img2Img|Inpaint|InstructPix2Pix|Adapter)?", small_default=True)
def stable_diffusion_xl(name):
    return _components(name, **_XL_UNET) | parts.clip(projects=True, suffix="_2")


@family(r"StableDiffusionXLControlNetUnion(Img2Img|Inpaint)?", small_default=True, control_mode=1)
def controlnet_union(name):
    return stable_diffusion_xl(name)


@family(
    r"StableDiffusion(SAG|PipelineSafe|DiffEdit|InpaintPipelineLegacy)"
    r"|SemanticStableDiffusion|LEditsPPPipelineStableDiffusion",
    small_default=True,
)
def guided_or_inverted(name):
    return _components(name) | {"scheduler": parts.ddim()}


@family(r"LatentConsistencyModel(Img2Img)?", small_default=True)
def latent_consistency(name):
    return _components(name, time_cond_proj_dim=8) | {"scheduler": diffusers.LCMScheduler(**parts.BETAS)}


@family(r"StableDiffusionLDM3D")
def picture_with_depth(name):
    return _components(name) | {"vae": parts.vae(in_channels=6, out_channels=6)}


@family(r"StableDiffusionImageVariation", small_default=True)
def image_variation(name):
    return _components(name) | {"image_encoder": parts.clip_vision(), "feature_extractor": parts.clip_processor()}


@family(r"StableDiffusionDepth2Img", small_default=True)
def depth_to_image(name):
    sizes = parts.ENCODER | {"num_hidden_layers": 4, "image_size": 32, "patch_size": 8}
    config = transformers.DPTConfig(
        **sizes,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
        initializer_range=0.2,
    )
    return _components(name, in_channels=5) | {
        "depth_estimator": transformers.DPTForDepthEstimation(config),
        "feature_extractor": transformers.DPTImageProcessorPil(size={"height": 32, "width": 32}),
    }


@family(r"StableDiffusionUpscale", small_default=True)
def upscaler(name):
    return _components(name, in_channels=7, num_class_embeds=400) | {
        "vae": parts.vae(scaling_factor=0.08333),
        "low_res_scheduler": diffusers.DDPMScheduler(),
        "scheduler": parts.ddim(),
    }


@family(r"StableDiffusionLatentUpscale", small_default=True)
def latent_upscaler(name):
    unet = parts.unet(
        in_channels=8,
        out_channels=5,
        block_out_channels=(32, 32, 64, 64),
        layers_per_block=2,
        down_block_types=("KDownBlock2D",) + ("KCrossAttnDownBlock2D",) * 3,
        up_block_types=("KCrossAttnUpBlock2D",) * 3 + ("KUpBlock2D",),
        mid_block_type=None,
        attention_head_dim=16,
        norm_num_groups=None,
        act_fn="gelu",
        conv_in_kernel=1,
        conv_out_kernel=1,
        resnet_time_scale_shift="scale_shift",
        time_embedding_type="fourier",
        timestep_post_act="gelu",
        time_cond_proj_dim=128 + WIDTH,
    )
    scheduler = diffusers.EulerDiscreteScheduler(prediction_type="sample")
    return {"unet": unet, "vae": parts.vae(), "scheduler": scheduler, **parts.clip()}


@family(r"StableUnCLIP(Img2Img)?", small_default=True, prior_num_inference_steps=2)
def stable_unclip(name):
    from diffusers.pipelines.stable_diffusion import StableUnCLIPImageNormalizer

    components = _components(name, class_embed_type="projection", projection_class_embeddings_input_dim=2 * WIDTH)
    return components | {
        **parts.clip(projects=True, prefix="prior_"),
        "prior": diffusers.PriorTransformer(2, 8, num_layers=1, embedding_dim=WIDTH),
        "prior_scheduler": diffusers.DDPMScheduler(prediction_type="sample", beta_schedule="squaredcos_cap_v2"),
        "image_normalizer": StableUnCLIPImageNormalizer(WIDTH),
        "image_noising_scheduler": diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2"),
        "image_encoder": parts.clip_vision(),
        "feature_extractor": parts.clip_processor(),
    }


@family(r"Marigold(Depth|Normals|Intrinsics)")
def marigold(name):
    return _components(name, in_channels=8) | {
        "scheduler": parts.ddim(),
        "prediction_type": name.removeprefix("Marigold").removesuffix("Pipeline").lower(),
        "target_properties": {"target_names": ["albedo"]},
        "default_denoising_steps": 2,
        "default_processing_resolution": 32,
    }


@family(r"AnimateDiff(SDXL|PAG|ControlNet|VideoToVideo|VideoToVideoControlNet)?|PIA", small_default=True)
def animatediff(name):
    components = stable_diffusion_xl(name) if "SDXL" in name else _components(name)
    components["motion_adapter"] = diffusers.MotionAdapter(
        block_out_channels=(16, 32),
        motion_layers_per_block=1,
        motion_num_attention_heads=2,
        motion_norm_num_groups=4,
        conv_in_channels=9 if "PIA" in name else None,
    )
    return components | {"scheduler": parts.ddim()}


@family(r"TextToVideoZero", small_default=True, t0=1, t1=2, num_inference_steps=4)
def text_to_video_zero(name):
    return _components(name) | {"scheduler": parts.ddim()}
