import pytest
import torch
from torch.nn import functional as F

from omni_core import Omni, SetupError
from omni_parity.ops.host_ops import HostOps
from omni_parity.target import Target
from omni_sim import backend
from parity.comparing import BUDGET
from support.pictures import ask, grey_levels


def test_host_ops_keep_a_faulty_device_serving(tiny):
    def picture(**settings):
        with Omni(tiny["sd"], platform="sim", **settings) as omni:
            return omni.generate(ask("sd", 1, 2))[0].images[0]

    faults = "input_overwritten,last_tile"
    broken = picture(sim_faults=faults)
    repaired = picture(sim_faults=faults, host_ops="silu, conv2d")
    right = picture()
    assert grey_levels(repaired, right) <= 1 < grey_levels(broken, right)


def test_an_unknown_op_is_refused(bert):
    with pytest.raises(SetupError, match="'sillu', which is not an op"):
        Omni(bert, platform="cpu", host_ops="sillu")


def test_a_patched_function_is_found_and_can_be_kept_on_the_host(tiny, monkeypatch):
    request = {"prompt": "a cat", "seed": 1, "num_inference_steps": 2}
    original = F.group_norm

    def patch(x, groups, *rest):
        return original(x, groups // 2, *rest)

    with Target(str(tiny["sd"]), platform="cpu") as target:
        recording = target.record([(request, {})], BUDGET)
        [expected] = target.omni.generate(request)
        monkeypatch.setattr(F, "group_norm", patch)
        [cause] = target.check(recording).causes
    assert cause.op == "group_norm"
    assert "replaced torch's function" in cause.evidence
    assert cause.gap_after < 1e-5  # not 0: the recording used the tuned kernel, and the host uses torch's
    with Omni(tiny["sd"], platform="cpu", host_ops="group_norm") as omni:
        assert grey_levels(omni.generate(request)[0].images[0], expected.images[0]) == 0
    assert F.group_norm is patch


def test_a_model_that_is_built_on_the_meta_device_loads(llama):
    def reply(**settings):
        with Omni(llama, platform="cpu", **settings) as omni:
            return omni.generate({"prompt": "abc", "max_tokens": 3, "temperature": 0})[0].token_ids

    assert reply(host_ops="arange,to,float,div,pow,mul,clone") == reply()


def test_host_ops_apply_before_the_probe_is_attached(bert):
    Omni(bert, platform="sim").close()  # this gives torch the device
    backend.plant("layer_norm_eps")
    x = torch.linspace(0, 0.1, 8)
    with HostOps(frozenset(["layer_norm"])).context():
        result = F.layer_norm(x.to("sim"), (8,))
    assert result.device.type == "sim"
    assert torch.allclose(result.cpu(), F.layer_norm(x, (8,)), atol=1e-6)


def test_a_patch_that_a_library_makes_during_loading_stays(monkeypatch):
    monkeypatch.setattr(F, "gelu", lambda x: x)
    with HostOps(frozenset(["gelu"])).context():
        F.gelu = newer_patch = lambda x: -x
    assert F.gelu is newer_patch


@pytest.fixture(scope="module")
def vendor_op():
    """A vendor's own op, which has a kernel only for sim. Like Ascend's, it takes GELU's tanh form."""
    library = torch.library.Library("vendor", "DEF")
    library.define("npu_geglu(Tensor self, int dim=-1, int approximate=1) -> (Tensor, Tensor)")

    def kernel(x, dim=-1, approximate=1):
        values, gate = x.chunk(2, dim)
        activation = F.gelu(gate, approximate="tanh")
        return values * activation, activation

    library.impl("npu_geglu", kernel, "PrivateUse1")
    yield torch.ops.vendor.npu_geglu
    library._destroy()


def test_a_vendors_op_is_checked_and_swapped_through_the_platforms_reference(vendor_op, tiny, monkeypatch):
    from diffusers.models.activations import GEGLU

    from omni_npu.kernel_set import NpuKernels
    from omni_sim.platform import SimKernels
    from parity.comparing import check, shared_recording

    recording = shared_recording(tiny["sd"], {"prompt": "a cat", "seed": 1, "num_inference_steps": 2})
    monkeypatch.setattr(GEGLU, "forward", lambda self, x: vendor_op(self.proj(x), dim=-1, approximate=1)[0])
    monkeypatch.setattr(SimKernels, "host_references", NpuKernels.host_references)
    [cause] = check(recording, platform="sim").causes
    assert (cause.op, cause.module[-8:]) == ("npu_geglu", "ff.net.0")
    assert cause.gap_closed is not None
    assert check(recording, platform="sim", host_ops="npu_geglu").verdict == "rounding"
