"""Decides how many tokens the KV cache holds."""

from transformers import PreTrainedConfig

from omni_core import RunnerSpec, SetupError
from omni_transformers.limits import DEFAULT_MAX_NUM_CHATS, context_length
from omni_transformers.settings import TextSettings

_SHORTEST_SEQUENCE = 2  # one token of a prompt, and one of its reply


def cache_size(spec: RunnerSpec, config: PreTrainedConfig, bytes_per_token: int) -> int:
    """Return the number of tokens that fit in the cache's memory, but no more than the running jobs could use."""
    if spec.cache_tokens:  # the worker has been restarted, and requests were admitted for this size
        return spec.cache_tokens

    text_settings = spec.settings.section(TextSettings)
    memory_bytes = text_settings.kv_cache_memory_bytes or _default_memory_bytes(spec)
    num_tokens = memory_bytes // bytes_per_token
    if num_tokens < (text_settings.max_model_len or _SHORTEST_SEQUENCE):
        raise SetupError(
            f"the KV cache holds {num_tokens} tokens of {bytes_per_token} bytes, which is less than one sequence; "
            "raise kv_cache_memory_bytes or lower max_model_len"
        )

    context = context_length(config, spec.settings)
    if not context:
        return num_tokens
    num_stages = spec.stage[1]  # a pipeline has a batch in each stage
    max_running_jobs = (spec.settings.max_num_seqs or DEFAULT_MAX_NUM_CHATS) * num_stages
    return min(num_tokens, context * max_running_jobs)


def _default_memory_bytes(spec: RunnerSpec) -> int:
    """Return half of the device's free memory, divided among the workers that share the device."""
    num_workers = 1
    if spec.platform.is_host:
        num_workers = spec.settings.data_parallel_size * spec.stage[1]
    return spec.platform.memory(spec.device_index).free // (2 * num_workers)
