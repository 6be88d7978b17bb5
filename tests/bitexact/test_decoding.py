"""The fast ways of decoding under `bit_exact` are really used, and have the definition's bits."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from omni_bitexact.arithmetic.kernel_choice import PLAIN_HOST
from omni_bitexact.mode import exact_arithmetic
from omni_core import AttentionBatch, AttentionLayer, AttentionWindow, Omni
from omni_cpu.kernels.exact_attention import ExactAttention
from omni_transformers.attention.platform_ops import reference_arguments, reference_attention
from omni_transformers.decoding.graphs import StepGraphs
from omni_transformers.tiny import save_language_model
from support.helpers import stepped_down
from support.paged import WINDOWED

REQUESTS = [{"prompt": "a b " * count, "max_tokens": 4 * count} for count in (1, 2, 3)]
FIELDS = {"ignore_eos": True, "logprobs": 1, "seed": 0}


def digests(folder, **settings):
    with Omni(folder, platform="cpu", bit_exact=True, **settings) as omni:
        return [result.digest for result in omni.chat(REQUESTS, **FIELDS)]


@pytest.mark.parametrize(
    ("kind", "changes", "dtype"),
    [("llama", {}, torch.float16), ("gpt2", {"head_dim": None}, torch.bfloat16), ("mistral", WINDOWED, torch.float32)],
)
def test_a_replayed_step_has_the_portable_bits(kind, changes, dtype, tmp_path, caplog, monkeypatch):
    folder = save_language_model(kind, tmp_path, **changes)
    AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
    expected = digests(folder, tuned=False)
    caplog.clear()
    replays = []
    run = StepGraphs.forward
    monkeypatch.setattr(StepGraphs, "forward", lambda *arguments: replays.append(1) or run(*arguments))
    assert digests(folder) == expected
    assert len(replays) >= 11
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_a_mixture_of_experts_is_not_replayed_with_the_routing_of_another_step(tmp_path, caplog):
    folder = save_language_model("mixtral", tmp_path)
    assert digests(folder) == digests(folder, tuned=False)
    assert stepped_down("decoding graphs") in caplog.text


@pytest.mark.parametrize("before", [None, 20])
@pytest.mark.parametrize("edge", [1.0, 1e-40, 3e38, 1e9, math.inf, math.nan])
def test_the_attention_kernel_with_edge_values_and_a_long_past(edge, before):
    backend = ExactAttention()
    layer = AttentionLayer(4, 2, 12, 10, torch.float32, 0.3, AttentionWindow(before))
    lengths = [1, 40, 40, 40, 8300]
    generator = np.random.default_rng(0)
    width = math.ceil(max(lengths) / backend.page_size)
    pages = generator.permutation(len(lengths) * width).reshape(-1, width).astype(np.int32)
    batch = AttentionBatch([1] * len(lengths), lengths, [0] * len(lengths), pages, torch.from_numpy)
    query = torch.from_numpy(generator.standard_normal((len(lengths), 4, 12), np.float32))
    keys, values = (
        torch.from_numpy(generator.standard_normal((pages.size, backend.page_size, 2, size), np.float32))
        for size in (12, 10)
    )
    page, slot = divmod(35, backend.page_size)
    query[1, 0, 3] = edge
    keys[pages[2, page], slot, 0, 3] = edge
    values[pages[3, page], slot, 0, 3] = edge

    with exact_arithmetic(PLAIN_HOST):
        expected = reference_attention(query, keys, values, *reference_arguments(layer, batch))
    np.testing.assert_array_equal(backend.plan(layer, batch)(query, keys, values), expected)
    assert expected[[0, 4]].isfinite().all()
