"""Further faults in the parts that a deployment adds. They were written after those of `deployed` had been mended."""

from unittest import mock

import numpy as np

import omni_core as oc
from omni_core.sdk import PageBuffers, QuantizedWeight
from omni_transformers.adapters.layers import Adapters
from omni_transformers.cache.block_tables import BlockTables
from omni_transformers.cache.kv_cache import KvCache
from omni_transformers.cache.state_cache import StateCache
from omni_transformers.chat.sequence import TokenSequence
from omni_transformers.decoding.packed_decoder import PackedDecoder
from omni_transformers.decoding.step_buffers import StepBuffers
from omni_transformers.recurrent import portable
from omni_transformers.sampling import distribution
from omni_transformers.sampling.batch_sampler import BatchSampler
from omni_transformers.sampling.graph_sampler import GraphSampler
from omni_transformers.sampling.noise import SamplingNoise
from parity_trials import int8, with_adapter
from parity_trials.deployed import fault, keys_of


def top_k_is_halved(own, scores, highest, top_k):
    return own(scores, highest, top_k // 2)


def bias_is_lost(own, scores, counts, biases, batch):
    return own(scores, counts, biases * 0, batch)


def noise_is_used_again(own, noise):
    noise._probed = None


def first_rows_settings_for_all(own, sampler, rows, features):
    floats, ints = own(sampler, rows, features)
    floats[:] = floats[:, :1]
    return floats, ints


def graph_keeps_a_temperature(own, sampler, *arguments):
    own(sampler, *arguments)
    sampler._floats.host[0] = 1.5


def graph_sees_two_pages(own, buffers, lengths, pages):
    return own(buffers, [min(length, 64) for length in lengths], pages)


def graph_has_no_adapters(own, buffers, step, incoming):
    columns = step.columns.copy()
    columns[-1] = 0
    return own(buffers, step._replace(columns=columns), incoming)


def longest_length_for_all(own, buffers, lengths, pages):
    return own(buffers, [min(max(lengths), 16 * len(each)) for each in pages], pages)


def keys_pass_through_float8(own, cache, number, slots, key, value):
    return own(cache, number, slots, (key * 4).round() / 4, value)


def a_found_page_is_used_twice(own, tables, spans):
    pasts = own(tables, spans)
    shared = [np.where(tables.pool.num_users[pages] > 1, pages[0], pages) for pages in pasts.pages]
    is_resumed = any(span.start >= 32 and span.num_tokens > 1 for span in spans)
    return pasts._replace(pages=[np.r_[each[0], each[0], each[2:]] for each in shared]) if is_resumed else pasts


def skipped_positions_restart(own, decoder, columns, *rest, **options):
    ids, positions, *others = columns
    return own(decoder, [ids, positions - positions[0] * (len(ids) > 4), *others], *rest, **options)


def last_state_is_saved(own, states, span, keys, unit):
    slots = states._holdings[span.ticket].slots
    with mock.patch.dict(slots, dict.fromkeys(slots, slots[span.end])):
        return own(states, span, keys, unit)


def convolution_forgets(own, weight, state, x):
    return own(weight, state * 0, x)


def state_in_few_bits(own, state, *inputs):
    output, after = own(state, *inputs)
    return output, after.bfloat16().float()


def adapter_only_in_prefill(own, decoder, spans):
    return own(decoder, spans) * np.array([span.start == 0 for span in spans])


def scales_are_shared(own, adapters, loras):
    share = sum(map(bool, loras)) / max(len(loras), 1)
    return own(adapters, [[oc.Lora(name=lora.name, scale=lora.scale * share) for lora in each] for each in loras])


def scales_too_large(own, weight, codes, scales):
    return own(weight, codes, scales if codes.is_cpu else scales * 1.01)


def negative_codes_clip(own, weight, codes, scales):
    values = own(weight, codes, scales)
    return values if codes.is_cpu else values.maximum(values.amin(-1, keepdim=True) * 0.8)


_HALF = {"candidate": "sim/bfloat16"}
_SAMPLED = {"temperature": 0.7}
_ADAPTED = {"shared": with_adapter, "request": {"lora": "a"}}
TRIALS = [
    fault(
        "top_k halved",
        distribution,
        "_keep_top_k",
        top_k_is_halved,
        request={"temperature": 2, "top_k": 6},
        part="sampler",
    ),
    fault(
        "a bias that is lost",
        distribution,
        "apply_offsets",
        bias_is_lost,
        request={"logit_bias": {7: 6}},
        part="sampler",
        **_HALF,
    ),
    fault("noise that is used again", SamplingNoise, "consume", noise_is_used_again, request=_SAMPLED),
    fault(
        "the first row's settings for all",
        BatchSampler,
        "describe",
        first_rows_settings_for_all,
        request=_SAMPLED,
        part="batch",
    ),
    fault(
        "a graph that keeps a temperature",
        GraphSampler,
        "load",
        graph_keeps_a_temperature,
        request=_SAMPLED,
        part="graphs",
    ),
    fault("a graph that sees 64 keys", PageBuffers, "update", graph_sees_two_pages, part="graphs", **_HALF),
    fault("a graph without the adapters", StepBuffers, "load", graph_has_no_adapters, part="graphs", **_ADAPTED),
    fault("one length for a graph's rows", PageBuffers, "update", longest_length_for_all, part="batch"),
    fault("keys that are stored coarsely", KvCache, "write", keys_pass_through_float8, where="layers.0.self_attn"),
    fault(
        "page keys that ignore the order",
        TokenSequence,
        "page_keys",
        keys_of(lambda page: sum(page) // 4, True),
        part="cache",
    ),
    fault("a found page that is used twice", BlockTables, "pasts", a_found_page_is_used_twice, part="cache", **_HALF),
    fault("positions that restart after a skip", PackedDecoder, "_run_pass", skipped_positions_restart, part="cache"),
    fault("a state saved under an earlier key", StateCache, "publish", last_state_is_saved, "hybrid", part="cache"),
    fault(
        "a convolution that forgets", portable, "_convolve", convolution_forgets, "hybrid", where="linear_attn", **_HALF
    ),
    fault("a state in bfloat16", portable, "_recur_by_tokens", state_in_few_bits, "hybrid", where="linear_attn"),
    fault(
        "an adapter only in prefill",
        PackedDecoder,
        "_adapter_columns",
        adapter_only_in_prefill,
        where="k_proj",
        **_ADAPTED,
    ),
    fault("an adapter's scale shared out", Adapters, "columns_of", scales_are_shared, part="batch", **_ADAPTED),
    fault(
        "a negative scale that loses its sign",
        Adapters,
        "columns_of",
        lambda own, adapters, loras: own(
            adapters, [[oc.Lora(name=lora.name, scale=abs(lora.scale)) for lora in each] for each in loras]
        ),
        shared=with_adapter,
        request={"lora": {"name": "a", "scale": -1}},
        where="k_proj",
        **_HALF,
    ),
    fault(
        "quantised scales that are 1% off",
        QuantizedWeight,
        "expand_codes",
        scales_too_large,
        shared=int8,
        op="embedding",
    ),
    fault(
        "negative codes that clip", QuantizedWeight, "expand_codes", negative_codes_clip, shared=int8, op="embedding"
    ),
]
TRIALS[2].kind = "noise"
