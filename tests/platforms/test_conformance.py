import json
import threading

import pytest
import torch

from omni_core import DeviceLostError, DeviceOutOfMemoryError, GeneratorNoise, Kernels, Memory, get_platform, hookimpl
from omni_core.testing import Conformance
from omni_sim import backend
from omni_sim.platform import SimPlatform
from omni_sim.transfers import SimSideStream
from support.helpers import omni, python

aten = torch.ops.aten


@pytest.mark.parametrize("name", ["cpu", "cuda", "npu"])  # sim's own suite runs the kit on it
def test_the_command(name, tmp_path, monkeypatch, capsys, exit_status_of):
    _, reason = get_platform(name).status()
    if reason:
        assert exit_status_of("conformance", "--platform", name) == 2
        assert reason in capsys.readouterr().err
        pytest.skip(f"no {name} device: {reason}")
    # It has a process of its own, with no hub and an empty cache, to show that it needs no download.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    done = omni("conformance", "--platform", name, "--json", tmp_path / "report.json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["passed"]
    assert {"out of memory", "op: attention", "runner: flux"} < {check["name"] for check in report["checks"]}


def test_a_failure_exits_with_1(monkeypatch, capsys, tmp_path, exit_status_of):
    monkeypatch.setattr(Conformance, "names", ["pickling", "memory"])
    assert exit_status_of("conformance", "--platform", "sim", "--sim-memory", "64KiB", "--json", "report.json") == 1
    printed = capsys.readouterr().out
    assert "memory    FAIL" in printed
    assert "1 of 2 checks pass on sim; failed: memory" in printed
    assert not json.loads((tmp_path / "report.json").read_text())["passed"]


def test_importing_tiny_model_loads_no_torch():
    loaded = python("import sys; from omni_core.testing import TinyModel; print(*sys.modules)").stdout.split()
    assert "torch" not in loaded
    assert "pytest" not in loaded


class Sibling(SimPlatform):
    """A second platform on sim's devices, in which each test breaks one method."""

    OMNI_INTERFACE = 2
    name = "broken"
    device_type = "sim"

    @hookimpl
    def omni_platforms(self):
        return [self]


class Uniform(GeneratorNoise):
    def normal(self, shape):
        return (self.other(torch.rand, shape) - 0.5) * 12**0.5


class Stuck(GeneratorNoise):
    def normal(self, shape):
        return torch.randn(shape, generator=self._generator.clone_state())


SHARED = GeneratorNoise("broken", 0, "cpu")


def reseed_shared(self, seed, index):
    SHARED._generator.manual_seed(seed)
    return SHARED


def in_mebibytes(self, error):
    full = DeviceOutOfMemoryError()
    full.requested_bytes = 2**28
    return full


def die_when_full(self):
    raise RuntimeError("the queue has stopped")


class Mistuned(Kernels):
    def tune(self, module):
        module[0].weight.mul_(1.01)


class Hasty(SimSideStream):
    """Gives the copies without waiting for them."""

    def start_copy(self, tensors):
        copies = [self._allocate(tensor) for tensor in tensors]
        return lambda: copies


class Overtaking(SimSideStream):
    """Writes each large copy into the memory of the one before it, while that is still being read."""

    memory = None

    def start_copy(self, tensors):
        if len(tensors) != 1:
            return super().start_copy(tensors)
        if self.memory is None:
            self.memory = self._allocate(tensors[0])
        self.memory.copy_(tensors[0])
        return lambda: [self.memory]


@pytest.mark.parametrize(
    ("methods", "check", "cause"),
    [
        ({"device": lambda self, index: torch.device("sim", 0)}, "devices", "use the index"),
        ({"module": object()}, "devices", "`set_device`"),
        ({"__init__": lambda self, streams: setattr(self, "lock", threading.Lock())}, "pickling", "locks"),
        ({"memory": lambda self, index: Memory(2**32, 2**31)}, "memory", "Memory(free, total)"),
        ({"memory": lambda self, index: Memory(4096, 4096)}, "memory", "in bytes"),
        ({"pin": lambda self, tensor: tensor.float()}, "pinned memory", "changed a tensor of torch.bfloat16"),
        ({"side_stream": lambda self, index: SimSideStream(1)}, "side stream", "not all on sim:0"),
        ({"side_stream": lambda self, index: Hasty(index)}, "side stream", "differs from its source"),
        ({"side_stream": lambda self, index: Overtaking(index)}, "side stream", "only 1 was read as 2 to 2"),
        ({"translate_error": lambda self, error: None}, "out of memory", "return DeviceOutOfMemoryError"),
        ({"translate_error": in_mebibytes}, "out of memory", "sizes in bytes"),
        ({"empty_cache": die_when_full}, "out of memory", "the queue has stopped"),
        ({"translate_error": lambda self, error: DeviceLostError()}, "other errors", "only the vendor's own"),
        ({"check_health": lambda self, index: torch.ones(1, device="sim")}, "health probe", "compare it on the host"),
        ({"device_noise": lambda self, seed, index: SHARED}, "device noise", "one seed gave two results"),
        ({"device_noise": reseed_shared}, "device noise", "share a generator"),
        ({"device_noise": lambda self, seed, index: GeneratorNoise("", 0, "cpu")}, "device noise", "seeds 1 and 2"),
        ({"device_noise": lambda self, seed, index: Stuck("", seed, "cpu")}, "device noise", "two draws correlate"),
        ({"device_noise": lambda self, seed, index: Uniform("", seed, "cpu")}, "device noise", "not standard normal"),
        ({"set_rng_state": lambda self, index, state: None}, "global generators", "`set_rng_state`"),
        ({"kernels": lambda self: Mistuned()}, "tuned kernels", "`tune`"),
    ],
)
def test_a_broken_platform_fails_with_the_cause(methods, check, cause):
    result = Conformance("broken", plugins=[type("Broken", (Sibling,), methods)(())]).run(check)
    assert not result.passed
    assert cause in result.detail
    assert "Fix: " in result.detail


def tf32(x):
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32) if x.dtype == torch.float32 else x


def ignore_strides(x):
    return aten.silu(x.as_strided(x.shape, x.contiguous().stride()))


def skip_last_tile(a, b):
    whole = a.shape[-1] // 16 * 16
    return aten.bmm(a[..., :whole], b[:, :whole])


def truncate(target, source, non_blocking=False):
    if (source.dtype, target.dtype) == (torch.float32, torch.bfloat16):
        source = (source.contiguous().view(torch.int32) & ~0xFFFF).view(torch.float32)
    return target.copy_(source)


def narrow_integers(target, source, non_blocking=False):
    return target.copy_(source.int() if source.dtype == torch.int64 else source)


@pytest.mark.parametrize(
    ("op", "kernel", "check", "cause"),
    [
        (aten.linear.default, lambda x, w, *bias: aten.linear(tf32(x), tf32(w), *bias), "op: linear, one row", "TF32"),
        (aten.silu.default, ignore_strides, "op: silu", "transposed inputs"),
        (aten.silu.default, lambda x: aten.silu_(x).clone(), "op: silu", "overwrites an input"),
        (aten.gelu.default, lambda x: aten.gelu(x, approximate="tanh"), "op: gelu", "Fix: compute the exact GELU"),
        (aten.bmm.default, skip_last_tile, "op: matmul", "odd-sized inputs"),
        (aten.baddbmm.default, lambda c, a, b, beta, alpha: c * beta + a @ b * alpha, "op: baddbmm, beta 0", "nan"),
        (aten.native_layer_norm.default, lambda *a: aten.native_layer_norm(*a[:4], 1e-5), "op: layer_norm", "off by"),
        (aten.copy_.default, truncate, "dtypes", "round to the nearest"),
        (aten.copy_.default, narrow_integers, "transfers", "int64"),
        (aten.silu.default, aten.gelu, "runner: ddpm", "in its pixels"),
    ],
)
def test_a_broken_kernel_fails_with_the_cause(monkeypatch, op, kernel, check, cause):
    monkeypatch.setitem(backend.kernels, op, kernel)
    result = Conformance("sim").run(check)
    assert not result.passed
    assert cause in result.detail
