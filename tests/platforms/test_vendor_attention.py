"""The attention backends of CUDA and the NPU, with their kernels stood in for by what the vendors document."""

import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen

from omni_core import AttentionLayer, AttentionWindow, RunnerSpec, get_platform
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


def passes_trial(backend, window, batch):
    layer = AttentionLayer(4, 2, 16, 16, torch.bfloat16, 0.3, window)
    spec = RunnerSpec(None, "model", resolve_settings({"platform": "cpu"}), get_platform("cpu"))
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
            key, value = (tensor.unflatten(2, (options["num_key_value_heads"], -1)) for tensor in (key, value))
        if options["input_layout"] == "BSH":
            queries = query.unflatten(2, (options["num_heads"], -1)).unbind()
        else:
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
