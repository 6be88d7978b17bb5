"""The CPU's kernels for recurrent layers and for checkpoints' weights, and the plain torch that they are held to."""

from functools import partial

import pytest
import torch

from omni_core.sdk import QuantizedFormat, QuantizedWeight
from omni_cpu.kernels.quantized import PackedQuantizedWeight, pack
from omni_cpu.kernels.recurrent import NativeRecurrence
from omni_transformers.recurrent.portable import PortableRecurrence
from support.recurrence import CASES, check_recurrent_kernels
from support.stored_weights import STORED, random_weight

WAYS = {
    "C": lambda columns: NativeRecurrence(),
    "torch": PortableRecurrence,
    "token by token": partial(PortableRecurrence, is_bit_exact=True),
}


@pytest.mark.parametrize("value_size", [None, 128 + 64 + 16 + 3])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CASES)
def test_recurrent_layers(case, way, value_size):
    check_recurrent_kernels(WAYS[way], case, [1, 1, 2, 150], value_size)


def test_float_codes_have_their_formats_values():
    codes = torch.arange(-128, 128).to(torch.int8)[None]
    one = torch.tensor([[[1.0, 0.0]]])
    float8 = QuantizedWeight(codes, one, QuantizedFormat(8, is_float=True), (1, 256), torch.float32).dequantize()
    expected = codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(float8[~expected.isnan()], expected[~expected.isnan()])
    float4 = QuantizedWeight(codes, one, QuantizedFormat(4, is_float=True), (1, 512), torch.float32).dequantize()
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert float4[0, 0:32:2].tolist() == sizes + [-size for size in sizes]


@pytest.mark.parametrize("name", STORED)
def test_the_weights_of_checkpoints(name):
    weight = random_weight(name, (3, 70, 256))
    packed = pack(weight)
    assert type(packed) is PackedQuantizedWeight
    assert torch.equal(packed.dequantize(), weight.dequantize())
    for x in (torch.randn(1, 256), torch.randn(9, 256)):
        expected = x @ weight.dequantize()[2].T
        torch.testing.assert_close(
            packed.experts[2].linear(x, None), expected, rtol=0, atol=2e-4 * expected.abs().max()
        )
    assert torch.equal(packed.experts[1].rows(torch.tensor([69, 3])), weight.dequantize()[1, [69, 3]])
