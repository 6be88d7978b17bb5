"""Pipelines with a unet, other than Stable Diffusion's: unconditional ones, and those that work in stages."""

import diffusers
import transformers

from sweeps import pipeline_parts as parts
from sweeps.pipeline_family import family
from sweeps.pipeline_parts import WIDTH

_ADDED_KEYS = {
    "down_block_types": ("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
    "up_block_types": ("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
    "attention_head_dim": 16,
    "encoder_hid_dim": WIDTH,
}


@family(r"DDPM|DDIM|RePaint|ConsistencyModel", small_default=True)
def unconditional(name):
    schedulers = {"ConsistencyModelPipeline": "CMStochasticIterativeScheduler"}
    scheduler = getattr(diffusers, schedulers.get(name, name.replace("Pipeline", "Scheduler")))
    return {"unet": parts.plain_unet(), "scheduler": scheduler()}


@family(r"LDM(SuperResolution|TextToImage)?", small_default=True)
def latent_diffusion(name):
    components = {"vqvae": diffusers.VQModel(**parts.blocks_2d(2)), "scheduler": parts.ddim()}
    if "Text" in name:
        text = parts.clip()
        return components | {"vqvae": parts.vae(levels=4), "unet": parts.unet(), "bert": text["text_encoder"], **text}
    return components | {"unet": parts.plain_unet(in_channels=6 if "Super" in name else 3)}


@family(r"IF(Img2Img|Inpainting)?(SuperResolution)?", small_default=True)
def deepfloyd(name):
    changes = {"in_channels": 3, "sample_size": 16}
    if "Super" in name:
        changes = {"in_channels": 6, "sample_size": 32, "class_embed_type": "timestep"}
    unet = parts.unet(
        **_ADDED_KEYS, **changes, out_channels=6, addition_embed_type="text", addition_embed_type_num_heads=2
    )
    schedule = {"beta_schedule": "squaredcos_cap_v2"}
    return {
        "unet": unet,
        "scheduler": diffusers.DDPMScheduler(**schedule, thresholding=True, variance_type="learned_range"),
        "image_noising_scheduler": diffusers.DDPMScheduler(**schedule),
        **parts.t5(),
    }


def _movq(levels=3):
    return diffusers.VQModel(**parts.blocks_2d(levels, channels=32), latent_channels=4, norm_type="spatial")


def _prior(prefix):
    prior = diffusers.PriorTransformer(2, 8, num_layers=1, embedding_dim=WIDTH)
    return parts.clip(projects=True, prefix=prefix) | {
        f"{prefix}prior": prior,
        f"{prefix}image_encoder": parts.clip_vision(),
        f"{prefix}image_processor": parts.clip_processor(),
        f"{prefix}scheduler": diffusers.UnCLIPScheduler(prediction_type="sample", clip_sample_range=10.0),
    }


@family(r"Kandinsky(V22)?Prior(Emb2Emb)?")
def kandinsky_prior(name):
    return _prior("")


@family(r"Kandinsky(V22)?(Controlnet)?(Img2Img|Inpaint)?(Combined)?", prior_num_inference_steps=2)
def kandinsky_2(name):
    conditions = {"addition_embed_type": "image", "encoder_hid_dim_type": "image_proj"}
    text = {}
    if "V22" not in name:
        from diffusers.pipelines.kandinsky.text_encoder import MCLIPConfig, MultilingualCLIP

        conditions = {"addition_embed_type": "text_image", "encoder_hid_dim_type": "text_image_proj"}
        config = MCLIPConfig(transformerDimSize=WIDTH, imageDimSize=WIDTH, vocab_size=16, **parts.ENCODER)
        text = {"text_encoder": MultilingualCLIP(config), "tokenizer": parts.word_tokenizer(77)}
    unet = parts.unet(**_ADDED_KEYS, **conditions, in_channels=9 if "Inpaint" in name else 4, out_channels=8)
    return {"unet": unet, "movq": _movq(), "scheduler": parts.ddim(), **text, **_prior("prior_")}


@family(r"Kandinsky3(Img2Img)?", width=64, height=64)
def kandinsky_3(name):
    unet = diffusers.Kandinsky3UNet(
        time_embedding_dim=4,
        groups=2,
        attention_head_dim=4,
        layers_per_block=2,
        block_out_channels=(32, 64),
        cross_attention_dim=4,
        encoder_hid_dim=WIDTH,
    )
    scheduler = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2")
    return {"unet": unet, "movq": _movq(levels=4), "scheduler": scheduler, **parts.t5()}


@family(r"StableCascadePrior")
def stable_cascade_prior(name):
    prior = diffusers.StableCascadeUNet(
        conditioning_dim=16,
        block_out_channels=(16, 16),
        num_attention_heads=(2, 2),
        down_num_layers_per_block=(1, 1),
        up_num_layers_per_block=(1, 1),
        clip_text_pooled_in_channels=WIDTH,
    )
    return {"prior": prior, "scheduler": diffusers.DDPMWuerstchenScheduler(), **parts.clip(projects=True)}


@family(r"Amused(Img2Img|Inpaint)?", small_default=True)
def amused(name):
    transformer = diffusers.UVit2DModel(
        hidden_size=16,
        cond_embed_dim=WIDTH,
        micro_cond_encode_dim=2,
        micro_cond_embed_dim=10,
        encoder_hidden_size=WIDTH,
        vocab_size=32,
        codebook_size=31,
        in_channels=16,
        block_out_channels=16,
        num_res_blocks=1,
        block_num_heads=1,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=16,
        sample_size=8,
    )
    vqvae = diffusers.VQModel(**parts.blocks_2d(3), num_vq_embeddings=31, lookup_from_codebook=True)
    scheduler = diffusers.AmusedScheduler(mask_token_id=31)
    return {"transformer": transformer, "vqvae": vqvae, "scheduler": scheduler, **parts.clip(projects=True)}


@family(r"TextToVideoSD|VideoToVideoSD")
def unet_3d(name):
    unet = diffusers.UNet3DConditionModel(
        sample_size=8,
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=8,
        cross_attention_dim=WIDTH,
        down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
        up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
    )
    return {"unet": unet, "vae": parts.vae(), "scheduler": parts.ddim(), **parts.clip()}


@family(r"StableVideoDiffusion")
def stable_video(name):
    unet = diffusers.UNetSpatioTemporalConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        num_attention_heads=2,
        cross_attention_dim=WIDTH,
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=3 * 8,
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        num_frames=3,
    )
    vae = diffusers.AutoencoderKLTemporalDecoder(
        block_out_channels=(32,) * 3, down_block_types=("DownEncoderBlock2D",) * 3
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        **parts.BETAS,
        prediction_type="v_prediction",
        timestep_type="continuous",
        use_karras_sigmas=True,
        sigma_min=0.002,
        sigma_max=700.0,
    )
    pictures = {"image_encoder": parts.clip_vision(size=224), "feature_extractor": parts.clip_processor(224)}
    return {"unet": unet, "vae": vae, "scheduler": scheduler, **pictures}


@family(r"DanceDiffusion")
def dance_diffusion(name):
    return {"unet": diffusers.UNet1DModel(sample_size=64), "scheduler": diffusers.IPNDMScheduler()}


@family(r"AudioLDM")
def audio_ldm(name):
    text = transformers.ClapTextConfig(**parts.ENCODER, vocab_size=16, projection_dim=WIDTH)
    vocoder = transformers.SpeechT5HifiGanConfig(
        model_in_dim=8, upsample_initial_channel=8, upsample_rates=[2, 2], upsample_kernel_sizes=[4, 4]
    )
    return {
        "unet": parts.unet(class_embed_type="simple_projection", projection_class_embeddings_input_dim=WIDTH),
        "vae": parts.vae(in_channels=1, out_channels=1),
        "scheduler": parts.ddim(),
        "text_encoder": transformers.ClapTextModelWithProjection(text),
        "tokenizer": parts.word_tokenizer(77),
        "vocoder": transformers.SpeechT5HifiGan(vocoder),
    }


@family(r"StableAudio")
def stable_audio(name):
    transformer = diffusers.StableAudioDiTModel(
        sample_size=4,
        in_channels=3,
        out_channels=3,
        num_layers=1,
        attention_head_dim=4,
        num_attention_heads=2,
        num_key_value_attention_heads=2,
        cross_attention_dim=4,
        time_proj_dim=8,
        global_states_input_dim=8,
        cross_attention_input_dim=4,
    )
    vae = diffusers.AutoencoderOobleck(6, [1, 2], [2, 4], decoder_channels=3, decoder_input_channels=3, sampling_rate=4)
    return {
        "transformer": transformer,
        "vae": vae,
        "projection_model": diffusers.StableAudioProjectionModel(WIDTH, 4, min_value=0, max_value=32),
        "scheduler": diffusers.EDMDPMSolverMultistepScheduler(),
        **parts.t5(),
    }
