"""The kernels of `bit_exact` in Triton's interpreter: every bit is the portable code's, and the digests are kept."""

import inspect
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from bitexact.test_arithmetic import EDGES, ELEMENTWISE
from omni_bitexact.arithmetic import basic, products, sums
from omni_bitexact.arithmetic.kernel_choice import PLAIN_HOST, KernelChoice
from omni_bitexact.mode import exact_arithmetic, using_kernels
from omni_core import AttentionBatch, AttentionLayer, AttentionWindow, Omni
from omni_cpu.kernel_set import CpuKernels
from omni_cuda.exact import attention, elementwise, ops, products as cuda_products
from omni_cuda.exact.kernel_set import CudaExactKernels, ExactAttention
from omni_sim import backend
from omni_sim.platform import SimKernels
from omni_transformers.attention.platform_ops import reference_arguments, reference_attention
from support.exact_cases import REQUESTS, TINY_MODELS, model_of, stored

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the values that are not finite
slow = pytest.mark.slow
METHODS = {"matmul", "convolution", "round_rows", "sum_rows", "row_statistics", "attention", "elementwise"}
CUDA = KernelChoice(kernels=CudaExactKernels(), trusted=METHODS)


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch):
    """The interpreter takes the programs one at a time."""
    monkeypatch.setattr(attention, "_MAX_SPLITS", 2)


def values(*shape, seed=0, edges=()):
    """Rows of very different sizes, with these values planted in the first few."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator) * 2.0 ** torch.randint(-9, 3, (*shape[:-1], 1), generator=generator)
    for row, edge in zip(x.view(-1, shape[-1]), edges, strict=False):
        row[-1] = edge
    return x


def assert_portable_bits(compute, context=using_kernels):
    with context(PLAIN_HOST):
        expected = compute()
    with context(CUDA):
        actual = compute()
    np.testing.assert_array_equal(actual, expected)
    assert expected.isfinite().any()


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_op(name):
    op = ELEMENTWISE[name]
    column = torch.cat([torch.tensor(EDGES), basic.sample_values(14, 0), torch.arange(-2, 2, 0.5)])
    operands = [column[:, None], column[None], 0.75, column.flip(0), 1e-40][: len(inspect.signature(op).parameters)]
    assert_portable_bits(lambda: op(*operands))
    assert CUDA.fused[op.__wrapped__] is not None


def test_an_elementwise_result_is_laid_out_as_torchs():
    x, y = values(2, 3, 4, 50).permute(2, 0, 3, 1), values(9, 1, 6)[::2, :, None, ::2][:4]
    assert_portable_bits(lambda: basic.add(x, y))
    with using_kernels(CUDA):
        assert basic.add(x, y).stride() == (x + y).stride()
        assert basic.add(x[:0], 1.0).shape == x[:0].shape


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("batch", "rows", "columns", "terms"), [(1, 1, 15, 384), (1, 17, 40, 256), (1, 140, 260, 200), (3, 6, 7, 5)]
)
def test_products(batch, rows, columns, terms, dtype, monkeypatch):
    monkeypatch.setattr(cuda_products, "_MAX_PLANE_BYTES", 1)
    a = values(batch, rows, terms, edges=[1 - 2.0**-24, *EDGES[2:]]).mT.contiguous().mT
    b = values(batch, columns, terms, seed=1, edges=[64 - 2.0**-18, *EDGES[2:]]).to(dtype)
    assert_portable_bits(lambda: products.matmul(a, b))


@slow
def test_the_longest_product_of_the_largest_digits():
    a = torch.full((1, 33, 2**16), -(1 - 2.0**-20))
    a[0, 1] = (2**19 + 64 * 128 + 64) / 2**20
    for rows in (1, 2, 33):
        assert_portable_bits(lambda rows=rows: products.matmul(a[:, :rows], a[:, :2]))


@pytest.mark.parametrize(
    ("shape", "filters", "stride", "dilation"),
    [
        ((2, 3, 40), (5, 4), [3], [2]),
        ((3, 70, 9, 12), (4, 3, 3), [1, 1], [1, 1]),
        ((1, 4, 3, 8, 7), (130, 2, 3, 1), [1, 2, 2], [1, 1, 1]),
    ],
)
def test_convolutions(shape, filters, stride, dilation):
    x, weight = values(*shape), values(filters[0], shape[1], *filters[1:], seed=1, edges=[math.inf]).half()
    x[2:, 0, 0] = math.nan
    assert_portable_bits(lambda: products.convolution(x, weight, stride, dilation))


@pytest.mark.parametrize("terms", [1, 37, 4200])
def test_rows(terms):
    x = values(20, terms, edges=[*EDGES, math.inf])
    x[len(EDGES), 0] = -math.inf
    x[-1] *= 1e-35
    assert_portable_bits(lambda: torch.cat(products.round_rows(x), dim=1))
    assert_portable_bits(lambda: sums.row_sum(x))
    for epsilon, is_centered in ((1e-5, True), (0.0, False)):
        assert_portable_bits(
            partial(lambda *options: torch.cat(sums.row_statistics(x, *options)), epsilon, is_centered)
        )


@pytest.mark.parametrize("case", ["plain", "causal", "mask", "bias", "edges", "wide"])
def test_attention(case):
    size, value_size = (300, 512) if case == "wide" else (40, 24)
    query = values(2, 37, 2, size).transpose(1, 2)
    key, value = values(2, 1, 45, size, seed=1), values(2, 1, 45, value_size, seed=2)
    mask = {"mask": values(2, 1, 37, 45) > 0, "bias": values(2, 1, 45) * 9}.get(case)
    if case == "mask":
        mask[0, 0, 3] = False
    if case == "edges":
        query[0, 0, : len(EDGES), 0] = torch.tensor(EDGES)
        value[1, 0, 7, 3] = 3e38
    if case == "wide":
        query, key, value = query[:1, :1, :5], key[:1], value[:1]
    options = {"is_causal": case == "causal", "enable_gqa": True}
    assert_portable_bits(lambda: F.scaled_dot_product_attention(query, key, value, mask, **options), exact_arithmetic)


@pytest.mark.parametrize("before", [None, 20])
@pytest.mark.parametrize("query_lengths", [[1, 1, 1], [1, 40, 3]], ids=["decoding", "chunks"])
def test_paged_attention_with_nan_in_the_unused_slots(query_lengths, before):
    layer = AttentionLayer(4, 2, 12, 10, torch.float32, 0.3, AttentionWindow(before))
    lengths = [1, 41, 100]
    pages = np.random.default_rng(0).permutation(21).reshape(3, 7).astype(np.int32)
    batch = AttentionBatch(query_lengths, lengths, [0] * 3, pages, torch.from_numpy)
    query, keys, cached = values(sum(query_lengths), 4, 12), values(21, 16, 2, 12), values(21, 16, 2, 10, seed=1)
    for own, length in zip(pages, lengths, strict=True):
        keys[own[length // 16], length % 16 :] = cached[own[length // 16], length % 16 :] = math.nan
    with exact_arithmetic(PLAIN_HOST):
        expected = reference_attention(query, keys, cached, *reference_arguments(layer, batch))
    np.testing.assert_array_equal(ExactAttention().plan(layer, batch)(query, keys, cached), expected)
    assert expected.isfinite().all()


def assert_stored_digests(name, folder, caplog, **settings):
    with Omni(model_of(name, folder), bit_exact=True, **settings) as omni:
        results = omni.generate(REQUESTS[name])
    assert [result.digest for result in results] == stored(name)
    assert {results[0].fast_paths[f"exact {method}"] for method in METHODS - {"elementwise"}} == {"on"}
    assert not [record.message for record in caplog.records if record.name.startswith("omni")]


@pytest.mark.parametrize("name", [name if name == "bert" else pytest.param(name, marks=slow) for name in TINY_MODELS])
def test_the_stored_digests(name, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "exact_kernels", lambda self: CudaExactKernels())
    monkeypatch.setattr(CpuKernels, "graphs_by_default", False)
    monkeypatch.setattr(elementwise, "_BLOCK", 2**14)
    elementwise._kernel.cache_clear()
    assert_stored_digests(name, tmp_path, caplog, platform="cpu")


@slow
def test_decoding_in_the_graphs_of_sim(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(SimKernels, "exact_kernels", lambda self: CudaExactKernels())
    library = torch.library.Library("omni_cuda", "IMPL")
    for op in vars(ops).values():
        if isinstance(op, torch.library.CustomOpDef):
            library.impl(op._name, partial(backend._run, op._opoverload), "PrivateUse1")
    limits = {"max_num_seqs": 1, "max_model_len": 64, "kv_cache_memory_bytes": "1MB"}
    assert_stored_digests("llama", tmp_path, caplog, platform="sim", **limits)
    assert torch.sim.counters().graph_launches >= 9
