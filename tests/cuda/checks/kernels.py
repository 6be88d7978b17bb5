"""Each kernel in Triton's interpreter, against plain torch. Its bfloat16 is wrong, so half precision is float16."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from omni_core import AttentionBatch, AttentionLayer, AttentionWindow, ScoreChanges, get_platform, write_to_slots
from omni_core.sdk import GraphInputs, QuantizedFormat, QuantizedWeight
from omni_cuda.attention import CudaAttention
from omni_cuda.kernels import narrow_matmul, ops
from omni_cuda.kernels.recurrent import TritonRecurrence
from omni_cuda.quantized import experts_linear, use_quantized_kernels
from omni_speedups.rounding import quantize
from omni_transformers.attention.platform_ops import reference_attention
from support.recurrence import CASES, check_recurrent_kernels
from support.stored_weights import STORED, random_weight

BATCHES = {"decoding": ([1, 1, 1], [1, 70, 333]), "chunks": ([2, 70, 45], [90, 70, 200])}
LAYERS = {
    "grouped": (4, 1, 128, 128, torch.float16, None, None, False),
    "window and soft cap": (6, 2, 80, 80, torch.float16, 36, 5.0, False),
    "window and sinks": (8, 1, 64, 64, torch.float16, 127, None, True),
    "wide heads": (2, 1, 256, 256, torch.float16, None, None, False),
    "narrower values": (1, 1, 192, 128, torch.float16, None, None, False),
    "many heads to a key": (40, 1, 8, 8, torch.float16, None, None, False),
    "float32": (2, 1, 128, 128, torch.float32, None, None, False),
}


def formula(query, key, value, layer, changes):
    """One sequence's attention in float64, from tensors of shape [tokens, heads, size]."""
    key, value = (each.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * layer.scale
    if changes.softcap:
        scores = (scores / changes.softcap).tanh() * changes.softcap
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    scores = scores.masked_fill((distance < 0) | (distance > (layer.window.before or len(key))), -torch.inf)
    if changes.sinks is not None:
        scores = torch.cat([scores, changes.sinks.double()[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


class Case:
    """Sequences in shuffled pages, with NaN in every slot that none of them owns."""

    def __init__(self, name, query_lengths, key_lengths, page_size=16):
        torch.manual_seed(0)
        heads, kv_heads, size, value_size, dtype, before, softcap, has_sinks = LAYERS[name]
        self.layer = AttentionLayer(heads, kv_heads, size, value_size, dtype, size**-0.5, AttentionWindow(before))
        self.changes = ScoreChanges(softcap, torch.randn(heads) if has_sinks else None)
        width = -(-max(key_lengths) // page_size)
        self.table = torch.randperm(len(key_lengths) * width).view(-1, width).int().numpy()
        shape = (self.table.size, page_size, kv_heads)
        self.keys, self.values = (torch.full((*shape, each), torch.nan, dtype=dtype) for each in (size, value_size))
        self.query = torch.randn(heads, sum(query_lengths), size).to(dtype).transpose(0, 1)  # as a model has it
        expected = []
        for query, pages, length in zip(self.query.split(query_lengths), self.table, key_lengths, strict=True):
            places = np.arange(length)
            slots = torch.from_numpy(pages[places // page_size] * page_size + places % page_size)
            key, value = (torch.randn(length, kv_heads, each).to(dtype) for each in (size, value_size))
            write_to_slots(self.keys, slots, key)
            write_to_slots(self.values, slots, value)
            expected.append(formula(query, key, value, self.layer, self.changes))
        self.expected = torch.cat(expected)

    def check(self, output):
        error = (output - self.expected).norm() / self.expected.norm()
        assert error <= 2 * torch.finfo(self.layer.dtype).eps + 1e-6


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", LAYERS)
def test_attention(name, batch):
    query_lengths, key_lengths = BATCHES[batch]
    case = Case(name, query_lengths, key_lengths, page_size=4 if name == "grouped" else 16)
    batch = AttentionBatch(query_lengths, key_lengths, [0] * 3, case.table, torch.from_numpy)
    case.check(CudaAttention().plan(case.layer, batch)(case.query, case.keys, case.values, case.changes))


def test_decoding_so_many_sequences_that_their_keys_are_not_split():
    key_lengths = [1 + index % 5 * 20 for index in range(130)]
    case = Case("many heads to a key", [1] * 130, key_lengths)
    batch = AttentionBatch([1] * 130, key_lengths, [0] * 130, case.table, torch.from_numpy)
    case.check(CudaAttention().plan(case.layer, batch)(case.query, case.keys, case.values))


@pytest.mark.parametrize("name", ["grouped", "window and sinks"])
def test_a_graphs_kernel_follows_its_buffers_and_gives_padding_zeros(name):
    inputs = GraphInputs(torch.device("cpu"), get_platform("cpu").pin, max_rows=4, max_list_items=64)
    buffers = CudaAttention().graph_buffers(inputs)
    kernel = None
    for key_lengths in ([40, 7, 150], [18, 1]):
        case = Case(name, [1] * len(key_lengths), key_lengths)
        kernel = kernel or CudaAttention().plan_graph(case.layer, buffers, 4)
        buffers.update(key_lengths, list(case.table))
        inputs.send()
        padded = F.pad(case.query, (0, 0, 0, 0, 0, 4 - len(key_lengths)), value=1)
        output = kernel(padded, case.keys, case.values, case.changes)
        case.check(output[: len(key_lengths)])
        assert not output[len(key_lengths) :].any()


@pytest.mark.parametrize("window", [(None, None), (9, 9), (None, 0)], ids=["whole", "local", "causal"])
def test_a_row_of_whole_texts_in_float32(window):
    torch.manual_seed(0)
    lengths = [1, 150, 0, 33, 0]
    layer = AttentionLayer(4, 2, 32, 32, torch.float32, 0.2, AttentionWindow(*window))
    query, keys, values = (torch.randn(heads, sum(lengths), 32).transpose(0, 1) for heads in (4, 2, 2))
    starts = torch.tensor([0, *lengths]).cumsum(0).int()
    real = [length for length in lengths if length]
    expected = reference_attention(query, keys, values, None, real, real, [0] * 3, window, 0.2)
    output = CudaAttention().plan_row_graph(layer, starts, 512)(query, keys, values)
    torch.testing.assert_close(output, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_write_to_the_cache(dtype):
    merged = torch.randn(5, 7 * 24).to(dtype)
    by_head = torch.randn(3, 5, 24).to(dtype).transpose(0, 1)
    slots = torch.tensor([17, 0, 3, 31, 16])
    for rows in (merged[:, 24:96].view(5, 3, 24), by_head, torch.randn(24, 3, 5).to(dtype).permute(2, 1, 0)):
        ours, expected = torch.zeros(2, 2, 16, 3, 24, dtype=dtype)
        ops.write_cache_(ours, slots, rows)
        write_to_slots(expected, slots, rows)
        assert torch.equal(ours, expected)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 576, 101), (2, 1024, 70), (16, 64, 8200), (17, 64, 9), (3, 100, 9)]
)
def test_products(rows, inputs, outputs, has_bias):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(1, inputs, rows).half().mT, torch.randn(outputs, inputs).half(), torch.randn(outputs)
    bias = bias.half() * 9 if has_bias else None
    expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    output = ops.linear(x, weight, bias)
    assert output.shape == expected.shape
    assert (output - expected).norm() <= torch.finfo(torch.float16).eps * expected.norm()


FORMATS = {
    "int8": QuantizedFormat(8),
    "int4": QuantizedFormat(4),
    "int8 inputs": QuantizedFormat(8, rounds_inputs=True),
    "fp8": QuantizedFormat(8, rounds_inputs=True, is_float=True),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", FORMATS)
def test_quantized_products(name, dtype, monkeypatch):
    monkeypatch.setattr(narrow_matmul, "_PANEL_BYTES", 1)
    torch.manual_seed(0)
    for rows, inputs, outputs in [(1, 160, 16), (3, 512, 48), (70, 96, 80), (520, 64, 272)]:
        layer = torch.nn.Linear(inputs, outputs, bias=rows != 3, dtype=dtype).requires_grad_(False)
        layer.weight = torch.nn.Parameter(quantize(layer.weight, FORMATS[name]), requires_grad=False)
        x = torch.randn(1, inputs, rows).to(dtype).mT
        x[0, 2:3, 5] = torch.nan
        expected = layer(x)
        use_quantized_kernels(layer, torch.device("cpu"))
        assert type(layer.weight) is not QuantizedWeight
        tolerance = 2e-2 if name == "fp8" else 4 * torch.finfo(dtype).eps + 1e-5  # `_scaled_mm` gives bfloat16
        torch.testing.assert_close(layer(x), expected, rtol=0, atol=tolerance, equal_nan=True)


def test_the_ops_are_what_they_tell_the_compiler():
    case = Case("narrower values", [1], [5])
    tables = [torch.tensor(values, dtype=torch.int32) for values in ([0, 1], [5], [0], case.table[0].tolist())]
    keys, values = case.keys.nan_to_num(), case.values.nan_to_num()
    codes = quantize(torch.randn(3, 64), FORMATS["int4"])
    calls = {
        ops.paged_attention: (case.query, keys, values, *tables, 1, 0.1, 0, 0.0, None),
        ops.write_cache_: (keys, torch.tensor([2]), case.query),
        ops.quantized_linear: (torch.ones(2, 64).half(), codes.codes, codes.scales, None, False, False),
        ops.linear: (torch.ones(1, 2, 64).half(), torch.ones(3, 64).half(), None),
    }
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", STORED)
def test_the_weights_of_checkpoints(name):
    layer = torch.nn.Linear(256, 20, bias=False)
    layer.weight = torch.nn.Parameter(random_weight(name, (20, 256)), requires_grad=False)
    expected = layer.weight.dequantize()
    use_quantized_kernels(layer, torch.device("cpu"))
    assert type(layer.weight) is not QuantizedWeight
    for x in (torch.randn(1, 256), torch.randn(3, 256)):
        torch.testing.assert_close(layer(x), x @ expected.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [None, "mxfp4", "awq"])
@pytest.mark.parametrize("counts", [[0, 1, 0, 0, 2], [17, 0, 16, 1, 0], [130, 3, 0, 64, 5]], ids=str)
def test_experts(name, counts):
    weight = random_weight(name, (5, 40, 128)) if name else torch.randn(5, 40, 128)
    x = torch.randn(sum(counts), 128)
    expected = torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(counts), weight + 0, strict=True)])
    output = experts_linear(x, weight, torch.tensor(counts).cumsum(0).int())
    torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_recurrent_layers(case):
    check_recurrent_kernels(lambda columns: TritonRecurrence(), case, lengths=[1, 1, 2, 6])
