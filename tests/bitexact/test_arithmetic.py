"""Every route gives the bits of a reference in plain Python, and those are close to float64's."""

import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from torch.nn import functional as F

from bitexact import python_reference as reference
from omni_bitexact.arithmetic import basic, functions, products, sums
from omni_bitexact.arithmetic.kernel_choice import PLAIN_HOST, KernelChoice
from omni_bitexact.mode import exact_arithmetic, using_kernels
from omni_bitexact.self_check import choose_kernels
from omni_core import GenerationError, SetupError, get_platform
from omni_cpu.kernel_set import CpuKernels
from omni_cpu.kernels import exact
from omni_cpu.kernels.exact import NativeExactKernels
from omni_cuda.exact.kernel_set import CudaExactKernels
from support.helpers import stepped_down

EDGES = [0.0, -0.0, 1e-45, 1e-39, 2.0**-126, 2.0**-125, 1.0, -1.0, 88.7, -87.0, 3.4e38, math.inf, -math.inf, math.nan]
VALUES = st.one_of(st.sampled_from(EDGES), st.floats(width=32), st.floats(-20, 20, width=32))
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
ELEMENTWISE = {
    op.__name__: op
    for module in (basic, functions, sums, products)
    for op in vars(module).values()
    if inspect.isfunction(op) and hasattr(op, "__wrapped__")
}


@pytest.fixture(scope="module")
def all_choices():
    tuned = choose_kernels(get_platform("cpu"), 0, uses_kernels=True)
    assert tuned.trusted == {"matmul", "convolution", "round_rows", "sum_rows", "elementwise"}
    return [tuned, PLAIN_HOST, KernelChoice(integer_product="float32"), KernelChoice("cpu", "int8", CudaExactKernels())]


def assert_with_every_choice(all_choices, compute, expected):
    """The portable code also runs as on a device that flushes subnormal values."""
    cases = [(choice, False) for choice in all_choices] + [(PLAIN_HOST, True)]
    for choice, flushes in cases:
        with using_kernels(choice):
            torch.set_flush_denormal(flushes)
            try:
                actual = compute()
            finally:
                torch.set_flush_denormal(False)
        np.testing.assert_array_equal(actual.numpy(), np.array(expected, np.float32), f"{choice.integer_product}")


@pytest.mark.parametrize("name", ELEMENTWISE)
@settings(SEEDED, max_examples=6)
@given(data=st.data())
def test_an_elementwise_op(name, data, all_choices):
    op = ELEMENTWISE[name]
    count = len(inspect.signature(op).parameters)
    rows = data.draw(st.lists(st.tuples(*[VALUES] * count), min_size=20, max_size=20))
    columns = torch.tensor(rows, dtype=torch.float32).T
    expected = [reference.elementwise(op, *row) for row in columns.T.tolist()]
    assert_with_every_choice(all_choices[:2], lambda: op(*columns), expected)
    assert all_choices[0].fused[op.__wrapped__] is not None


@st.composite
def matrices(draw, rows, terms):
    """Ordinary values at any scale, with a few outliers, subnormals or infinities among them."""
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    values = generator.normal(draw(st.sampled_from([0, 50])), 1, (rows, terms))
    values = (values * 2.0 ** draw(st.sampled_from([0, 0, -60, -100, -130, 60]))).astype(np.float32)
    for value in draw(st.lists(VALUES, max_size=2)):
        values[generator.integers(rows), generator.integers(terms)] = value
    return torch.from_numpy(values)


@pytest.mark.parametrize(("rows", "columns", "terms", "examples"), [(1, 3, 1, 20), (7, 14, 33, 25), (1, 2, 9000, 3)])
def test_products_and_sums(rows, columns, terms, examples, all_choices):
    @settings(SEEDED, max_examples=examples)
    @given(matrices(rows, terms), matrices(columns, terms))
    def check(a, b):
        expected = [[reference.dot(row, column) for column in b.tolist()] for row in a.tolist()]
        assert_with_every_choice(all_choices, lambda: products.matmul(a[None], b[None])[0], expected)
        assert_with_every_choice(all_choices[:2], lambda: sums.row_sum(b)[:, 0], list(map(reference.total, b.tolist())))

    check()


@settings(SEEDED, max_examples=8)
@given(matrices(2, 2 * 5 * 19), matrices(3, 2 * 2 * 3), st.sampled_from([(1, 1), (2, 3)]))
def test_convolutions(all_choices, samples, filters, stride):
    x = samples.view(2, 2, 5, 19)
    windows = F.unfold(x, (2, 3), dilation=(2, 1), stride=stride).transpose(1, 2).tolist()
    expected = [
        [[reference.dot(window, own, whole_a=sample) for window in own_windows] for own in filters.tolist()]
        for own_windows, sample in zip(windows, samples.tolist(), strict=True)
    ]
    weight = filters.view(3, 2, 2, 3)
    assert_with_every_choice(all_choices, lambda: products.convolution(x, weight, stride, (2, 1)).flatten(2), expected)


@pytest.mark.parametrize(("channels", "filters", "size"), [(16, 1, (10, 10)), (32, 79, (36, 36)), (464, 7, (6, 18))])
def test_winograds_method_changes_no_bit(channels, filters, size, all_choices):
    @settings(SEEDED, max_examples=6)
    @given(matrices(2, channels * math.prod(size)), matrices(filters, channels * 9), st.booleans())
    def check(samples, weights, is_half):
        x, weight = samples.view(2, channels, *size), weights.view(filters, channels, 3, 3)
        assert_like_the_portable_code(x, weight.bfloat16() if is_half else weight)

    def assert_like_the_portable_code(x, weight):
        assert exact._suits_winograd(x, weight, (1, 1), (1, 1))
        with using_kernels(PLAIN_HOST):
            expected = products.convolution(x, weight, (1, 1), (1, 1)).numpy()
        assert_with_every_choice(all_choices[:1], lambda: products.convolution(x, weight, (1, 1), (1, 1)), expected)

    check()
    largest = 1 - 2.0**-20  # so that the sums are as large as they can be
    assert_like_the_portable_code(torch.full((1, channels, *size), largest), torch.full((2, channels, 3, 3), -largest))


def _mask(x):
    return torch.arange(40).view(5, 8) % 3 > 0


TORCH_OPS = {
    **{name: getattr(torch, name) for name in ["exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "reciprocal"]},
    **{
        name: getattr(F, name)
        for name in ["silu", "gelu", "mish", "softplus", "logsigmoid", "elu", "leaky_relu", "glu"]
    },
    "logs": lambda x: x.abs().log() + x.abs().log1p() + x.abs().log2() + x.abs().rsqrt(),
    "powers": lambda x: x**3 + x.abs() ** 0.3 + 10000 ** (x / 9) + (x.abs() + 1) ** -2,
    "large angles": lambda x: ((x * 9999).round() * 8).sin(),
    "alpha": lambda x: torch.addcmul(torch.add(x, x.flip(0), alpha=0.3), x, x, value=2).lerp(x, 0.25) % 7,
    "in place": lambda x: x.clone().mul_(3).sub_(1).div_(7).sigmoid_(),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "moments": lambda x: x.var((0, 2)) + x.std((0, 2), correction=0) + x.mean((0, 2)) + x.norm() + x.sum(),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1) + x.logsumexp(0) + x.cumsum(2) + x.cumprod(0),
    "norms": lambda x: F.layer_norm(x, (5, 8), x[0, 0], x[0, 1]) + F.group_norm(x + 9, 2) + F.rms_norm(x, (8,)),
    "products": lambda x: x @ x[0, 0].T @ x[0, 0, :, 0] + F.linear(x, x[1, 0], x[0, 0, :, 0]).sum(-1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
    "masked": lambda x: F.scaled_dot_product_attention(x, x, x.flip(1), _mask(x)[:, :5], scale=0.2),
    "conv": lambda x: F.conv2d(x, x[:, :2, :3, :3], x[:, 0, 0, 0], stride=(1, 2), padding=1, groups=2),
    "transposed": lambda x: F.conv_transpose1d(
        x[0].transpose(0, 1), x[1, :, :2, :3], stride=2, padding=1, output_padding=1
    ),
    "resampling": lambda x: F.avg_pool2d(F.interpolate(x, scale_factor=1.5, mode="bilinear"), 2),
    "batch norm": lambda x: F.batch_norm(x, x[0, :, 0, 0], x[0, :, 0, 1].abs(), x[1, :, 0, 0], x[1, :, 0, 1]),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1].contiguous(), 0),
    "index_add": lambda x: x.index_add(2, torch.tensor([1, 1, 0, 1, 4]), x),
    "solve": lambda x: torch.linalg.solve(x[0, 0, :, :5] + 4 * torch.eye(5), x[0, 1, :, 0]),
    "rotation": lambda x: torch.view_as_real(torch.polar(x.abs(), x) * torch.polar(x * 0 + 1, x.flip(0))),
    "ranges": lambda x: torch.linspace(0.1, 3, 8) + torch.arange(0.5, 4.5, 0.5) + x,
}


@pytest.mark.parametrize("name", TORCH_OPS)
def test_a_torch_op_is_close_to_float64_and_the_same_with_every_choice(name, all_choices):
    x = torch.randn(2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    results = []
    for choice in all_choices[:3]:
        with exact_arithmetic(choice):
            results.append(TORCH_OPS[name](x))
    expected = TORCH_OPS[name](x.double())
    assert (results[0] - expected).norm() < 1e-5 * expected.norm()
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("count", [16, 100, 4096])
def test_noise_is_torchs_up_to_rounding(count):
    def draw():
        generator = torch.Generator().manual_seed(1)
        return torch.randn(count, generator=generator), torch.empty(count).exponential_(generator=generator)

    with exact_arithmetic(PLAIN_HOST):
        drawn = draw()
    torch.testing.assert_close(drawn, draw(), rtol=1e-4, atol=1e-5)


def test_of_equal_values_the_first_wins():
    x = torch.tensor([1.0, 3, 3, 0, 3, 0] * 50)
    with exact_arithmetic(PLAIN_HOST):
        assert (x.argmax(), x.min(0).indices, x.topk(3).indices.tolist()) == (1, 3, [1, 2, 4])


def test_an_op_without_a_definition_is_an_error_that_names_it():
    with exact_arithmetic(PLAIN_HOST):
        with pytest.raises(GenerationError, match=r"no definition of the op aten\.lgamma"):
            torch.ones(2).lgamma()
        with pytest.raises(GenerationError, match=r"aten\.erfinv"):
            torch.arange(2).erfinv()


def test_a_wrong_kernel_is_left_out_and_a_wrong_device_is_refused(monkeypatch, caplog):
    class Wrong(NativeExactKernels):
        def matmul(self, a, b):
            return a @ b.transpose(1, 2)

        def elementwise(self, graph):
            return lambda *values: values[0]

    monkeypatch.setattr(CpuKernels, "exact_kernels", lambda self: Wrong())
    choice = choose_kernels(get_platform("cpu"), 0, uses_kernels=True)
    assert "matmul" not in choice.trusted
    with using_kernels(choice):
        assert functions.exp(torch.zeros(1)) == 1
    assert stepped_down("exact matmul") in caplog.text
    assert stepped_down("fused exact functions") in caplog.text

    monkeypatch.setattr(torch.Tensor, "double", torch.Tensor.float)  # as an Ascend does
    assert choose_kernels(get_platform("cpu"), 0, uses_kernels=False).integer_product == "float32"
    bmm = torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda a, b: bmm(a, b).half().float())
    with pytest.raises(SetupError, match="cannot keep bit_exact's promise, because of its matmul of integers"):
        choose_kernels(get_platform("cpu"), 0, uses_kernels=False)
