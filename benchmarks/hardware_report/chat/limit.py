"""The memory's limit: the time in which a device can read, once, all that a decoding step needs."""

import statistics
import time
from dataclasses import dataclass

import torch
import transformers

from omni_core import Platform

_COPIES = 10  # between two synchronisations, so that launching and waiting count for little
_ROUNDS = 5


@dataclass(frozen=True)
class ModelBytes:
    """The sizes of a language model's weights and KV cache."""

    weights: int
    step_weights: int  # without the input embedding, of which a step reads only a row for each chat
    cached_token: int

    @classmethod
    def of(cls, config: transformers.LlamaConfig, dtype: str) -> "ModelBytes":
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        item_bytes = getattr(torch, dtype).itemsize
        weights = model.num_parameters() * item_bytes
        embedding = model.get_input_embeddings().weight.numel() * item_bytes
        cached_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * item_bytes
        return cls(weights, weights - embedding, cached_token)

    def read_by_step(self, num_chats: int, context: float) -> float:
        """The bytes that one decoding step must read, if each chat has `context` tokens in the cache."""
        return self.step_weights + num_chats * context * self.cached_token


def measure_bandwidth(platform: Platform, index: int, num_bytes: int) -> float:
    """Copy a buffer within a device, and return the bytes that are read plus those that are written, in a second."""
    source = torch.ones(num_bytes // 4, dtype=torch.float32, device=platform.device(index))
    target = source.clone()
    times = []
    for _ in range(_ROUNDS):
        platform.synchronize(index)
        started = time.perf_counter()
        for _ in range(_COPIES):
            target.copy_(source)
        platform.synchronize(index)
        times.append(time.perf_counter() - started)
    return 2 * num_bytes * _COPIES / statistics.median(times)
