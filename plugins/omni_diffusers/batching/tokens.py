"""Measures a denoiser call in tokens, which says how much of a device it fills.

Joining helps only while one call leaves the device partly idle, so a joined pass has a limit in tokens.
"""

import math
from collections.abc import Sequence

import torch
from torch import nn

from omni_diffusers.batching.arguments import tensors_in
from omni_diffusers.batching.denoiser_call import DenoiserCall

# Two pictures of a megapixel, at about 4,096 tokens each, are over this. One of them fills an H100 with a large model.
LOWEST_TOKEN_LIMIT = 6144
_HIGHEST_TOKEN_LIMIT = 32768
_FILLING_FLOPS = 5e13  # about a tenth of a second of an H100, against which the host's share of a pass is small

_LATENT_NAMES = ("hidden_states", "sample", "x")
# A model that has no patches, such as a UNet, does most of its work at half the latent's height and width, or less.
_DEFAULT_PATCH_SIZE = 2


def max_joined_tokens(denoiser: nn.Module, is_host: bool) -> int:
    """The default limit of a joined pass. It takes more tokens of a small model to fill an accelerator."""
    if is_host:
        return LOWEST_TOKEN_LIMIT
    return min(max(int(_FILLING_FLOPS / _flops_per_token(denoiser)), LOWEST_TOKEN_LIMIT), _HIGHEST_TOKEN_LIMIT)


def estimated_flops(call: DenoiserCall) -> int:
    """The arithmetic of a call, if each token met each weight once."""
    return _flops_per_token(call.module) * count_tokens(call)


def _flops_per_token(denoiser: nn.Module) -> int:
    return 2 * max(sum(weight.numel() for weight in denoiser.parameters()), 1)


def count_tokens(call: DenoiserCall) -> int:
    """The positions in the call's latents after patching, in all its rows together."""
    config = getattr(call.module, "config", None)
    latents = next((call.arguments[name] for name in _LATENT_NAMES if name in call.arguments), None)
    if latents is None:
        latents = tensors_in(call.arguments)[:1]
    return sum(_tokens_in(tensor, config) for tensor in tensors_in(latents))


def _tokens_in(latents: torch.Tensor, config: object) -> int:
    if latents.dim() <= 3:  # the pipeline has cut the patches, and the last dimension holds each one's values
        return math.prod(latents.shape[:-1])
    # The channels come second, except in videos that have their frames there, and in lists of single rows.
    channels = getattr(config, "in_channels", None)
    if channels is None or channels not in latents.shape[:3]:
        channels = latents.shape[1]
    return math.ceil(latents.numel() / (channels * _patch_volume(config)))


def _patch_volume(config: object) -> int:
    """How many latent positions make one token."""
    patch_size = getattr(config, "patch_size", None) or _DEFAULT_PATCH_SIZE
    if isinstance(patch_size, Sequence):
        return math.prod(patch_size)
    return patch_size**2 * (getattr(config, "patch_size_t", None) or 1)
