"""Faults in the parts that a deployment adds to a model. They were written after parity's checks of those parts.

Each begins once the model has loaded, as a fault that the start-up trials miss would.
"""

import hashlib
from contextlib import contextmanager
from unittest import mock

import numpy as np

import omni_core as oc
from omni_core.sdk import PageBuffers, QuantizedWeight
from omni_transformers.adapters.layers import Adapters
from omni_transformers.cache.block_tables import BlockTables
from omni_transformers.cache.state_cache import StateCache
from omni_transformers.chat.sequence import TokenSequence
from omni_transformers.decoding.graphs import StepGraphs
from omni_transformers.decoding.step_buffers import StepBuffers
from omni_transformers.recurrent import portable
from omni_transformers.sampling import distribution, selection
from omni_transformers.sampling.graph_sampler import GraphSampler
from omni_transformers.sampling.penalties import Penalties
from parity_trials import Trial, int8, with_adapter


def after_loading(owner, name, replace):
    """`replace` gets the right function, and then the call's arguments."""

    class Switch(oc.Probe):
        is_on = False

        def attach(self, modules):
            self.is_on = True

        def needs_every_pass(self):
            return False

        def needs_every_token(self):
            return False

    @contextmanager
    def plant(model):
        own, switch = getattr(owner, name), Switch()

        def faulty(*args, **kwargs):
            return replace(own, *args, **kwargs) if switch.is_on else own(*args, **kwargs)

        with mock.patch.object(owner, name, faulty):
            yield model, {"probes": [switch]}

    return plant


def counts_saturate(own, scores, counts, *rest):
    return own(scores, counts.clamp_max(1), *rest)


def prompt_is_not_counted(own, *arguments):
    values = own(*arguments)
    counts = values[: len(values) // 2]
    counts[:] = np.floor(counts)
    return values


def temperature_twice(own, scores, batch):
    return own(scores / batch.floats.temperature, batch)


def positions_stop(own, buffers, step, incoming):
    columns = step.columns.copy()
    columns[1] = columns[1].clip(max=63)
    return own(buffers, step._replace(columns=columns), incoming)


def last_key_is_missed(own, buffers, lengths, pages):
    return own(buffers, [length - (length % 16 == 0) for length in lengths], pages)


def rows_mix(own, graphs, *arguments):
    rows = own(graphs, *arguments)
    return rows * 0.98 + rows.mean(0) * 0.02


def keys_of(part, is_chained):
    def page_keys(own, sequence, num_pages, page_size):
        keys = []
        for start in range(0, num_pages * page_size, page_size):
            earlier = keys[-1] if keys and is_chained else sequence._first_key
            keys.append(
                hashlib.sha256(earlier + repr(part(sequence.tokens[start : start + page_size])).encode()).digest()
            )
        return keys

    return page_keys


def chunk_misses_a_key(own, tables, spans):
    pasts = own(tables, spans)
    lengths = [
        length - (span.start > 0 and span.num_tokens > 1) for span, length in zip(spans, pasts.key_lengths, strict=True)
    ]
    return pasts._replace(key_lengths=lengths)


def first_slot_of_a_page_is_skipped(own, tables, *arguments):
    return [slot + (slot % 16 == 0) for slot in own(tables, *arguments)]


def saved_state_is_lost(own, states, spans, *rest):
    columns = own(states, spans, *rest)
    if len(spans) == 1 and spans[0].num_tokens > 1:
        columns[0] = states.padding[0]
    return columns


def neighbours_state(own, states, spans, *rest):
    columns = own(states, spans, *rest)
    if all(span.num_tokens == 1 for span in spans):
        columns[0] = np.roll(columns[0], 1)
    return columns


def state_fades(own, state, *inputs):
    return own(state * 0.9, *inputs)


def first_rows_adapter(own, adapters, loras):
    return own(adapters, [loras[0]] * len(loras))


def key_without_adapter(own, sequence, prompt, cache_salt, pictures=None, loras=()):
    own(sequence, prompt, cache_salt, pictures)
    sequence.loras = loras


def scale_is_one(own, adapters, loras):
    return own(adapters, [[oc.Lora(name=lora.name) for lora in each] for each in loras])


def last_outputs_unscaled(own, weight, x, bias):
    result = own(weight, x, bias)
    result[..., -4:] *= 1 if x.is_cpu else 1.1
    return result


def wrong_for_a_few_rows(own, weight, x, bias):
    return own(weight, x, bias) * (1.02 if 1 < x.numel() // x.shape[-1] <= 4 and not x.is_cpu else 1)


def int8_eagerly(model):
    return {**int8(model), "enforce_eager": True}


def fault(name, owner, attribute, replace, model="llama", **fields):
    return Trial(name, model, after_loading(owner, attribute, replace), kind="kernel", **fields)


_REPEATING = {"logit_bias": {7: 12}, "frequency_penalty": 2}
_SAMPLER = {"part": "sampler"}
_ADAPTED = {"shared": with_adapter, "request": {"lora": "a"}}
TRIALS = [
    fault(
        "a frequency penalty that counts to one",
        distribution,
        "apply_offsets",
        counts_saturate,
        request=_REPEATING,
        **_SAMPLER,
    ),
    fault(
        "a repetition penalty that forgets the prompt",
        Penalties,
        "_slot_values",
        prompt_is_not_counted,
        request={"repetition_penalty": 1.8},
        **_SAMPLER,
    ),
    fault(
        "the temperature applied twice",
        selection,
        "filtered_probs",
        temperature_twice,
        request={"temperature": 0.7},
        candidate="sim/bfloat16",
        **_SAMPLER,
    ),
    fault(
        "top_p that cuts too early",
        distribution,
        "_top_p_threshold",
        lambda own, probs, order, top_p: own(probs, order, top_p * 0.7),
        request={"temperature": 1, "top_p": 0.9},
        **_SAMPLER,
    ),
    fault("positions that stop at 63 in a graph", StepBuffers, "load", positions_stop, part="graphs"),
    fault("a graph that misses a full page's last key", PageBuffers, "update", last_key_is_missed, part="graphs"),
    fault("a step ahead that gets a stale token", GraphSampler, "keep_tokens", lambda *arguments: None, part="graphs"),
    fault("rows of a graph that mix", StepGraphs, "_run", rows_mix, part="batch"),
    fault("page keys that are not chained", TokenSequence, "page_keys", keys_of(list, False), part="cache"),
    fault(
        "page keys of half the tokens",
        TokenSequence,
        "page_keys",
        keys_of(lambda page: page[:8], True),
        candidate="cpu/float32",
        part="cache",
    ),
    fault("a later chunk that misses a key", BlockTables, "pasts", chunk_misses_a_key, part="cache"),
    fault(
        "a page's first slot skipped in decoding",
        BlockTables,
        "reserve_tokens",
        first_slot_of_a_page_is_skipped,
        part="graphs",
    ),
    fault("a saved state that is not restored", StateCache, "reserve", saved_state_is_lost, "hybrid", part="cache"),
    fault(
        "a neighbour's state", StateCache, "reserve", neighbours_state, "hybrid", candidate="sim/bfloat16", part="batch"
    ),
    fault("a state that fades at each call", portable, "_recur_by_tokens", state_fades, "hybrid", where="linear_attn"),
    fault("the first row's adapter for all", Adapters, "columns_of", first_rows_adapter, part="batch", **_ADAPTED),
    fault("a cache key without the adapter", TokenSequence, "__init__", key_without_adapter, part="cache", **_ADAPTED),
    fault(
        "an adapter's scale ignored",
        Adapters,
        "columns_of",
        scale_is_one,
        shared=with_adapter,
        request={"lora": {"name": "a", "scale": 0.5}},
        where="k_proj",
    ),
    fault(
        "a quantised kernel's last outputs", QuantizedWeight, "linear", last_outputs_unscaled, shared=int8, op="linear"
    ),
    fault(
        "a quantised kernel that is wrong for a few rows",
        QuantizedWeight,
        "linear",
        wrong_for_a_few_rows,
        shared=int8_eagerly,
        part="batch",
    ),
]
