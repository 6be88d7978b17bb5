import copy
import hashlib
import io
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from transformers.pytorch_utils import Conv1D

from omni_core import AttentionBatch, AttentionLayer, AttentionWindow, get_platform
from omni_core.startup import cache_folder
from omni_cpu import cgroup
from omni_cpu.kernels import attention, choice, compiler, native, onednn
from support.helpers import python

CPU = get_platform("cpu")
KERNELS = CPU.kernels()
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="the C kernels need a compiler")


@pytest.fixture(autouse=True)
def _two_threads_and_no_grad():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def kernel_of(layer):
    """The name of the kernel that a tuned layer's weight is packed for, or None if it is dense."""
    if layer.weight._kernel is None:
        return None
    return type(layer.weight._kernel).__name__


def assert_tuned_matches(module, x, kernel, tolerance=2e-5):
    expected = copy.deepcopy(module).double()(x.double())
    weight = module.weight.clone()
    KERNELS.tune(module)
    torch.testing.assert_close(module(x).double(), expected, rtol=0, atol=tolerance)
    assert kernel_of(module) == kernel
    KERNELS.untune(module)
    assert type(module.weight) is nn.Parameter
    assert torch.equal(module.weight, weight)


@needs_compiler
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 4, 4), (2, 7, 5), (1, 13, 19), (5, 16, 16), (1, 70, 33)])
def test_winograd(shape, bias):
    x = torch.randn(shape[0], 96, *shape[1:])
    assert_tuned_matches(nn.Conv2d(96, 192, 3, padding=1, bias=bias), x, "WinogradConv")


@needs_compiler
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 64), (130, 192), (300, 1216)])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 47, 48, 395])
def test_native_linear(rows, inputs, outputs):
    strided = torch.randn(inputs, rows).T
    assert_tuned_matches(nn.Linear(inputs, outputs, bias=rows % 2 == 0), strided, "NativeLinear")


@needs_compiler
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_the_c_kernels_with_narrower_vectors(flag, monkeypatch):
    build = compiler.library
    monkeypatch.setattr(compiler, "library", lambda *arguments: build(*arguments, flag))
    monkeypatch.setattr(attention, "_function", attention._function.__wrapped__)
    test_packed_attention(32, 1)
    test_cached_attention(16)
    for name in ("panel_width", "_lane_count", "linear_function"):
        monkeypatch.setattr(native, name, getattr(native, name).__wrapped__)
    assert_tuned_matches(nn.Linear(130, 192).bfloat16().float(), torch.randn(7, 130), "NativeLinear")
    assert_tuned_matches(nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 64, 13, 19), "WinogradConv")
    assert_tuned_matches(nn.Linear(130, 192), torch.randn(50, 130), "NativeLinear")


@pytest.mark.parametrize(
    ("module", "shape", "kernel"),
    [
        pytest.param(nn.Conv2d(5, 64, 1), (2, 5, 3, 4), "PointwiseConv", marks=needs_compiler),
        (nn.Conv2d(5, 7, 3, stride=2), (2, 5, 9, 8), "PackedConv"),
        (nn.Conv2d(32, 64, 3, padding=1, padding_mode="circular"), (1, 32, 6, 6), "PackedConv"),
        (nn.Linear(9, 7), (2, 3, 9), "PackedLinear"),
        (nn.Conv2d(4, 4, 3, groups=2), (1, 4, 5, 5), None),
        (nn.Conv2d(4, 4, 3, padding="same"), (1, 4, 5, 5), None),
        (nn.Conv2d(4, 4, 3), (4, 5, 5), None),
        (nn.Linear(9, 64), (9,), None),
        (nn.Linear(9, 64), (0, 9), None),
    ],
)
def test_other_layers(module, shape, kernel):
    assert_tuned_matches(module, torch.randn(shape), kernel)


@pytest.mark.parametrize("x", [torch.ones(2, 8), torch.ones(2, 9).double()])
def test_a_wrong_input_gets_torchs_own_error(x):
    KERNELS.tune(layer := nn.Linear(9, 64))
    with pytest.raises(RuntimeError, match="mat1 and mat2"):
        layer(x)


def test_a_tuned_model_saves_loads_copies_casts_and_takes_edits():
    plain = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.Conv2d(64, 3, 3), nn.Linear(4, 64), nn.Linear(64, 5))
    model, x = copy.deepcopy(plain), torch.randn(1, 32, 6, 6)
    KERNELS.tune(model)

    def shapes(module):
        return [(name, weight.shape) for name, weight in module.named_parameters()]

    def agree(other=model, x=x):
        torch.testing.assert_close(other(x), plain(x))

    agree()
    assert shapes(model) == shapes(plain)
    assert all(kernel_of(layer) for layer in model)  # asking for a shape unpacked nothing
    torch.testing.assert_close(load(save(model.state_dict())), plain.state_dict(), rtol=0, atol=0)
    agree()
    agree(copy.deepcopy(model))
    torch.save(model, stored := io.BytesIO())
    agree(torch.load(io.BytesIO(stored.getvalue()), weights_only=False))
    for either in (model, plain):
        either[0].weight.data += 0.01
        either[2].weight[0].mul_(2)
    agree()
    plain[3].reset_parameters()
    model.load_state_dict(plain.state_dict())
    agree()
    KERNELS.untune(model[0])
    assert [type(layer.weight) is nn.Parameter for layer in model] == [True, False, False, False]
    model.double()
    plain.double()
    assert model[2].weight.dtype == torch.float64
    agree(x=x.double())


@needs_compiler
@pytest.mark.parametrize("origin", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocabulary", [128, 4099])
def test_a_tied_head_is_packed_once_and_still_serves_its_embedding(vocabulary, origin):
    model = nn.Sequential(nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)).to(origin).float()
    model[1].weight = model[0].weight
    plain, ids = copy.deepcopy(model), torch.arange(vocabulary)[None]
    KERNELS.tune(model)
    torch.testing.assert_close(model(ids[:, :9]), plain(ids[:, :9]))
    assert torch.equal(model[0](ids), plain[0](ids))
    rows = torch.tensor([vocabulary - 1, 0, 17])
    assert torch.equal(model[0].weight.index_select(0, rows), plain[0].weight[rows])
    assert len(model[0].weight) == vocabulary
    assert model[0].weight._kernel is not None
    assert model[0].weight._stored.element_size() == origin.itemsize
    with pytest.raises(IndexError):
        model[0](torch.tensor([vocabulary]))
    KERNELS.untune(model)
    assert model[1].weight is model[0].weight
    assert torch.equal(model[0].weight, plain[0].weight)


@needs_compiler
def test_halved_weights_give_the_same_bits():
    halved, x = nn.Linear(130, 128).bfloat16().float(), torch.randn(13, 130)
    full = copy.deepcopy(halved)
    full.weight[-1, -1] += 1e-6
    KERNELS.tune(nn.ModuleList([halved, full]))
    assert torch.equal(halved(x)[:, :-1], full(x)[:, :-1])
    assert halved.weight._stored.nbytes * 2 == full.weight._stored.nbytes


def test_gpt2s_transposed_layers():
    assert_tuned_matches(Conv1D(64, 24), torch.randn(2, 3, 24), "Transposed")


def test_without_a_compiler_onednn_runs_and_says_so():
    code = """
import torch, omni_core
torch.set_grad_enabled(False)
layer, x = torch.nn.Conv2d(32, 64, 3, padding=1), torch.randn(1, 32, 5, 5)
expected = layer(x)
omni_core.get_platform("cpu").kernels().tune(layer)
torch.testing.assert_close(layer(x), expected)
print(type(layer.weight._kernel).__name__)
"""
    done = python(code, env={**os.environ, "CC": "no-such-compiler"})
    assert done.stdout == "PackedConv\n"
    assert "no-such-compiler" in done.stderr


def test_a_kernel_that_answers_wrongly_is_not_used(caplog):
    class Wrong(onednn.PackedLinear):
        def run(self, x, packed, bias):
            return super().run(x, packed, None)

    assert not choice._works(Wrong(), torch.float32)
    assert "wrong result" in caplog.text


@needs_compiler
@pytest.mark.parametrize("size", [4, 32, 256])
@pytest.mark.parametrize("sharpness", [1, 20])
def test_packed_attention(size, sharpness):
    lengths, scale = [1, 33, 8, 49, 150], sharpness * size**-0.5
    q, k, v = torch.randn(sum(lengths), 3, 2, size).unbind(1)
    q[3, 1, 0] = torch.nan
    apart = zip(*(x.double().transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
    expected = torch.cat([(q @ k.mT * scale).softmax(-1) @ v for q, k, v in apart], 1).transpose(0, 1)
    layer = AttentionLayer(2, 2, size, size, torch.float32, scale, AttentionWindow(after=None))
    batch = AttentionBatch(lengths, lengths, [0] * 5, None, torch.from_numpy)
    result = attention.NativeAttention().plan(layer, batch)(q, k, v).double()
    torch.testing.assert_close(result, expected, rtol=0, atol=5e-6 * sharpness, equal_nan=True)
    assert attention.NativeAttention().plan(layer._replace(dtype=torch.float16), batch) is None


@needs_compiler
@pytest.mark.parametrize("size", [16, 80])
def test_cached_attention(size):
    lengths, pages = [1, 16, 17, 70], torch.randperm(20).view(4, 5)
    all_slots = (pages[..., None] * 16 + torch.arange(16)).flatten(1)
    slots = torch.cat([row[:length] for row, length in zip(all_slots, lengths, strict=True)])
    q, stores = torch.randn(4, 6, size) * 3, torch.full((2, 320, 2, size), torch.nan)
    stores[:, slots] = torch.randn(2, 104, 2, size)
    layer = AttentionLayer(6, 2, size, size, torch.float32, 0.2, AttentionWindow())
    batch = AttentionBatch([1] * 4, lengths, [0] * 4, pages.int().numpy(), torch.from_numpy)
    result = attention.NativeAttention().plan(layer, batch)(q, *stores.unflatten(1, (20, 16)))
    for query, own, row in zip(q.double(), slots.split(lengths), result.double(), strict=True):
        k, v = stores[:, own].double().repeat_interleave(3, 2).transpose(1, 2)
        torch.testing.assert_close(row, ((query[:, None] @ k.mT * 0.2).softmax(-1) @ v)[:, 0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["affine", "no weight", "adaptive", "bfloat16"])
@pytest.mark.parametrize("mean", [0, 1500])
@pytest.mark.parametrize("shape", [(2, 12, 7, 5), (1, 64, 160, 160), (2, 12, 3, 7, 5)])
def test_group_norm_is_no_less_exact_than_untuned(kind, mean, shape):
    class AdaptiveGroupNorm(nn.Module):
        def forward(self, x):
            return nn.functional.group_norm(x, 4)

    norm = AdaptiveGroupNorm() if kind == "adaptive" else nn.GroupNorm(4, shape[1], affine=kind != "no weight")
    for weight in norm.parameters():
        weight.normal_()
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    x = (torch.randn(shape) * 8 + mean).to(dtype)
    exact = copy.deepcopy(norm.to(dtype)).double()(x.double())
    untuned_error = (norm(x) - exact).abs().max()
    KERNELS.tune(norm)
    channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert (norm(channels_last) - exact).abs().max() <= 2 * untuned_error
    KERNELS.untune(norm)
    assert not norm._forward_pre_hooks


@needs_compiler
def test_a_cached_library_that_is_cut_short_is_built_again(tmp_path):
    code = "from omni_cpu.kernels import compiler; print(compiler.library('linear.c').panel_width())"
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    width = python(code, env=environment).stdout
    [library] = tmp_path.glob("omni-core/*.so")
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 2])
    assert python(code, env=environment).stdout == width
    assert library.read_bytes() == whole


@needs_compiler
@pytest.mark.parametrize("open_to_others", ["library", "its folder", "the folder above", None])
def test_a_cached_library_that_others_could_have_written_is_not_loaded(open_to_others, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    load = compiler.library.__wrapped__
    load("exponential.c")
    [genuine] = tmp_path.glob("cache/omni-core/*.so")
    genuine.unlink()
    other = tmp_path / "other.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", other], input=b"int planted;", check=True)
    digest = hashlib.sha256(other.read_bytes()).hexdigest()[:16]
    planted = other.rename(genuine.with_stem(f"{genuine.stem[:-16]}{digest}"))
    planted.chmod(0o755)
    if open_to_others:
        {"library": planted, "its folder": planted.parent}.get(open_to_others, tmp_path / "cache").chmod(0o777)
    cache_folder._make_private.cache_clear()
    assert hasattr(load("exponential.c"), "exponential" if open_to_others else "planted")


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000", "memory.current": "900", "memory.stat": "anon 300\nactive_file 100\ninactive_file 500"},
        {
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.usage_in_bytes": "900",
            "memory/memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 500",
        },
    ],
)
def test_a_containers_page_cache_counts_as_free(files, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroup, "_CGROUP", tmp_path)
    assert CPU.memory(0) == (700, 1000)
