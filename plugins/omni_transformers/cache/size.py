"""Decides how many tokens the KV cache holds."""

from bisect import bisect_right
from collections.abc import Callable, Mapping

from transformers import PreTrainedConfig

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import current_ranks, format_bytes
from omni_transformers.cache.kv_cache import CacheSize
from omni_transformers.cache.state_cache import SLOTS_PER_SEQUENCE, SPARE_SLOTS
from omni_transformers.limits import DEFAULT_MAX_MODEL_LEN, DETERMINISTIC_CHUNK, chat_batch_limits, context_length
from omni_transformers.settings import TextSettings

_SHORTEST_SEQUENCE = 2  # one token of a prompt, and one of its reply
# The host gives memory only as it is first touched, and other programs need it. So idle prompts may not fill it all.
_IDLE_HOST_SHARE = 1 / 8
_TYPICAL_TOKENS = 2048  # of a sequence; this divides the memory between pages and recurrent states
_SAVED_STATES = 32  # beyond one for each running sequence


def cache_memory_bytes(spec: RunnerSpec, run_largest_step: Callable[[], object]) -> int:
    """Return the memory that the cache may take. `run_largest_step` is called if its activations must be measured."""
    return min(current_ranks().exchange("the cache's size", _own_memory_bytes(spec, run_largest_step)))


def _own_memory_bytes(spec: RunnerSpec, run_largest_step: Callable[[], object]) -> int:
    text_settings = spec.settings.section(TextSettings)
    if text_settings.kv_cache_memory_bytes:
        return text_settings.kv_cache_memory_bytes
    if text_settings.gpu_memory_utilization:
        return _unused_share(spec, text_settings.gpu_memory_utilization, run_largest_step)
    num_workers = spec.layout.num_workers if spec.platform.is_host else 1
    return spec.platform.memory(spec.device_index).free // (2 * num_workers)


def cache_size(
    spec: RunnerSpec,
    config: PreTrainedConfig,
    memory_bytes: int,
    token_bytes: Mapping[int | None, int],
    page_size: int = 1,
    slot_bytes: int = 0,
) -> CacheSize:
    """Return the most that fits in the memory, but no more than the running jobs could use.

    `token_bytes` has the size of a token over all the layers that look equally far back, by that distance.
    `slot_bytes` is the size of one sequence's recurrent states.
    """
    text_settings = spec.settings.section(TextSettings)
    limits = chat_batch_limits(spec.platform, spec.settings)
    max_running_jobs = limits.max_num_seqs * spec.stage[1]  # a pipeline has a batch in each stage
    max_step_tokens = max(limits.max_num_batched_tokens, DETERMINISTIC_CHUNK)
    context = context_length(config, spec.settings) or DEFAULT_MAX_MODEL_LEN

    setting = "gpu_memory_utilization" if text_settings.gpu_memory_utilization else "kv_cache_memory_bytes"
    num_slots = 0
    if slot_bytes:
        page_bytes = min(context, _TYPICAL_TOKENS) * sum(token_bytes.values())
        num_slots = _state_slots(memory_bytes, slot_bytes, page_bytes, max_running_jobs)
    state_bytes = (num_slots + SPARE_SLOTS) * slot_bytes
    if state_bytes > memory_bytes:
        raise SetupError(
            f"the cache has {format_bytes(memory_bytes)}, and the recurrent states of one sequence need "
            f"{format_bytes(state_bytes)}; raise {setting}"
        )

    def pool_tokens(num_tokens: int) -> dict[int | None, int]:
        sizes = dict.fromkeys(token_bytes, num_tokens)
        for keys_before in token_bytes:
            if keys_before is not None:  # a job holds its window, the pages at its two ends, and a chunk of its prompt
                needed = max_running_jobs * (keys_before + 2 * page_size) + max_step_tokens * spec.stage[1]
                sizes[keys_before] = min(num_tokens, needed)
        return sizes

    def bytes_for(num_tokens: int) -> int:
        sizes = pool_tokens(num_tokens)
        return state_bytes + sum(size * token_bytes[keys_before] for keys_before, size in sizes.items())

    most_useful = (context + -context % page_size) * max_running_jobs
    num_tokens = bisect_right(range(1, most_useful + 1), memory_bytes, key=bytes_for)
    if spec.cache_tokens:  # the worker has been restarted, and requests were admitted for this size
        num_tokens = spec.cache_tokens
    elif num_tokens < (text_settings.max_model_len or _SHORTEST_SEQUENCE):
        raise SetupError(
            f"the KV cache holds {num_tokens} tokens of {sum(token_bytes.values())} bytes, which is less than one "
            f"sequence; raise {setting} or lower max_model_len"
        )

    idle_share = 1.0
    if spec.platform.is_host and not text_settings.kv_cache_memory_bytes:
        idle_share = min(memory_bytes * _IDLE_HOST_SHARE / bytes_for(num_tokens), 1)
    return CacheSize(num_tokens, pool_tokens(num_tokens), idle_share, num_slots)


def _state_slots(memory_bytes: int, slot_bytes: int, page_bytes: int, max_sequences: int) -> int:
    """The slots of as many sequences as fit, if each also has `page_bytes` of pages. It is enough for one at least."""
    num_sequences = (memory_bytes - SPARE_SLOTS * slot_bytes) / (SLOTS_PER_SEQUENCE * slot_bytes + page_bytes)
    most_useful = (SLOTS_PER_SEQUENCE + 1) * max_sequences + _SAVED_STATES
    return max(min(int(num_sequences * SLOTS_PER_SEQUENCE), most_useful), SLOTS_PER_SEQUENCE)


def _unused_share(spec: RunnerSpec, utilization: float, run_largest_step: Callable[[], object]) -> int:
    """What is left of a share of the device, after all that is on it now and the activations of the largest step."""
    platform = spec.platform
    try:
        activation_bytes = platform.peak_memory(spec.device_index, run_largest_step)
    except SetupError as error:
        raise SetupError(f"gpu_memory_utilization cannot be used, as {error}; set kv_cache_memory_bytes") from None
    platform.empty_cache()
    memory = platform.memory(spec.device_index)
    used_bytes = memory.total - memory.free
    allowed_bytes = int(memory.total * utilization)
    if used_bytes + activation_bytes >= allowed_bytes:
        raise SetupError(
            f"gpu_memory_utilization={utilization} allows {format_bytes(allowed_bytes)}, of which "
            f"{format_bytes(used_bytes)} is in use and a step needs {format_bytes(activation_bytes)}, so nothing is "
            "left for the KV cache; raise it, or lower max_num_batched_tokens"
        )
    return allowed_bytes - used_bytes - activation_bytes
