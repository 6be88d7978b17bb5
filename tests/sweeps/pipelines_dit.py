"""DiT and its descendants for pictures: PixArt, Sana, Lumina, AuraFlow, HunyuanDiT, CogView and others."""

import diffusers
import transformers

from sweeps import pipeline_parts as parts
from sweeps.pipeline_family import family
from sweeps.pipeline_parts import WIDTH

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}
_UNBINNED = {"use_resolution_binning": False}  # the bins are of a quarter of a megapixel or more


@family(r"DiT", small_default=True, class_labels=[3])
def dit(name):
    transformer = diffusers.DiTTransformer2DModel(**_HEADS, out_channels=8, num_layers=1, sample_size=8)
    return {"transformer": transformer, "vae": parts.vae(), "scheduler": parts.ddim()}


@family(r"PixArt(Alpha|Sigma|SigmaPAG)", small_default=True, **_UNBINNED)
def pixart(name):
    transformer = diffusers.PixArtTransformer2DModel(
        **_HEADS, num_layers=2, sample_size=8, cross_attention_dim=16, caption_channels=WIDTH
    )
    scheduler = diffusers.DPMSolverMultistepScheduler()
    return {"transformer": transformer, "vae": parts.vae(), "scheduler": scheduler, **parts.t5()}


@family(r"Sana(PAG|ControlNet|Sprint)?", **_UNBINNED)
def sana(name):
    sizes = _HEADS | {
        "in_channels": 4,
        "out_channels": 4,
        "num_layers": 1,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 8,
        "cross_attention_dim": 16,
        "caption_channels": WIDTH,
        "sample_size": 16,
    }
    vae = diffusers.AutoencoderDC(
        latent_channels=4,
        attention_head_dim=2,
        encoder_block_out_channels=(8, 8, 8),
        decoder_block_out_channels=(8, 8, 8),
        encoder_layers_per_block=(1, 1, 1),
        decoder_layers_per_block=(1, 1, 1),
        encoder_qkv_multiscales=((), (), ()),
        decoder_qkv_multiscales=((), (), ()),
        decoder_in_shortcut=False,
    )
    scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    if "Sprint" in name:
        scheduler = diffusers.SCMScheduler()
    return {
        "transformer": diffusers.SanaTransformer2DModel(**sizes, guidance_embeds="Sprint" in name),
        "controlnet": diffusers.SanaControlNetModel(**sizes),
        "vae": vae,
        "scheduler": scheduler,
        "pag_applied_layers": "transformer_blocks.0",
        **parts.language_model(transformers.Gemma2Model),
    }


@family(r"SanaSprintImg2Img", **_UNBINNED, num_inference_steps=2)
def sana_sprint_edit(name):
    return sana(name)


@family(r"Lumina(Text2Img)?", small_default=True)
def lumina(name):
    transformer = diffusers.LuminaNextDiT2DModel(
        sample_size=8,
        hidden_size=32,
        num_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=16,
        cross_attention_dim=WIDTH,
    )
    text = parts.language_model(transformers.GemmaModel)
    return {"transformer": transformer, "vae": parts.vae(levels=4), "scheduler": parts.flow(), **text}


@family(r"Lumina2(Text2Img)?", small_default=True)
def lumina_2(name):
    transformer = diffusers.Lumina2Transformer2DModel(
        sample_size=8,
        in_channels=4,
        hidden_size=16,
        num_layers=1,
        num_refiner_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=16,
        axes_dim_rope=(4, 2, 2),
        cap_feat_dim=WIDTH,
    )
    vae = parts.vae(levels=4, shift_factor=0.1)
    text = parts.language_model(transformers.Gemma2Model)
    return {"transformer": transformer, "vae": vae, "scheduler": parts.flow(shift=6.0), **text}


@family(r"AuraFlow")
def aura_flow(name):
    transformer = diffusers.AuraFlowTransformer2DModel(
        **_HEADS,
        sample_size=8,
        num_mmdit_layers=1,
        num_single_dit_layers=1,
        joint_attention_dim=WIDTH,
        caption_projection_dim=16,
        pos_embed_max_size=256,
    )
    return {"transformer": transformer, "vae": parts.vae(), "scheduler": parts.flow(), **parts.umt5()}


@family(r"HunyuanDiT(ControlNet|PAG)?", small_default=True, **_UNBINNED)
def hunyuan_dit(name):
    sizes = _HEADS | {
        "sample_size": 8,
        "patch_size": 2,
        "in_channels": 4,
        "hidden_size": 16,
        "cross_attention_dim": WIDTH,
        "cross_attention_dim_t5": WIDTH,
        "pooled_projection_dim": 16,
    }
    return {
        "transformer": diffusers.HunyuanDiT2DModel(**sizes, num_layers=4),
        "controlnet": diffusers.HunyuanDiT2DControlNetModel(**sizes, transformer_num_layers=4),
        "vae": parts.vae(levels=4),
        "scheduler": diffusers.DDPMScheduler(**parts.BETAS, prediction_type="v_prediction", clip_sample=False),
        "text_encoder": transformers.BertModel(transformers.BertConfig(**parts.ENCODER, vocab_size=16)),
        "tokenizer": parts.word_tokenizer(77),
        **parts.t5(suffix="_2"),
    }


_COGVIEW = _HEADS | {
    "out_channels": 4,
    "num_layers": 1,
    "text_embed_dim": WIDTH,
    "time_embed_dim": 8,
    "condition_dim": 2,
    "pos_embed_max_size": 16,
    "sample_size": 8,
}


@family(r"CogView3Plus", small_default=True)
def cogview_3(name):
    transformer = diffusers.CogView3PlusTransformer2DModel(**_COGVIEW, in_channels=4)
    scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction")
    return {"transformer": transformer, "vae": parts.vae(), "scheduler": scheduler, **parts.t5()}


@family(r"CogView4(Control)?", small_default=True)
def cogview_4(name):
    transformer = diffusers.CogView4Transformer2DModel(**_COGVIEW, in_channels=8 if "Control" in name else 4)
    scheduler = parts.flow(use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75)
    text = parts.language_model(transformers.GlmModel)
    return {"transformer": transformer, "vae": parts.vae(shift_factor=0.0), "scheduler": scheduler, **text}


@family(r"PRX(Pixel)?", small_default=True, **_UNBINNED)
def prx(name):
    transformer = diffusers.PRXTransformer2DModel(
        in_channels=3 if "Pixel" in name else 4,
        context_in_dim=WIDTH,
        hidden_size=16,
        num_heads=2,
        depth=1,
        axes_dim=[4, 4],
    )
    text = parts.language_model(transformers.Qwen3Model) | {"tokenizer": parts.word_tokenizer(64)}
    vae = parts.vae(shift_factor=0.0)
    return {"transformer": transformer, "vae": vae, "scheduler": parts.flow(), "default_sample_size": 32, **text}
