"""Renames the weights of the tiny Stable Diffusion to the keys of the original release, as one file has them."""

import re

_RESNET = r"(resnets\.\d)"
_UNET_RULES = [
    (r"^time_embedding\.linear_1", "time_embed.0"),
    (r"^time_embedding\.linear_2", "time_embed.2"),
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (rf"{_RESNET}\.norm1", r"\1.in_layers.0"),
    (rf"{_RESNET}\.conv1", r"\1.in_layers.2"),
    (rf"{_RESNET}\.norm2", r"\1.out_layers.0"),
    (rf"{_RESNET}\.conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    ("down_blocks.0.resnets.0", "input_blocks.1.0"),
    ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    ("down_blocks.1.resnets.0", "input_blocks.3.0"),
    ("down_blocks.1.attentions.0", "input_blocks.3.1"),
    ("mid_block.resnets.0", "middle_block.0"),
    ("mid_block.attentions.0", "middle_block.1"),
    ("mid_block.resnets.1", "middle_block.2"),
    (r"up_blocks.0.resnets.(\d)", r"output_blocks.\1.0"),
    (r"up_blocks.0.attentions.(\d)", r"output_blocks.\1.1"),
    ("up_blocks.0.upsamplers.0", "output_blocks.1.2"),
    ("up_blocks.1.resnets.0", "output_blocks.2.0"),
    ("up_blocks.1.resnets.1", "output_blocks.3.0"),
]
_VAE_RULES = [
    ("conv_norm_out", "norm_out"),
    ("conv_shortcut", "nin_shortcut"),
    ("mid_block.resnets.0", "mid.block_1"),
    ("mid_block.resnets.1", "mid.block_2"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("group_norm", "norm"),
    (r"to_([qkv])", r"\1"),
    ("to_out.0", "proj_out"),
    ("down_blocks", "down"),
    ("up_blocks.0", "up.1"),
    ("up_blocks.1", "up.0"),
    ("resnets", "block"),
    (r"(down|up)samplers.0", r"\1sample"),
]
PREFIXES = {
    "unet": "model.diffusion_model.",
    "vae": "first_stage_model.",
    "text_encoder": "cond_stage_model.transformer.text_model.",
}


def original_weights(pipeline, components=tuple(PREFIXES)):
    """The weights of these components, by their original keys."""
    weights = {}
    for component in components:
        for key, tensor in pipeline.components[component].state_dict().items():
            for pattern, replacement in {"unet": _UNET_RULES, "vae": _VAE_RULES}.get(component, ()):
                key = re.sub(pattern, replacement, key)
            if "mid.attn_1" in key and tensor.dim() == 2:  # the original's are convolutions
                tensor = tensor[:, :, None, None]
            weights[PREFIXES[component] + key] = tensor.contiguous()
    return weights
