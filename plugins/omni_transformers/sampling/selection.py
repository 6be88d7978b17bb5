"""Picks a token for each row of scores, with no wait for the device.

From the same noise, it picks what transformers' `generate` does. That is the token whose probability divided by its
exponential noise is highest. With this method, rounding changes the choice only at a near-tie. One draw against the
running sum of the probabilities would pick another token whenever it fell among the unlikely ones.
"""

from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core.sdk import PortableNoise
from omni_transformers.sampling.columns import SamplingBatch
from omni_transformers.sampling.distribution import filtered_probs
from omni_transformers.sampling.state import METHODS

_BLOCK = PortableNoise.tokens_per_block
_LEAST_NOISE = torch.finfo(torch.float32).tiny


def pick_tokens(scores: Tensor, batch: SamplingBatch) -> Tensor:
    """Return a token for each row. Each method that the batch uses runs on all rows, and a row keeps its own."""
    methods = [method for method in METHODS if method in batch.features]
    probs = scores if methods == ["greedy"] else filtered_probs(scores, batch)
    tokens = None
    for method in methods:
        if method == "greedy":
            picked = argmax(scores)
        elif method == "by token":
            assert batch.token_noise is not None
            noise = batch.token_noise
            if len(methods) > 1:
                noise = noise.index_select(0, batch.ints.noise_row[:, 0])
            picked = argmax(probs / noise.clamp_min(_LEAST_NOISE))
        else:
            picked = _pick_by_block(probs, batch)
        if tokens is not None:
            picked = torch.where(batch.ints.method[:, 0] == METHODS.index(method), picked, tokens)
        tokens = picked
    assert tokens is not None
    return tokens


def block_noise(batch: SamplingBatch, num_logits: int) -> Tensor:
    """The portable stream's noise for each row: a value for each block, and then one for each token of a block."""
    keys = torch.cat([batch.ints.first_key, batch.ints.second_key], dim=1)
    return -PortableNoise.uniform_rows(keys, ceil(num_logits / _BLOCK) + _BLOCK).log()


def _pick_by_block(probs: Tensor, batch: SamplingBatch) -> Tensor:
    """Pick a block of the vocabulary, and then one of its tokens. The distribution is the same, from far less noise."""
    noise = block_noise(batch, probs.shape[1]) if batch.block_noise is None else batch.block_noise
    blocks = _in_blocks(probs, padding=0)
    noise_of_blocks, noise_of_tokens = noise.clamp_min(_LEAST_NOISE).split([blocks.shape[1], _BLOCK], dim=1)
    block = (blocks.sum(-1) / noise_of_blocks).argmax(-1)
    return block * _BLOCK + (_block_of(blocks, block) / noise_of_tokens).argmax(-1)


def argmax(values: Tensor) -> Tensor:
    """The index of each row's first maximum. On a CPU torch's own is slow for long rows, whereas its `amax` is fast."""
    if not values.is_cpu or values.shape[1] < 4 * _BLOCK:
        return values.argmax(-1)
    blocks = _in_blocks(values, padding=-torch.inf)
    block = blocks.amax(-1).argmax(-1)
    return block * _BLOCK + _block_of(blocks, block).argmax(-1)


def _in_blocks(values: Tensor, padding: float) -> Tensor:
    """Go from [rows, tokens] to [rows, blocks, tokens of a block]."""
    num_missing = -values.shape[1] % _BLOCK
    if num_missing:
        values = F.pad(values, (0, num_missing), value=padding)
    return values.unflatten(1, (-1, _BLOCK))


def _block_of(blocks: Tensor, block: Tensor) -> Tensor:
    """Take one block from each row."""
    return blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
