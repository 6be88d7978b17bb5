"""Each attention backend against a formula in float64, the start-up trial, and the memory of a long text."""

import numpy as np
import pytest
import torch

from omni_core import AttentionBackend, AttentionBatch, AttentionLayer, AttentionWindow, Omni
from omni_cpu.kernel_set import CpuKernels
from omni_cpu.kernels.attention import NativeAttention
from omni_transformers.attention import portable
from omni_transformers.tiny import save_encoder, save_language_model
from support.texts import Stock

PAGE = AttentionBackend.page_size
WINDOWS = [AttentionWindow(), AttentionWindow(0), AttentionWindow(20), AttentionWindow(23, chunk=24)]


def formula(query, key, value, first_position, window, scale):
    """One sequence's attention, from tensors of shape [tokens, heads, head size]."""
    key, value = (tensor.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    outputs = []
    for index, row in enumerate(query.double(), start=len(key) - len(query)):
        seen = [
            other
            for other in range(len(key))
            if (window.before is None or other >= index - window.before)
            and (window.after is None or other <= index + window.after)
            and (
                not window.chunk or (first_position + other) // window.chunk == (first_position + index) // window.chunk
            )
        ]
        weights = (torch.einsum("hd,khd->hk", row, key[seen]) * scale).softmax(-1)
        outputs.append(torch.einsum("hk,khd->hd", weights, value[seen]))
    return torch.stack(outputs)


def kernels_for(layer, batch, monkeypatch):
    yield portable.PortableAttention(layer, batch, PAGE)
    monkeypatch.setattr(portable, "_MAX_SCORES", 3000)  # a few queries at a time
    yield portable.PortableAttention(layer, batch, PAGE)
    if not layer.window.chunk:
        yield NativeAttention().plan(layer, batch)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("head_size", [12, 32])
@pytest.mark.parametrize("query_lengths", [[1, 1, 1, 1], [1, 16, 5, 70]], ids=["replies", "prompts"])
def test_over_scattered_pages(window, head_size, query_lengths, monkeypatch):
    torch.manual_seed(0)
    key_lengths, first_positions = [1, 16, 37, 150], [0, 0, 0, 0 if window.before is None else 32]
    order = iter(torch.randperm(20).tolist())
    tables = [[next(order) for _ in range(-(-length // PAGE))] for length in key_lengths]
    keys, values = torch.full((2, 20, PAGE, 2, head_size), torch.nan)
    query = torch.randn(sum(query_lengths), 6, head_size)
    expected = []
    for own, pages, length, first in zip(query.split(query_lengths), tables, key_lengths, first_positions, strict=True):
        key, value = torch.randn(2, length, 2, head_size)
        for token in range(length):
            place = (pages[token // PAGE], token % PAGE)
            keys[place], values[place] = key[token], value[token]
        expected.append(formula(own, key, value, first, window, 0.3))

    block_table = np.array([pages + pages[-1:] * (10 - len(pages)) for pages in tables], dtype=np.int32)
    batch = AttentionBatch(query_lengths, key_lengths, first_positions, block_table, torch.from_numpy)
    layer = AttentionLayer(6, 2, head_size, head_size, torch.float32, 0.3, window)
    for kernel in kernels_for(layer, batch, monkeypatch):
        torch.testing.assert_close(kernel(query, keys, values).double(), torch.cat(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("window", [AttentionWindow(), AttentionWindow(after=None), AttentionWindow(9, 9)], ids=str)
def test_over_texts_that_lie_end_to_end(window, monkeypatch):
    torch.manual_seed(0)
    lengths = [1, 7, 7, 90]
    query, key, value = torch.randn(3, 4, sum(lengths), 16).transpose(1, 2)  # heads first, as some models have them
    texts = zip(*(tensor.split(lengths) for tensor in (query, key, value)), strict=True)
    expected = torch.cat([formula(*text, 0, window, 0.3) for text in texts])
    batch = AttentionBatch(lengths, lengths, [0] * 4, None, torch.from_numpy)
    for kernel in kernels_for(AttentionLayer(4, 4, 16, 16, torch.float32, 0.3, window), batch, monkeypatch):
        torch.testing.assert_close(kernel(query, key, value).double(), expected, rtol=0, atol=1e-5)


def reads_pages_in_order(batch):
    return {"block_table": np.sort(batch.block_table)}


def reads_whole_pages(batch):
    return {"key_lengths": [length + -length % PAGE for length in batch.key_lengths]}


@pytest.mark.parametrize("fault", [reads_pages_in_order, reads_whole_pages])
def test_a_backend_that_is_wrong_only_on_long_sequences_is_turned_off(fault, llama, monkeypatch):
    class Faulty(NativeAttention):
        name = "the faulty kernel"

        def plan(self, layer, batch):
            return super().plan(layer, AttentionBatch(**vars(batch) | fault(batch)))

    monkeypatch.setattr(CpuKernels, "attention_backend", lambda self, settings: Faulty())
    with Omni(llama, platform="cpu") as omni:
        [result] = omni.chat("Hello " * 9, max_tokens=5, temperature=0)
    assert result.token_ids == Stock(llama).tokens("Hello " * 9, 5)
    assert result.fast_paths["the faulty kernel, for decoding"].startswith("off")
    assert result.fast_paths["packed batches"] == "on"


@pytest.mark.parametrize("kind", ["chat", "embedding"])
def test_a_text_of_32000_tokens_needs_memory_in_proportion_to_its_length(kind, tmp_path):
    sizes = {"max_position_embeddings": 32768, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    sizes["num_key_value_heads"] = 1
    save = save_language_model if kind == "chat" else save_encoder
    folder = save("qwen3", tmp_path, **sizes)  # as an encoder it is causal, as Qwen3-Embedding is
    peaks = {}
    with Omni(folder, platform="sim", sim_profile="ascend", max_num_seqs=1, max_model_len=32768) as omni:
        for length in (8000, 32000):
            tokens = [3 + (length + index) % 251 for index in range(length)]
            torch.sim.reset_counters()
            torch.sim.reset_peak_memory_stats(0)
            before = torch.sim.memory_allocated(0)
            omni.generate({"prompt": tokens, "max_tokens": 2} if kind == "chat" else {"input": tokens})
            peaks[length] = torch.sim.max_memory_allocated(0) - before
            assert torch.sim.counters().unfused_attention == 0
    assert peaks[32000] < 5 * peaks[8000]  # scores held whole would take 16 times as much
    assert peaks[32000] < 32000**2 / 4  # a whole mask would take a byte for each score
