"""The attention backends of CUDA and the NPU, with their kernels stood in for by what the vendors document."""

import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen

from omni_core import AttentionBatch, AttentionLayer, AttentionWindow, RunnerSpec, get_platform
from omni_core.sdk import resolve_settings
from omni_cuda.attention import CudaAttention
from omni_npu.attention import FusedInferAttention
from omni_transformers.attention.backend_trial import try_backend

NPU_DOCS = Path(sys.prefix, "torch-npu/torch_npu/_op_plugin_docs.py")  # `make test` unpacks it there
BATCHES = {"texts": (False, False), "prompts": (True, False), "replies": (True, True)}


def attend(query, key, value, scale, before=-1, after=-1):
    """One sequence, whose last query belongs to its last key. -1 sets no limit on that side."""
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    is_hidden = (distance > before) & (before >= 0) | (-distance > after) & (after >= 0)
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(is_hidden, -torch.inf).softmax(-1), value).to(query.dtype)


def pasts(tensor, block_table, lengths):
    if block_table is None:
        return tensor.split(lengths)
    assert block_table.dtype == torch.int32
    return [tensor[pages].flatten(0, 1)[:length] for pages, length in zip(block_table, lengths, strict=True)]


def passes_trial(backend, window, batch, head_size=64):
    layer = AttentionLayer(4, 2, head_size, head_size, torch.bfloat16, 0.3, window)
    spec = RunnerSpec("model", resolve_settings({"platform": "cpu"}), get_platform("cpu"), family=None)
    try_backend(backend, layer, *BATCHES[batch], False, spec)


@pytest.fixture
def flash_calls(monkeypatch):
    calls = []
    signature = inspect.signature(varlen.varlen_attn)

    def varlen_attn(*args, **kwargs):
        signature.bind(*args, **kwargs)
        query, key, value, query_starts, key_starts, max_queries, max_keys = args
        lengths = key_starts.diff()
        assert query_starts.dtype == lengths.dtype == torch.int32
        assert (max_queries, max_keys) == (query_starts.diff().max(), lengths.max())
        assert kwargs.get("enable_gqa") or query.shape[-2] == key.shape[-2]
        calls.append(kwargs)
        keys, values = (tensor.split(lengths.tolist()) for tensor in (key, value))
        sequences = zip(query.split(query_starts.diff().tolist()), keys, values, strict=True)
        return torch.cat([attend(*each, kwargs["scale"], *kwargs["window_size"]) for each in sequences])

    varlen_attn.__signature__ = signature
    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    return calls


@pytest.mark.parametrize("window", [AttentionWindow(), AttentionWindow(64)], ids=str)
def test_cuda_calls_torchs_variable_length_attention_for_whole_texts(window, flash_calls):
    passes_trial(CudaAttention(), window, "texts")
    assert len(flash_calls) == 1


def test_cuda_keeps_cudnn_away_from_a_text_model():
    with CudaAttention().context():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def npu_calls(monkeypatch):
    if not NPU_DOCS.exists():
        pytest.skip("torch-npu's source is not unpacked; `make test` does that")
    declaration = re.search(r"npu_fused_infer_attention_score\((.*input_layout.*)", NPU_DOCS.read_text())[1]
    calls = []

    def fused(query, key, value, **options):
        assert set(options) <= set(re.findall(r"\w+", declaration))
        calls.append(options["input_layout"])
        shape = query.shape
        block_table = options.get("block_table")
        lengths = options["actual_seq_lengths_kv"]
        if block_table is None:
            lengths = torch.tensor([0, *lengths]).diff().tolist()  # they are running sums, unless there are pages
        else:
            assert key.shape[1] == options["block_size"]
            assert sum(-(-length // key.shape[1]) for length in lengths) <= len(key)
            key, value = (tensor.unflatten(2, (options["num_key_value_heads"], -1)) for tensor in (key, value))
        if options["input_layout"] == "BSH":
            queries = query.unflatten(2, (options["num_heads"], -1)).unbind()
        else:
            assert query.shape[-1] in (64, 128, 192)
            queries = query.split(torch.tensor([0, *options["actual_seq_lengths"]]).diff().tolist())
        is_causal = options.get("sparse_mode") == 3
        if is_causal:
            assert torch.equal(options["atten_mask"], torch.ones(2048, 2048, dtype=torch.bool).triu(1))
        sequences = zip(queries, pasts(key, block_table, lengths), pasts(value, block_table, lengths), strict=True)
        outputs = [attend(*each, options["scale"], after=0 if is_causal else -1) for each in sequences]
        return torch.cat(outputs).view(shape), None

    monkeypatch.setattr(torch.ops, "npu", SimpleNamespace(npu_fused_infer_attention_score=fused), raising=False)
    return calls


@pytest.mark.parametrize(
    ("window", "batch", "layouts"),
    [
        (AttentionWindow(), "replies", ["BSH"]),
        (AttentionWindow(), "prompts", ["TND"]),
        (AttentionWindow(), "texts", ["TND"]),
        (AttentionWindow(after=None), "texts", ["TND"]),
        (AttentionWindow(64), "replies", []),
    ],
)
def test_the_npu_calls_its_fused_attention(window, batch, layouts, npu_calls):
    passes_trial(FusedInferAttention(), window, batch)
    assert npu_calls == layouts


@pytest.mark.parametrize("head_size", [32, 256])
def test_the_npu_takes_other_head_sizes_only_for_decoding(head_size, npu_calls):
    for batch in BATCHES:
        passes_trial(FusedInferAttention(), AttentionWindow(), batch, head_size)
    assert npu_calls == ["BSH"]


@pytest.mark.parametrize(("query_lengths", "layout"), [([1, 1, 1, 1], "BSH"), ([3, 1, 7, 2], "TND")])
def test_the_npu_splits_a_batch_whose_shared_pages_outnumber_the_cache(query_lengths, layout, npu_calls):
    key_lengths = [300, 290, 280, 256]  # eleven pages of a cache that has six
    block_table = np.array([[0, 1, 2], [0, 1, 3], [0, 1, 4], [0, 5, 5]], np.int32)
    batch = AttentionBatch(query_lengths, key_lengths, [0] * 4, block_table, torch.from_numpy)
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(sum(query_lengths), 4, 64, generator=generator).half()
    keys, values = torch.randn(2, 6, 128, 2, 64, generator=generator).half()

    kernel = FusedInferAttention().plan(AttentionLayer(4, 2, 64, 64, torch.float16, 0.1, AttentionWindow()), batch)
    own_keys, own_values = (pasts(cache, torch.from_numpy(block_table), key_lengths) for cache in (keys, values))
    sequences = zip(query.split(query_lengths), own_keys, own_values, strict=True)
    torch.testing.assert_close(kernel(query, keys, values), torch.cat([attend(*s, 0.1, after=0) for s in sequences]))
    assert npu_calls == [layout] * 2
