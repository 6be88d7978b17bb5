"""Compiles each kernel for an A100 and an H100 with no GPU, as a launch with the shapes of real models would."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch
import triton
from torch import fx
from triton.backends.compiler import GPUTarget

from omni_bitexact.arithmetic import basic, functions
from omni_cuda.exact import (
    attention as exact_attention,
    elementwise,
    products as exact_products,
    rows as exact_rows,
    steps,
)
from omni_cuda.kernels import byte_matmul, experts, narrow_matmul, paged_attention, recurrent

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # that one program may have, by compute capability
DEVICES = {80: 0, 90: 1}  # Triton keeps the compiled kernels of each device apart


@pytest.fixture(params=SHARED_BYTES)
def compiled(request, monkeypatch):
    """Makes a launch compile its kernel and no more. This is the list of those kernels, which must fit the card."""
    capability = request.param
    kernels = []
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: DEVICES[capability],
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: kernels.append(kernel.run(*args, grid=grid, warmup=True, **kwargs))

    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    yield kernels
    assert kernels
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
        assert "tf32" not in kernel.asm["ptx"]


def attend(query_lengths, size=128, dtype=torch.bfloat16, window=0, softcap=0.0, has_sinks=False, offset=0):
    count = len(query_lengths)
    query = torch.empty(sum(query_lengths), 32, size, dtype=dtype)
    cache = torch.empty(1, 16, 8, size, dtype=dtype)
    tables = [torch.empty(offset + length, dtype=torch.int32)[offset:] for length in (count + 1, count, count, 9)]
    sinks = torch.empty(32, dtype=dtype) if has_sinks else None
    paged_attention.attend(query, cache, cache, *tables, max(query_lengths), 0.1, window, softcap, sinks)


@pytest.mark.parametrize(
    "layer",
    [
        {},
        {"size": 256, "window": 4096, "softcap": 50.0},
        {"size": 64, "window": 128, "has_sinks": True},
        {"dtype": torch.float32},
        {"size": 256, "dtype": torch.float32},
    ],
    ids=["llama", "gemma 2", "gpt-oss", "float32", "wide float32"],
)
def test_attention(layer, compiled):
    attend([1], **layer)
    attend([200], **layer)
    assert [kernel.name for kernel in compiled] == ["_attend_kernel", "_join_kernel", "_attend_kernel"]


def test_attention_over_a_row_of_texts(compiled):
    query, keys = torch.empty(99, 16, 64), torch.empty(99, 1, 16, 64)
    table = torch.empty(9, dtype=torch.int32)
    paged_attention.attend(query, keys, keys, *[table] * 4, 512, 0.1, 0, 0.0, None, 2**30)


def test_the_write_and_the_products(compiled):
    cache = torch.empty(1, 16, 8, 128, dtype=torch.bfloat16)
    paged_attention.write(cache, torch.empty(3, dtype=torch.int64), cache[0, :3])
    for outputs in (4096, 28672):
        weight = torch.empty(outputs, 4096, dtype=torch.bfloat16)
        narrow_matmul.narrow_matmul(weight[:1], weight, None)
        narrow_matmul.narrow_matmul(weight[:8], weight, weight[:, 0].contiguous())
    assert len(compiled) == 5


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights(bits, compiled, monkeypatch):
    monkeypatch.setattr(torch, "mm", lambda *args, **kwargs: None)
    codes = torch.empty(14336, 4096 * bits // 8, dtype=torch.int8)
    scales = torch.empty(14336, 128, 2, dtype=torch.bfloat16)
    for rows in (1, 32, 128, 512, 513):
        narrow_matmul.narrow_matmul(torch.empty(rows, 4096, dtype=torch.bfloat16), codes, None, scales)
    narrow_matmul.narrow_matmul(torch.empty(8, 4096), codes, None, scales)
    assert len({id(kernel) for kernel in compiled}) == 6


@pytest.mark.parametrize(
    ("bits", "is_float", "group", "scale_dtype"),
    [(0, False, 0, None), (4, False, 128, torch.float16), (8, True, 128, torch.float32), (4, True, 32, torch.bfloat16)],
    ids=["floats", "gptq", "fp8", "mxfp4"],
)
def test_experts(bits, is_float, group, scale_dtype, compiled):
    weight, scales = torch.empty(128, 64, 2048, dtype=torch.bfloat16), None
    if bits:
        weight = torch.empty(128, 64, 2048 * bits // 8, dtype=torch.int8)
        scales = torch.empty(128, 64, 2048 // group, 2, dtype=scale_dtype)
        narrow_matmul.narrow_matmul(torch.empty(1, 2048, dtype=torch.bfloat16), weight[0], None, scales[0], is_float)
    for rows in (8, 4096):
        x = torch.empty(rows, 2048, dtype=torch.bfloat16)
        experts.experts_linear(x, weight, scales, torch.empty(128, dtype=torch.int32), is_float)


def test_recurrent_layers(compiled):
    column = torch.empty(9, dtype=torch.int64)
    x = torch.empty(9, 8192, dtype=torch.bfloat16)
    recurrent.convolve(torch.empty(2, 3, 8192), x, x[:4].T, column, column, column)
    key, value = torch.empty(9, 16, 128), torch.empty(9, 32, 128)
    for decay, beta, first_tokens in [(value[..., :1], value[..., 0], None), (value, None, column)]:
        recurrent.recur(torch.empty(2, 32, 128, 128), [key, key, value, decay], beta, [column] * 3, first_tokens)
    assert len(compiled) == 3


def test_products_of_bytes(compiled, request):
    codes, scales = torch.empty(3072, 15360, dtype=torch.int8), torch.empty(3072, 1, 2, dtype=torch.bfloat16)
    x = torch.empty(200, 15360, dtype=torch.bfloat16)
    for rows in (1, 200):
        byte_matmul.int8_matmul(x[:rows], codes, scales, x[0, :3072])
    assert "s32.s8.s8" in compiled[-1].asm["ptx"]
    if request.node.callspec.params["compiled"] >= 89:
        byte_matmul.round_rows(x, torch.float8_e4m3fn)
        assert "cvt.rn.satfinite.e4m3x2.f32" in compiled[-1].asm["ptx"]


def assert_exact(kernels):
    """The interpreter hides what only the compiled code shows."""
    for kernel in kernels:
        assert not re.findall(r"\b(?:fma|mad)\.\S*f(?:16|32|64)|\.approx|div\.full|tf32", kernel.asm["ptx"]), (
            kernel.name
        )


def test_exact_products(compiled):
    weight = torch.empty(1, 256, 4096, dtype=torch.bfloat16)
    for rows in (1, 32, 200):
        exact_products.matmul(torch.empty(1, rows, 4096), weight)
    exact_products.convolution(torch.empty(1, 320, 6, 6), torch.empty(320, 320, 3, 3), [1, 1], [1, 1])
    assert "s32.s8.s8" in compiled[-1].asm["ptx"]
    assert_exact(compiled)


def test_exact_sums_and_functions(compiled):
    x = torch.empty(3, 4096)
    exact_rows.sum_rows(x)
    exact_rows.row_statistics(x, 1e-5, is_centered=True)
    for op in (functions.power, functions.sin, functions.gelu, basic.rsqrt):  # between them, they have every step
        graph = fx.Graph()
        tracer = fx.proxy.GraphAppendingTracer(graph)
        names = inspect.signature(op).parameters
        graph.output(op.__wrapped__(*[fx.Proxy(graph.placeholder(name), tracer) for name in names]).node)
        elementwise.apply(elementwise.register(graph), [x[:, ::2], 0.5][: len(names)])
    assert "div.rn.f32" in compiled[-1].asm["ptx"]
    assert_exact(compiled)


@pytest.mark.parametrize("case", ["decoding", "denoiser", pytest.param("vae", marks=pytest.mark.slow)])
def test_exact_attention(case, compiled):
    x = torch.empty(1, 16, 8, 512 if case == "vae" else 128)
    if case == "decoding":
        pages = exact_attention.Pages(*[torch.empty(1, dtype=torch.int32)] * 4, max_queries=1)
        exact_attention.attend(torch.empty(1, 1, 32, 128), x, x, 0.1, (9, 0), pages=pages)
    else:
        exact_attention.attend(x, x, x, 0.1, (9, 9), bias=torch.empty(1, 16, 8, 16))
    assert_exact(compiled)


def test_the_check_finds_a_fused_product(compiled, monkeypatch):
    monkeypatch.setitem(steps.UNFUSED, "enable_fp_fusion", True)
    graph = fx.symbolic_trace(lambda a, b: a * b + a).graph
    elementwise.apply(elementwise.register(graph), [torch.empty(9), 0.5])
    with pytest.raises(AssertionError, match="fma"):
        assert_exact(compiled)


def test_no_later_batch_needs_a_kernel_that_start_up_has_not_compiled(compiled):
    for query_lengths in ([7], *([1] * size for size in (1, 2, 4, 8, 16, 32))):
        attend(query_lengths)
    at_start = {id(kernel) for kernel in compiled}
    for count in range(1, 70):
        attend([1] * count, offset=count)
        attend([count + 1, 2], offset=count)
    assert {id(kernel) for kernel in compiled} == at_start
