"""Tiny pipelines with random weights and real text encoders, beyond those that the conformance kit has."""

from functools import partial

import diffusers
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from omni_diffusers import tiny

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]


def config_of(model):
    """The arguments that a model of diffusers was built with."""
    return {name: value for name, value in model.config.items() if not name.startswith("_")}


def projecting_clip():
    config = tiny.clip_encoder().config
    config.projection_dim = 32
    return transformers.CLIPTextModelWithProjection(config)


def sdxl():
    base = tiny.stable_diffusion()
    unet = diffusers.UNet2DConditionModel.from_config(
        config_of(base.unet),
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )
    scheduler = diffusers.EulerDiscreteScheduler.from_config(base.scheduler.config)
    encoders = (base.text_encoder, projecting_clip(), base.tokenizer, base.tokenizer)
    return diffusers.StableDiffusionXLPipeline(base.vae, *encoders, unet, scheduler, add_watermarker=False)


def pix2pix():
    base = tiny.stable_diffusion()
    config = config_of(base.unet)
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
    clips = (projecting_clip(), tiny.clip_tokenizer(), projecting_clip(), tiny.clip_tokenizer())
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(
        transformer, scheduler, tiny.image_vae(shift_factor=0.1), *clips, None, None
    )


def kontext():
    return diffusers.FluxKontextPipeline(**tiny.flux().components)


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
        "vae": diffusers.AutoencoderKLQwenImage(**tiny.VIDEO_VAE_SIZES),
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
    parts = tiny.wan().components | {"transformer_2": None}
    return diffusers.WanPipeline(**parts, expand_timesteps=True)


def randomised(model):
    """A new ControlNet ends in layers of zeros, so its picture would change nothing."""
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.3)
    return model


def with_controlnets(build, kind, count=1):
    base = build()
    controlnets = [
        randomised(diffusers.ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=(4, 8)))
        for _ in range(count)
    ]
    return kind.from_pipe(base, controlnet=controlnets if count > 1 else controlnets[0])


def with_adapters(*channels):
    sizes = {"channels": [32], "num_res_blocks": 1, "downscale_factor": 4}
    adapters = [diffusers.T2IAdapter(in_channels=count, **sizes) for count in channels]
    adapter = diffusers.MultiAdapter(adapters) if len(adapters) > 1 else adapters[0]
    return diffusers.StableDiffusionAdapterPipeline.from_pipe(tiny.stable_diffusion(), adapter=adapter)


def sd3_controlnet(kind=diffusers.StableDiffusion3ControlNetPipeline, **options):
    base = sd3()
    config = config_of(base.transformer)
    controlnet = randomised(diffusers.SD3ControlNetModel.from_config(config | {"num_layers": 1} | options))
    return kind(**base.components, controlnet=controlnet)


def flux_controlnet():
    base = tiny.flux()
    config = config_of(base.transformer)
    del config["out_channels"]
    controlnet = randomised(diffusers.FluxControlNetModel(**config))
    return diffusers.FluxControlNetPipeline(**base.components, controlnet=controlnet)


def flux_control():
    base = tiny.flux()
    config = config_of(base.transformer)
    transformer = diffusers.FluxTransformer2DModel(**config | {"in_channels": 32, "out_channels": 16})
    return diffusers.FluxControlPipeline.from_pipe(base, transformer=transformer)


def t5():
    return transformers.T5EncoderModel(transformers.T5Config(**tiny.T5_SIZES))


def eightfold(kind, **options):
    """A VAE that scales by 8, which some pipelines take for granted."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return kind(block_out_channels=(4,) * 4, norm_num_groups=1, latent_channels=4, **blocks, **options)


def movq():
    return eightfold(diffusers.VQModel, num_vq_embeddings=8, vq_embed_dim=4)


def kandinsky3():
    unet = diffusers.Kandinsky3UNet(
        time_embedding_dim=4,
        groups=2,
        attention_head_dim=4,
        layers_per_block=2,
        block_out_channels=(32, 64),
        cross_attention_dim=4,
        encoder_hid_dim=32,
    )
    return diffusers.Kandinsky3Pipeline(tiny.t5_tokenizer(), t5(), unet, diffusers.DDPMScheduler(), movq())


def kandinsky22():
    """A prior and a decoder in one pipeline, each with a scheduler."""
    unet = diffusers.UNet2DConditionModel(
        out_channels=8,
        block_out_channels=(32,),
        layers_per_block=1,
        down_block_types=("SimpleCrossAttnDownBlock2D",),
        up_block_types=("SimpleCrossAttnUpBlock2D",),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        addition_embed_type="image",
        encoder_hid_dim=32,
        encoder_hid_dim_type="image_proj",
        cross_attention_dim=32,
    )
    prior = diffusers.PriorTransformer(num_attention_heads=2, attention_head_dim=8, embedding_dim=32, num_layers=1)
    torch.nn.init.ones_(prior.clip_std)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4, projection_dim=32)
    return diffusers.KandinskyV22CombinedPipeline(
        unet=unet,
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        movq=movq(),
        prior_prior=prior,
        prior_image_encoder=transformers.CLIPVisionModelWithProjection(vision),
        prior_text_encoder=projecting_clip(),
        prior_tokenizer=tiny.clip_tokenizer(),
        prior_scheduler=diffusers.UnCLIPScheduler(prediction_type="sample"),
        prior_image_processor=transformers.CLIPImageProcessorPil(),
    )


def pixart():
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16}
    transformer = diffusers.PixArtTransformer2DModel(sample_size=32, num_layers=1, caption_channels=32, **heads)
    vae = eightfold(diffusers.AutoencoderKL)
    return diffusers.PixArtSigmaPipeline(tiny.t5_tokenizer(), t5(), vae, transformer, diffusers.DDIMScheduler())


def hunyuan():
    transformer = diffusers.HunyuanDiT2DModel(
        sample_size=16,
        patch_size=2,
        in_channels=4,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=8,
        hidden_size=16,
        cross_attention_dim=32,
        cross_attention_dim_t5=32,
        pooled_projection_dim=16,
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat"]
    return diffusers.HunyuanDiTPipeline(
        vae=eightfold(diffusers.AutoencoderKL),
        text_encoder=transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)),
        tokenizer=transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}),
        transformer=transformer,
        scheduler=diffusers.DDPMScheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        text_encoder_2=t5(),
        tokenizer_2=tiny.t5_tokenizer(),
    )


BUILDERS = {
    "ddpm": tiny.ddpm,
    "sd": tiny.stable_diffusion,
    "pix2pix": pix2pix,
    "sdxl": sdxl,
    "sd3": sd3,
    "flux": tiny.flux,
    "kontext": kontext,
    "qwen": qwen,
    "qwen_edit": partial(qwen, edits=True),
    "wan": tiny.wan,
    "wan_i2v": partial(tiny.wan, diffusers.WanImageToVideoPipeline, in_channels=12),
    "wan_ti2v": wan_ti2v,
    "sd_controlnet": partial(with_controlnets, tiny.stable_diffusion, diffusers.StableDiffusionControlNetPipeline),
    "sd_controlnets": partial(with_controlnets, tiny.stable_diffusion, diffusers.StableDiffusionControlNetPipeline, 2),
    "sdxl_controlnet": partial(with_controlnets, sdxl, diffusers.StableDiffusionXLControlNetPipeline),
    "sd_sketch_adapter": partial(with_adapters, 1),
    "sd_adapters": partial(with_adapters, 3, 3),
    "sd3_controlnet": sd3_controlnet,
    "sd3_inpainting_controlnet": partial(
        sd3_controlnet, diffusers.StableDiffusion3ControlNetInpaintingPipeline, extra_conditioning_channels=1
    ),
    "flux_controlnet": flux_controlnet,
    "flux_control": flux_control,
    "kandinsky3": kandinsky3,
    "kandinsky22": kandinsky22,
    "pixart": pixart,
    "hunyuan": hunyuan,
}


def save_lora(pipeline, path, seed, components=("unet", "transformer", "text_encoder")):
    """Random updates of rank 2 to the attention's values, in diffusers' format."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for prefix in sorted(set(components) & set(pipeline._lora_loadable_modules) & set(pipeline.components)):
        for name, layer in pipeline.components[prefix].named_modules():
            if name.endswith(("to_v", "v_proj")):
                for part, shape in {"A": (2, layer.in_features), "B": (layer.out_features, 2)}.items():
                    weights[f"{prefix}.{name}.lora_{part}.weight"] = torch.randn(shape, generator=generator)
    save_file(dict(sorted(weights.items())), path)
    return str(path)
