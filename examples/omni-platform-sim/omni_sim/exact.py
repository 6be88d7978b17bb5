"""The device's kernels for `bit_exact`. Each is one launch, which the CPU platform's kernels compute on the host."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, fx
from torch.nn import functional as F

from omni_core import AttentionBackend, AttentionBatch, AttentionKernel, AttentionLayer, AttentionWindow, get_platform
from omni_core.sdk import ExactKernels, PageBuffers
from omni_sim import backend

_PAGE = AttentionBackend.page_size
_functions: list[Callable[..., Tensor | None]] = []  # the elementwise ones that have been built


class SimExactKernels(ExactKernels):
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.ops.sim.exact_matmul(a, b)

    def convolution(self, x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
        return torch.ops.sim.exact_convolution(x, weight, stride, dilation)

    def sum_rows(self, x: Tensor) -> Tensor:
        return torch.ops.sim.exact_sum_rows(x)

    def row_statistics(self, x: Tensor, epsilon: float, is_centered: bool) -> tuple[Tensor, Tensor]:
        return torch.ops.sim.exact_row_statistics(x, epsilon, is_centered)

    def elementwise(self, graph: fx.Graph) -> Callable[..., Tensor]:
        function = _host().elementwise(graph)
        assert function is not None
        _functions.append(function)
        number = len(_functions) - 1

        def kernel(*values: Tensor | float) -> Tensor:
            tensors = [value if isinstance(value, Tensor) else None for value in values]
            numbers = [0.0 if isinstance(value, Tensor) else float(value) for value in values]
            return torch.ops.sim.exact_elementwise(number, tensors, numbers)

        return kernel

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float
    ) -> Tensor | None:
        return torch.ops.sim.exact_attention(query, key, value, is_causal, scale) if bias is None else None

    def attention_backend(self) -> AttentionBackend:
        return _ExactAttention()


class _ExactAttention(AttentionBackend):
    name = "sim's exact attention"

    def plan(self, layer: AttentionLayer, batch: AttentionBatch) -> AttentionKernel | None:
        if batch.block_table is None:
            return None
        count, width = batch.block_table.shape
        arrays = (batch.query_lengths, batch.key_lengths, np.arange(count) * width, batch.block_table.ravel())
        return _paged_kernel(layer, [batch.upload(np.array(array, dtype=np.int32)) for array in arrays])

    def plan_graph(self, layer: AttentionLayer, buffers: PageBuffers, num_sequences: int) -> AttentionKernel | None:
        key_lengths = buffers.key_lengths[:num_sequences]
        tables = [torch.ones_like(key_lengths), key_lengths, buffers.page_starts[:num_sequences], buffers.pages]
        return _paged_kernel(layer, tables)

    def plan_row_graph(self, layer: AttentionLayer, starts: Tensor, max_length: int) -> AttentionKernel | None:
        if layer.window not in (AttentionWindow(), AttentionWindow(after=None)):
            return None
        return lambda *tensors: torch.ops.sim.exact_row_attention(
            *tensors, starts, layer.window.after == 0, layer.scale
        )


def _paged_kernel(layer: AttentionLayer, tables: list[Tensor]) -> AttentionKernel | None:
    if layer.window.chunk or layer.window.after != 0:
        return None
    return lambda *tensors: torch.ops.sim.exact_paged_attention(*tensors, tables, layer.scale, layer.window.before)


# The host's side of the ops


@cache
def _host() -> ExactKernels:
    kernels = get_platform("cpu").kernels().exact_kernels()
    assert kernels is not None
    return kernels


def _flushed(x: Tensor) -> Tensor:
    return x.masked_fill(x.abs() < 2.0**-125, 0)


def _row_statistics(x: Tensor, epsilon: float, is_centered: bool) -> tuple[Tensor, Tensor]:
    def mean_of(rows: Tensor) -> Tensor:
        return _flushed(torch.div(_host().sum_rows(rows), torch.full((len(x),), x.shape[1])))  # type: ignore[arg-type]

    mean = mean_of(x) if is_centered else x.new_zeros(len(x))
    variance = _flushed(mean_of(_flushed((_flushed(x) - mean[:, None]).square())) + epsilon)
    return mean, _flushed(torch.from_numpy(1 / np.sqrt(variance.numpy())))  # torch's own root is not always the nearest


def _elementwise(number: int, tensors: list[Tensor | None], numbers: list[float]) -> Tensor | None:
    return _functions[number](
        *(each if tensor is None else tensor for tensor, each in zip(tensors, numbers, strict=True))
    )


def _paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, tables: list[Tensor], scale: float, before: int | None
) -> Tensor:
    query_lengths, key_lengths, page_starts, pages = (table.numpy() for table in tables)
    pasts = [np.arange(length - count, length) + 1 for count, length in zip(query_lengths, key_lengths, strict=True)]
    places = page_starts.repeat(query_lengths)[:, None] + np.arange(key_lengths.max() // _PAGE + 1)
    return _attend_each(query, keys, values, np.concatenate(pasts), pages.take(places, mode="clip"), scale, before)


def _attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float) -> Tensor:
    batch, _, num_queries, _ = query.shape
    length = key.shape[2]
    caches = [F.pad(each, (0, 0, 0, -length % _PAGE)).transpose(1, 2) for each in (key, value)]
    keys, values = (each.reshape(-1, _PAGE, *each.shape[2:]) for each in caches)
    pasts = np.arange(1, num_queries + 1).clip(max=length) if is_causal else np.full(num_queries, length)
    block_table = np.arange(len(keys)).reshape(batch, -1).repeat(num_queries, axis=0)
    output = _attend_each(query.transpose(1, 2).flatten(0, 1), keys, values, np.tile(pasts, batch), block_table, scale)
    return output.unflatten(0, (batch, num_queries)).transpose(1, 2)


def _row_attention(
    query: Tensor, keys: Tensor, values: Tensor, starts: Tensor, is_causal: bool, scale: float
) -> Tensor:
    lengths = [length for length in starts.diff().tolist() if length]
    texts = zip(*(each.transpose(0, 1)[None].split(lengths, dim=2) for each in (query, keys, values)), strict=True)
    return torch.cat([_attention(*text, is_causal, scale)[0].transpose(0, 1) for text in texts])  # type: ignore[call-arg]


def _attend_each(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    pasts: np.ndarray,
    block_table: np.ndarray,
    scale: float,
    before: int | None = None,
) -> Tensor:
    """The CPU's kernel is for decoding, so each query is a sequence of its own, which has `pasts[i]` keys."""
    _, _, num_kv_heads, value_size = values.shape
    _, num_heads, size = query.shape
    layer = AttentionLayer(num_heads, num_kv_heads, size, value_size, torch.float32, scale, AttentionWindow(before))
    batch = AttentionBatch([1] * len(pasts), pasts.tolist(), [0] * len(pasts), block_table, torch.from_numpy)
    return _host().attention_backend().plan(layer, batch)(query, keys, values)  # type: ignore[union-attr,misc]


def _on_host(method: str, *arguments: object) -> Tensor:
    return getattr(_host(), method)(*arguments)


_ATTENDED = "Tensor query, Tensor keys, Tensor values"
_library = backend.define_ops(
    {
        "exact_matmul(Tensor a, Tensor b) -> Tensor": partial(_on_host, "matmul"),
        "exact_convolution(Tensor x, Tensor w, int[] stride, int[] dilation) -> Tensor": partial(
            _on_host, "convolution"
        ),
        "exact_sum_rows(Tensor x) -> Tensor": partial(_on_host, "sum_rows"),
        "exact_row_statistics(Tensor x, float epsilon, bool is_centered) -> (Tensor, Tensor)": _row_statistics,
        "exact_elementwise(int number, Tensor?[] tensors, float[] numbers) -> Tensor": _elementwise,
        f"exact_attention({_ATTENDED}, bool is_causal, float scale) -> Tensor": _attention,
        f"exact_row_attention({_ATTENDED}, Tensor starts, bool is_causal, float scale) -> Tensor": _row_attention,
        f"exact_paged_attention({_ATTENDED}, Tensor[] tables, float scale, int? before) -> Tensor": _paged_attention,
    }
)
